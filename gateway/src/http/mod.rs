//! The HTTP server: connections, guards, probes and the console.

mod connection;
mod console;
mod guard;
mod openapi;
mod probes;
mod server;
#[cfg(test)]
mod tests;

pub use server::{run, run_interruptibly};
