//! The flags of `serve`, and of each role that it starts.

use clap::Args;
use spillway_worker::DeviceSpec;

use super::values;
use super::{
    ApiFlags, ChildFlags, DrainFlags, EngineFlags, LOOPBACK, LeaseFlags, ModelFlags, MonitorFlags, OfferFlags,
    PerModelFlags, QueueFlags, SecurityFlags, SplitFlags, StageFlags,
};

pub const DEFAULT_FREEZE_TIMEOUT: u32 = 20;
const DEFAULT_SCHEDULER: &str = "127.0.0.1:1920";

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
    pub offer: OfferFlags,
    #[command(flatten)]
    pub per_model: PerModelFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub split: SplitFlags,
    #[command(flatten)]
    pub monitor: MonitorFlags,
    #[command(flatten)]
    pub security: SecurityFlags,
    #[command(flatten)]
    pub drain: DrainFlags,
    /// How long a role may be frozen before it is restarted; 0 never restarts it
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_FREEZE_TIMEOUT)]
    pub freeze_timeout: u32,
}

#[derive(Args)]
pub struct Gateway {
    /// The scheduler's address
    #[arg(long, default_value = DEFAULT_SCHEDULER, value_name = "HOST:PORT", value_parser = values::address)]
    pub scheduler: String,
    #[command(flatten)]
    pub api: ApiFlags,
    /// The default model's name in the API [default: the name that its workers give]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub served_model_name: Option<String>,
    /// The model for requests that name none, or a hosted one such as claude-* [default: the one served longest]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub default_model: Option<String>,
    /// The roles whose metrics are served with this one's, as `serve` gives them
    #[arg(long, hide = true, value_name = "NAME=ADDRESS", value_delimiter = ',')]
    pub siblings: Vec<String>,
    /// Where `serve` loads and unloads models
    #[arg(long, hide = true, value_name = "HOST:PORT")]
    pub loader: Option<String>,
    #[command(flatten)]
    pub child: ChildFlags,
    #[command(flatten)]
    pub monitor: MonitorFlags,
    #[command(flatten)]
    pub security: SecurityFlags,
    #[command(flatten)]
    pub drain: DrainFlags,
}

#[derive(Args)]
pub struct Scheduler {
    /// The address to listen on. Off loopback, it needs --cluster-token or --tls-cert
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
    #[command(flatten)]
    pub monitor: MonitorFlags,
    #[command(flatten)]
    pub security: SecurityFlags,
    #[command(flatten)]
    pub drain: DrainFlags,
    #[command(flatten)]
    pub election: LeaseFlags,
}

#[derive(Args)]
pub struct Worker {
    /// The scheduler's address
    #[arg(long, default_value = DEFAULT_SCHEDULER, value_name = "HOST:PORT", value_parser = values::address)]
    pub scheduler: String,
    #[command(flatten)]
    pub model: ModelFlags,
    /// auto, cpu, cuda:N or hip:N; a list starts one worker for each
    #[arg(long, default_value = "auto", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub device: Vec<DeviceSpec>,
    /// A name that is unique among the scheduler's workers [default: HOSTNAME:PORT]
    #[arg(long, value_name = "ID", value_parser = values::word)]
    pub worker_id: Option<String>,
    /// The address to answer gRPC health checks and other stages on
    #[arg(long, default_value = LOOPBACK)]
    pub host: String,
    /// The port for them, and the next ones for further devices; 0 takes free ones
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub split: SplitFlags,
    #[command(flatten)]
    pub stage: StageFlags,
    /// The hardware threads to keep to, as `serve` divides them
    #[arg(long, hide = true, value_name = "N", value_delimiter = ',')]
    pub cpus: Vec<usize>,
    /// Runs an embedding model or a reranker, for the gateway of `serve`
    #[arg(long, hide = true)]
    pub encoder: bool,
    #[command(flatten)]
    pub child: ChildFlags,
    #[command(flatten)]
    pub monitor: MonitorFlags,
    #[command(flatten)]
    pub security: SecurityFlags,
    #[command(flatten)]
    pub drain: DrainFlags,
}
