//! Spillway's HTTP APIs: text in, text out.
//!
//! The modules are layers, and each imports only from those after it:
//!
//! - [`http`]: the server, its connections, guards, probes and console;
//! - [`api`]: each protocol, translated to one request and from one stream of chunks;
//! - [`cluster`]: the link to the scheduler, which deals in token ids;
//! - [`config`]: the operator's settings;
//! - [`chat`]: chat templates, tool-call formats, grammars and the output parser;
//! - [`tokenizer`]: text to token ids and back.

mod api;
mod chat;
mod cluster;
mod config;
mod error;
mod http;
mod json;
mod offload;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use chat::{CallFormat, MAX_IMAGE_BYTES, Parsers, Parsing, ReasoningFormat, check_metadata, check_template};
pub use config::{AllowedHost, AllowedOrigin, Config};
pub use http::{run, run_interruptibly};
