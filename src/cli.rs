//! The command line. `serve` is made of the same groups of flags as the roles that it starts.

use std::ffi::OsString;

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind, parser::ValueSource,
};
use spillway_kernels::watch::Injection;
use spillway_worker::{DeviceSpec, MemoryConfig};
use tracing::Level;

use crate::{
    bench::{Case, Url},
    values::{self, StrategyChoice},
};

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const DEFAULT_SCHEDULER: &str = "127.0.0.1:1920";
pub const LOOPBACK: &str = "127.0.0.1";

/// A command's flags, as the environment variables that say the same.
pub type Environment = Vec<(String, OsString)>;

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: Level,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a model on this machine: a gateway, a scheduler and a worker for each device
    Serve(Serve),
    /// Run only the gateway, which speaks HTTP
    Gateway(Gateway),
    /// Run only the scheduler, which queues and routes requests
    Scheduler(Scheduler),
    /// Run only a worker, which runs the model on one device
    Worker(Worker),
    /// Measure the speed of a model, or of a running server
    Bench(Bench),
    /// Show what a checkpoint holds and how it would fit in memory, without loading it
    Inspect(Inspect),
    /// Report on this machine, its devices and their kernels, for a bug report
    Doctor(Doctor),
    /// Check every kernel of a device against the reference
    Parity(Parity),
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub model: ModelFlags,
    /// auto, cpu, cuda:N or hip:N; a list starts one worker for each
    #[arg(long, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceSpec>,
    #[command(flatten)]
    pub api: ApiFlags,
    #[command(flatten)]
    pub queue: QueueFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct Gateway {
    /// The scheduler's address
    #[arg(long, default_value = DEFAULT_SCHEDULER, value_name = "HOST:PORT", value_parser = values::address)]
    pub scheduler: String,
    #[command(flatten)]
    pub api: ApiFlags,
    /// The model's name in the API [default: the name that the workers give]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub served_model_name: Option<String>,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct Scheduler {
    /// The address to listen on. gRPC has no authentication, so keep it on a network that you trust
    #[arg(long, default_value = LOOPBACK)]
    pub host: String,
    /// The gRPC port
    #[arg(long, default_value_t = 1920)]
    pub port: u16,
    #[command(flatten)]
    pub queue: QueueFlags,
    /// The most prompt tokens in a step of any worker [default: each worker's own limit]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    pub max_prefill_length: Option<u32>,
    /// Ids of workers that count as missing whenever they are not attached
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = values::word)]
    pub expected_workers: Vec<String>,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct Worker {
    /// The scheduler's address
    #[arg(long, default_value = DEFAULT_SCHEDULER, value_name = "HOST:PORT", value_parser = values::address)]
    pub scheduler: String,
    #[command(flatten)]
    pub model: ModelFlags,
    /// auto, cpu, cuda:N or hip:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceSpec,
    /// A name that is unique among the scheduler's workers [default: HOSTNAME:PORT]
    #[arg(long, value_name = "ID", value_parser = values::word)]
    pub worker_id: Option<String>,
    /// The address to answer gRPC health checks on
    #[arg(long, default_value = LOOPBACK)]
    pub host: String,
    /// The port for health checks; 0 takes a free one
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct Bench {
    /// Prompt tokens, output tokens and requests at once [default: 512:128:1 64:64:8, cut down to fit]
    #[arg(value_name = "PROMPT:OUTPUT:STREAMS", value_delimiter = ',')]
    pub cases: Vec<Case>,
    /// A running server to measure, instead of starting one
    #[arg(long, value_name = "URL")]
    pub url: Option<Url>,
    /// That server's bearer token
    #[arg(long, value_name = "KEY", value_parser = values::word)]
    pub api_key: Option<String>,
    /// Timed runs of each case, after one that warms up
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = values::count)]
    pub rounds: u32,
    /// Break each case's prefill and decode steps down by kernel instead
    #[arg(long)]
    pub by_kernel: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub model: ModelFlags,
    /// auto, cpu, cuda:N or hip:N; a list starts one worker for each
    #[arg(long, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceSpec>,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct Inspect {
    /// A model's folder, a weights file, or an id on the Hugging Face hub
    #[arg(value_name = "DIR|FILE|HUB_ID")]
    pub model: OsString,
    /// Plan for a GPU with this much free memory instead of this machine's device; 0 is no GPU
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub vram: Option<u64>,
    /// Plan for this much free host memory instead of this machine's
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub ram: Option<u64>,
    /// auto, cpu, cuda:N or hip:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceSpec,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct Doctor {
    /// Try the kernels on this model, which must be on this machine [default: a small made-up model]
    #[arg(long, value_name = "DIR|FILE|HUB_ID")]
    pub model: Option<OsString>,
    /// The devices to examine [default: the CPU and every GPU]
    #[arg(long, value_delimiter = ',')]
    pub device: Vec<DeviceSpec>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct Parity {
    /// auto, cpu, cuda:N or hip:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceSpec,
    /// Run only the checks whose name, kernel or variant matches
    #[arg(long, value_name = "GLOB")]
    pub filter: Option<String>,
    /// Add a large model's widths and long contexts to the small shapes
    #[arg(long)]
    pub full: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ModelFlags {
    /// A model's folder, a safetensors or GGUF file, or a Hugging Face id such as OWNER/NAME or OWNER/NAME:Q4_K_M
    #[arg(long, default_value = DEFAULT_MODEL, value_name = "DIR|FILE|HUB_ID")]
    pub model: OsString,
    /// The model's name in the API [default: the hub id, or the name of the folder or GGUF file]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub served_model_name: Option<String>,
}

#[derive(Args)]
pub struct ApiFlags {
    /// The address to listen on
    #[arg(long, default_value = LOOPBACK)]
    pub host: String,
    /// The HTTP port; 0 takes a free one
    #[arg(long, default_value_t = 1919)]
    pub port: u16,
    /// The bearer token that clients must send
    #[arg(long, value_name = "KEY", value_parser = values::word)]
    pub api_key: Option<String>,
    /// The output limit of requests that give none [default: the rest of the context]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    pub max_output_tokens: Option<u32>,
}

#[derive(Args)]
pub struct QueueFlags {
    /// The most requests that wait for a worker; one more is refused
    #[arg(long, value_name = "N", value_parser = values::count)]
    #[arg(default_value_t = spillway_scheduler::Config::default().max_queued_requests as u32)]
    pub max_queued_requests: u32,
}

#[derive(Args)]
#[command(next_help_heading = "Memory and kernels (sized to fit unless given)")]
pub struct EngineFlags {
    /// Where experts run: auto, resident, offload, hybrid or cpu
    #[arg(long, default_value = "auto", value_name = "STRATEGY", value_parser = values::strategy)]
    pub moe_strategy: StrategyChoice,
    /// Experts to cache on the GPU, over all layers
    #[arg(long, value_name = "SLOTS", value_parser = values::count, conflicts_with = "moe_cache_mem")]
    pub moe_cache_size: Option<u32>,
    /// The same as a size, such as 9GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub moe_cache_mem: Option<u64>,
    /// Threads that compute on the CPU; 0 chooses
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1024))]
    pub moe_cpu_threads: Option<u16>,
    /// The share of free device memory to take
    #[arg(long, value_name = "RATIO", value_parser = values::ratio)]
    pub memory_ratio: Option<f64>,
    /// All the device memory that a worker may take, such as 16GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub vram_limit: Option<u64>,
    /// The most host memory to pin, such as 1GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub pin_limit: Option<u64>,
    /// Tokens that a worker's KV cache holds
    #[arg(long, value_name = "TOKENS", value_parser = values::within(MemoryConfig::NUM_TOKENS))]
    pub num_tokens: Option<u32>,
    /// The most requests that a worker runs at once
    #[arg(long, value_name = "N", value_parser = values::within(MemoryConfig::RUNNING_REQUESTS))]
    pub max_running_requests: Option<u32>,
    /// The most prompt tokens in one step
    #[arg(long, value_name = "TOKENS", value_parser = values::within(MemoryConfig::PREFILL_LENGTH))]
    pub max_prefill_length: Option<u32>,
    /// Kernels not to use, by name or variant
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    pub disable_kernels: Vec<String>,
    /// How long a self-test or a step may take before it counts as hung [default: 120; 60 for inspect and doctor]
    #[arg(long, value_name = "SECONDS", value_parser = values::count)]
    pub kernel_timeout: Option<u32>,
    /// Makes kernels misbehave, for tests
    #[arg(long, hide = true, value_name = "FLAW:GLOB[:serving]", value_delimiter = ',')]
    pub inject_fault: Vec<Injection>,
}

