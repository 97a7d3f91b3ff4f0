use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

/// Logs to standard error. `level` applies to Spillway's own crates; libraries speak only of errors.
pub fn init(level: Level) {
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(colour).log_internal_errors(false);
    let filter = Targets::new().with_default(Level::ERROR).with_target("spillway", level);
    // The downloader logs each error that it also returns, and a failed command prints one line.
    let filter = filter.with_target("hf_hub", LevelFilter::OFF);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
