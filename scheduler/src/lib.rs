//! Spillway's scheduler: the queue, admission, routing and the order of preemption.
//!
//! `core` makes every decision, from counts and hashes alone. `shell` holds the tokens and the streams, and speaks gRPC.

mod config;
pub mod core;
mod shell;

pub use config::Config;
pub use shell::{Error, run};