#[derive(Args)]
pub struct ChildFlags {
    /// Started by `serve`, which passes the listening socket as standard input
    #[arg(long, hide = true)]
    pub supervised: bool,
}

impl Cli {
    /// Parses the process's arguments, or says in one line what is wrong with them. Exits after `--help`.
    pub fn read() -> Result<(Self, Environment), String> {
        let command = command();
        let parse = |matches: ArgMatches| {
            check_bench(&command, &matches)?;
            Ok((Self::from_arg_matches(&matches)?, environment(&command, &matches)))
        };
        command.clone().try_get_matches().and_then(parse).map_err(|error| {
            if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
                error.exit();
            }
            let text = error.to_string();
            let paragraphs = text.trim_start_matches("error: ").split("\n\n");
            let useful = paragraphs.filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
            useful.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>().join("; ")
        })
    }
}

/// Has each flag that takes a value read `SPILLWAY_<FLAG>` too.
fn command() -> clap::Command {
    let with_variable = |arg: clap::Arg| {
        if !arg.get_action().takes_values() {
            return arg;
        }
        let variable = format!("SPILLWAY_{}", arg.get_id().as_str().to_uppercase());
        arg.env(variable).hide_env_values(true).allow_negative_numbers(true)
    };
    // With `args_override_self`, a flag appended to a stock command line replaces the one already there.
    Cli::command().args_override_self(true).mut_args(with_variable).mut_subcommands(|role| role.mut_args(with_variable))
}

