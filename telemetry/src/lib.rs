//! Logs, metrics and traces for Spillway's roles.
