//! Spillway's queue, admission and routing.
