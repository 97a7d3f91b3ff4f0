//! What a worker is told at its start.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use spillway_ir::Strategy;
use spillway_kernels::DeviceSpec;
use spillway_kernels::watchdog::Watchdog;

#[derive(Debug, Clone, Default)]
pub struct Config {
    /// The scheduler's gRPC address, such as `http://127.0.0.1:1920`.
    pub scheduler: String,
    /// What the worker shows the scheduler, and asks of those who read its metrics over gRPC.
    pub security: spillway_proto::Security,
    /// Is kept told whether the worker is ready.
    pub monitor: spillway_telemetry::Monitor,
    /// How long running requests get to finish after `shutdown`. The scheduler resumes the rest elsewhere.
    pub drain_timeout: std::time::Duration,
    /// Names this worker among those of one scheduler.
    pub id: String,
    /// A checkpoint on this machine.
    pub model: PathBuf,
    /// The name that clients know the model by.
    pub served_model_name: String,
    pub device: DeviceSpec,
    /// Globs over kernel names or bare variants.
    pub disable_kernels: Vec<String>,
    pub memory: MemoryConfig,
    /// Keys and values are cached in FP8.
    pub fp8_kv_cache: bool,
    pub prefix_cache_dir: Option<PrefixCacheDir>,
    pub overrides: crate::Overrides,
    pub speculation: Speculation,
    /// Holds the vision tower, in place of the model's own or the one beside it.
    pub mmproj: Option<PathBuf>,
    /// Leaves any vision tower out.
    pub text_only: bool,
    /// Keeps its weights in host memory that the machine's other workers of this model use too.
    pub shares_weights: bool,
    /// Is told of all that the device does.
    pub watch: Watchdog,
    /// Set if the worker runs only some of the model's layers.
    pub stage: Option<StageConfig>,
}

impl Config {
    /// Of a group's stages, only the first does.
    pub(crate) fn takes_requests(&self) -> bool {
        self.stage.as_ref().is_none_or(|stage| stage.index == 0)
    }
}

/// Where evicted prefixes are written.
#[derive(Debug, Clone)]
pub struct PrefixCacheDir {
    pub path: PathBuf,
    /// The most bytes that its files may take.
    pub limit: Option<u64>,
}

/// A worker's place in a group of workers that split one model by layers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StageConfig {
    pub group: String,
    /// From 0, and below `count`.
    pub index: usize,
    /// At least 2.
    pub count: usize,
    /// Where the other stages reach this worker's listener, as `host:port`.
    pub address: String,
    /// How many layers each stage runs, none of them 0. If empty, the split follows the devices' free memory.
    pub layer_split: Vec<usize>,
    /// Sends everything over gRPC, even to a stage on the same host.
    pub stream_only: bool,
}

impl StageConfig {
    /// What the worker says of its place before the split is known.
    pub fn announcement(&self) -> spillway_proto::Stage {
        spillway_proto::Stage {
            group: self.group.clone(),
            index: self.index as u32,
            count: self.count as u32,
            address: self.address.clone(),
            run: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            ..Default::default()
        }
    }
}

/// Which tokens are drafted for the model to verify. What is `None` takes whatever helps.
#[derive(Debug, Clone, Default)]
pub struct Speculation {
    pub lookup: Option<bool>,
    /// With `Some(true)` or a `draft_model`, a head that is missing or does not fit is an error.
    pub head: Option<bool>,
    /// Holds the head, in place of the model's own.
    pub draft_model: Option<PathBuf>,
    /// A fixed depth.
    pub draft_tokens: Option<usize>,
}

impl Speculation {
    pub const DRAFT_TOKENS: RangeInclusive<usize> = 1..=crate::spec_decode::MAX_DRAFTS;

    pub(crate) fn requires_head(&self) -> bool {
        self.head.unwrap_or(self.draft_model.is_some())
    }
}

/// The flags that shape the memory plan. What is `None` is sized to fit.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct MemoryConfig {
    /// Bytes of device memory that the worker may take in all.
    pub vram_limit: Option<u64>,
    /// Bytes of host memory that it may take in all.
    pub ram_limit: Option<u64>,
    /// The share of free memory to take when there is no `vram_limit`.
    pub memory_ratio: Option<f64>,
    /// Tokens that the KV cache holds.
    pub num_tokens: Option<usize>,
    /// The longest context to serve. The model must allow it, and the KV cache hold it.
    pub max_model_len: Option<usize>,
    /// Makes that only a ceiling, below which the model's own limit and `num_tokens` may lie.
    pub max_model_len_is_ceiling: bool,
    /// Keeps nothing of a request for later ones.
    pub no_prefix_cache: bool,
    /// Bytes of host memory for evicted prefixes.
    pub prefix_cache_ram: Option<u64>,
    /// They go to a folder too, and need memory to wait in.
    pub writes_prefixes: bool,
    /// Makes a request's tokens and log-probabilities the same to the bit, whatever else the worker does.
    pub deterministic: bool,
    pub max_running_requests: Option<usize>,
    /// Tokens in one step.
    pub max_prefill_length: Option<usize>,
    /// `None` is `auto`.
    pub moe_strategy: Option<Strategy>,
    /// Experts cached on the device.
    pub moe_cache_size: Option<usize>,
    /// The same, in bytes.
    pub moe_cache_mem: Option<u64>,
    /// The same, as a share of all experts.
    pub moe_cache_rate: Option<f64>,
    /// Bytes of host memory that may be pinned.
    pub pin_limit: Option<u64>,
    pub moe_cpu_threads: Option<usize>,
}

impl MemoryConfig {
    pub const NUM_TOKENS: RangeInclusive<usize> = 2..=1 << 30;
    pub const RUNNING_REQUESTS: RangeInclusive<usize> = 1..=1 << 12;
    pub const PREFILL_LENGTH: RangeInclusive<usize> = 1..=1 << 20;

    /// Refuses figures that no machine could honour.
    pub(crate) fn check(&self) -> Result<(), String> {
        let counts = [
            ("--num-tokens", self.num_tokens, Self::NUM_TOKENS),
            ("--max-model-len", self.max_model_len, Self::NUM_TOKENS),
            ("--max-running-requests", self.max_running_requests, Self::RUNNING_REQUESTS),
            ("--max-prefill-length", self.max_prefill_length, Self::PREFILL_LENGTH),
        ];
        for (flag, count, range) in counts {
            if let Some(count) = count.filter(|count| !range.contains(count)) {
                return Err(format!("{flag} must be from {} to {}, not {count}", range.start(), range.end()));
            }
        }
        match self.memory_ratio {
            Some(ratio) if !(ratio > 0.0 && ratio <= 1.0) => {
                Err(format!("--memory-ratio must be above 0 and at most 1, not {ratio}"))
            }
            _ => Ok(()),
        }
    }
}
