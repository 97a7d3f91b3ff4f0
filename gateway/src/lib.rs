//! Spillway's HTTP APIs: text in, text out.
//!
//! An API module translates its protocol to one [`request::Request`], and the parts of a [`reply::Reply`] back.
//! Beneath those, [`generation`] deals in token ids and hides a lost scheduler.

mod auth;
mod chat;
mod cluster;
mod config;
mod error;
mod fields;
mod generation;
mod health;
mod model;
mod offload;
mod openai;
mod reply;
mod request;
mod server;
#[cfg(test)]
mod testing;
mod text;

pub use chat::{CallFormat, Parsers, Parsing, ReasoningFormat};
pub use config::Config;
pub use model::check_card;
pub use server::run;
