//! Spillway's HTTP APIs: text in, text out.
