//! Spillway's HTTP APIs: text in, text out.
//!
//! An API module translates its protocol to one [`request::Request`], and the parts of a [`reply::Reply`] back.
//! Beneath those, [`generation`] deals in token ids and hides a lost scheduler.

mod anthropic;
mod auth;
mod chat;
mod cluster;
mod config;
mod error;
mod exchange;
mod fields;
mod generation;
mod health;
mod model;
mod offload;
mod openai;
mod openapi;
mod parameters;
mod reply;
mod request;
mod responses;
mod server;
#[cfg(test)]
mod testing;
mod text;
mod tokenize;
mod transcript;

pub use chat::{CallFormat, Parsers, Parsing, ReasoningFormat};
pub use config::Config;
pub use model::check_card;
pub use server::run;
