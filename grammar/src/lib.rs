//! Grammars over a model's tokens, which the gateway checks and the worker enforces.
