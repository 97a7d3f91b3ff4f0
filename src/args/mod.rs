//! The command line. `serve` is made of the same groups of flags as the roles that it starts.

mod access;
mod bench_case;
mod chat;
mod config_file;
mod drain;
mod foreign;
mod library;
mod model_settings;
mod offer;
mod operations;
mod parse;
mod roles;
mod shared;
mod speculation;
mod stages;
mod tools;
mod url;
mod values;
mod variables;

use clap::{Parser, Subcommand};
use tracing::Level;

pub use access::*;
pub use bench_case::{Case, choose_cases};
pub use chat::*;
pub use drain::*;
pub use library::*;
pub use offer::*;
pub use operations::*;
pub use parse::Environment;
pub use roles::*;
pub use shared::*;
pub use stages::*;
pub use tools::*;
pub use url::Url;

pub const LOOPBACK: &str = "127.0.0.1";

const EXAMPLES: &str = "\
Examples:
  spillway serve                                    Serve a small model at http://127.0.0.1:1919
  spillway serve --model Qwen/Qwen3-30B-A3B-FP8     Download a model and serve it
  spillway serve --library --idle-unload 900        Offer every downloaded model, and load each on demand
  spillway chat                                     Talk to the running server
  spillway inspect Qwen/Qwen3-30B-A3B-FP8           See whether a model fits, before downloading it";

const SERVE_EXAMPLES: &str = "\
Examples:
  spillway serve --model Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --vram-limit 12GiB
  spillway serve --model ./first --model ./second --idle-unload 900
  spillway serve --config spillway.toml
  spillway serve -m model.gguf -c 32768             llama.cpp's, vLLM's and FreeToken's flags work: docs/migrating.md";

#[derive(Parser)]
#[command(version, about, before_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: Level,
    /// text, or json for one object a line
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT")]
    pub log_format: spillway_telemetry::log::Format,
    /// What to log of flags that were accepted and do nothing, or that a later one replaced.
    #[arg(skip)]
    pub notices: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve models on this machine: a gateway, a scheduler and a worker for each device
    #[command(before_help = SERVE_EXAMPLES)]
    Serve(Box<Serve>),
    /// Run only the gateway, which speaks HTTP
    Gateway(Gateway),
    /// Run only the scheduler, which queues and routes requests
    Scheduler(Scheduler),
    /// Run only workers, each of which runs the model or some of its layers on one device
    Worker(Worker),
    /// Chat in the terminal with a running server, or with a model that it starts
    #[command(alias = "shell")]
    Chat(Chat),
    /// Download a model into the hub cache, or bring it up to date
    Pull(Pull),
    /// List the models on this machine, and whether each fits
    #[command(alias = "ls")]
    List(List),
    /// Delete a model from the hub cache
    Rm(Rm),
    /// Show the models that a running server has loaded
    Ps(RemoteFlags),
    /// Have a running server unload a model and give its memory back
    Unload(Unload),
    /// Measure the speed of a model, or of a running server
    Bench(Bench),
    /// Show what a checkpoint holds and how it would fit in memory, without loading it
    Inspect(Inspect),
    /// Write a model in another format or precision, and check the result
    Convert(Convert),
    /// Report on this machine, its devices and their kernels, for a bug report
    Doctor(Doctor),
    /// Check every kernel of a device against the reference
    Parity(Parity),
    /// Print a script that has a shell complete commands and flags
    Completions(Completions),
}

impl Command {
    /// Whether it runs until it is stopped.
    pub fn serves(&self) -> bool {
        matches!(self, Self::Serve(_) | Self::Gateway(_) | Self::Scheduler(_) | Self::Worker(_))
    }
}
