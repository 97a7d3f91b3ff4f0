//! One module for each subcommand.

pub mod bench;
pub mod chat;
pub mod completions;
pub mod convert;
pub mod doctor;
pub mod gateway;
pub mod inspect;
pub mod library;
pub mod parity;
mod role;
pub mod scheduler;
pub mod serve;
pub mod worker;
