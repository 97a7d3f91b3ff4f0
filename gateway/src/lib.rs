//! Spillway's HTTP APIs: text in, text out.
//!
//! An API module translates its protocol to one [`request::Request`], and the parts of a [`reply::Reply`] back.
//! Beneath those, [`generation`] deals in token ids and hides a lost scheduler.

mod anthropic;
mod binding;
mod cache_scope;
mod caller;
mod chat;
mod cluster;
mod config;
mod connection;
mod console;
mod content;
mod error;
mod exchange;
mod fields;
mod generation;
mod guard;
mod health;
mod json;
mod model;
mod offload;
mod openai;
mod openapi;
mod output;
mod parameters;
mod quota;
mod reply;
mod request;
mod responses;
mod server;
#[cfg(test)]
mod testing;
mod text;
mod tokenize;
mod transcript;
mod unsupported;
mod view;

pub use chat::{CallFormat, Parsers, Parsing, ReasoningFormat};
pub use config::Config;
pub use guard::{AllowedHost, AllowedOrigin};
pub use model::check_metadata;
pub use server::{run, run_interruptibly};