/// Refuses flags that `bench --url` would ignore. Their variables are let be, as they may be set for the server.
fn check_bench(command: &clap::Command, matches: &ArgMatches) -> Result<(), clap::Error> {
    const WITH_URL: [&str; 5] = ["url", "api-key", "rounds", "json", "log-level"];
    let Some(matches) = matches.subcommand_matches("bench").filter(|bench| bench.contains_id("url")) else {
        return Ok(());
    };
    let flags = command.find_subcommand("bench").into_iter().flat_map(clap::Command::get_arguments);
    let typed = flags.filter(|flag| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine));
    match typed.filter_map(clap::Arg::get_long).find(|flag| !WITH_URL.contains(flag)) {
        Some(flag) => {
            let message = format!("--{flag} is for a model that bench loads itself, so it cannot go with --url");
            Err(clap::Error::raw(ErrorKind::ArgumentConflict, message))
        }
        None => Ok(()),
    }
}

fn environment(command: &clap::Command, matches: &ArgMatches) -> Environment {
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let flags =
        command.get_arguments().chain(command.find_subcommand(name).into_iter().flat_map(|c| c.get_arguments()));
    let variable = |flag: &clap::Arg| {
        let values: Vec<_> = matches.get_raw(flag.get_id().as_str())?.collect();
        Some((flag.get_env()?.to_str()?.to_owned(), values.join(",".as_ref())))
    };
    flags.filter_map(variable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_flag() {
        command().debug_assert();
        let manual = include_str!("../docs/cli.md");
        for role in command().get_subcommands() {
            for flag in role.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(clap::Arg::get_long) {
                assert!(manual.contains(&format!("`--{flag}")), "docs/cli.md lacks --{flag}");
            }
        }
    }
}
