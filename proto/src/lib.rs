//! The gRPC contract between Spillway's roles.
