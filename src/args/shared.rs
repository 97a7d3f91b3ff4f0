//! Groups of flags that several commands share.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, ValueEnum, ValueHint};
use spillway_gateway::{CallFormat, Parsing, ReasoningFormat};
use spillway_kernels::watchdog::Injection;
use spillway_worker::MemoryConfig;

use super::LOOPBACK;
use super::values::{self, StrategyChoice};

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(Args)]
pub struct ModelFlags {
    /// A model's folder, a safetensors or GGUF file, or a Hugging Face id such as OWNER/NAME or OWNER/NAME:Q4_K_M
    #[arg(long, default_value = DEFAULT_MODEL, value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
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
    #[command(flatten)]
    pub access: super::AccessFlags,
    /// The output limit of requests that give none [default: the rest of the context]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    pub max_output_tokens: Option<u32>,
    /// How long a streamed reply may be silent before it sends a keep-alive
    #[arg(long, default_value_t = 10, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=3600))]
    pub stream_keep_alive: u64,
    /// Where the sampling settings come from that a request leaves out
    #[arg(long, default_value = "model", value_name = "SOURCE")]
    pub sampling_defaults: DefaultsSource,
    /// How reasoning is told from the answer: auto, off, qwen3, deepseek_r1, deepseek_v3, kimi_k2, glm45, minimax_m2,
    /// nemotron_v3, gemma4, muse_glimmer, mistral or gpt_oss
    #[arg(long, default_value = "auto", value_name = "PARSER")]
    pub reasoning_parser: Parsing<ReasoningFormat>,
    /// How tool calls are read: auto, off, hermes, qwen3_coder, glm45, glm47, minimax_m2, gemma4, muse_glimmer,
    /// deepseek_v3, deepseek_v31, deepseek_v32, kimi_k2, gpt_oss, granite, mistral or llama3
    #[arg(long, default_value = "auto", value_name = "PARSER")]
    pub tool_call_parser: Parsing<CallFormat>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DefaultsSource {
    // The model's generation_config.json.
    Model,
    // The likeliest token is taken.
    None,
}

#[derive(Args)]
pub struct QueueFlags {
    /// The most new requests that wait for a model; more are refused, but for a key that has less than its share
    #[arg(long, value_name = "N", value_parser = values::count)]
    #[arg(default_value_t = spillway_scheduler::Config::default().max_queued_requests as u32)]
    pub max_queued_requests: u32,
    /// How long requests wait while no worker serves their model
    #[arg(long, value_name = "SECONDS")]
    #[arg(default_value_t = spillway_scheduler::Config::default().worker_wait.as_secs() as u32)]
    pub worker_wait: u32,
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
    /// The same as a share of all experts, such as 0.3
    #[arg(long, value_name = "SHARE", value_parser = values::share)]
    #[arg(conflicts_with_all = ["moe_cache_size", "moe_cache_mem"])]
    pub moe_cache_rate: Option<f64>,
    /// Threads that compute on the CPU; 0 chooses
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1024))]
    pub moe_cpu_threads: Option<u16>,
    /// The share of free device memory to take
    #[arg(long, value_name = "RATIO", value_parser = values::ratio)]
    pub memory_ratio: Option<f64>,
    /// All the device memory that a worker may take, such as 16GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub vram_limit: Option<u64>,
    /// All the host memory that a worker may take, such as 24GiB. Experts beyond it are read from disk
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub ram_limit: Option<u64>,
    /// The most host memory to pin, such as 1GiB. On Windows the default is two fifths of the machine's
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub pin_limit: Option<u64>,
    /// Where the tensors that match lie: device, pinned, cpu or mmap. The first match wins; -ot is short for this
    #[arg(long, value_name = "REGEX=PLACE")]
    pub override_tensor: Vec<spillway_worker::Overrides>,
    /// Tokens that a worker's KV cache holds
    #[arg(long, value_name = "TOKENS", value_parser = values::within(MemoryConfig::NUM_TOKENS))]
    pub num_tokens: Option<u32>,
    /// What the KV cache holds: auto is 16 bits, and fp8 (or q8_0) takes half the memory at some cost in accuracy
    #[arg(long, default_value = "auto", value_name = "TYPE")]
    pub kv_cache_dtype: KvCacheDtype,
    /// The longest prompt plus output to serve [default: the model's limit, as far as memory allows]
    #[arg(long, value_name = "TOKENS", value_parser = values::within(MemoryConfig::NUM_TOKENS))]
    pub max_model_len: Option<u32>,
    /// FreeToken's name for that. Its commands often ask for more than the model has, so this is only a ceiling
    #[arg(long, hide = true, value_name = "TOKENS", value_parser = values::within(MemoryConfig::NUM_TOKENS))]
    #[arg(overrides_with = "max_model_len")]
    pub max_seq_len_override: Option<u32>,
    /// Compute every prompt afresh, instead of reusing what it shares with earlier ones
    #[arg(long)]
    pub no_prefix_cache: bool,
    /// Host memory for evicted prefixes; 0 is none [default: up to a quarter of what is left, and 8GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub prefix_cache_ram: Option<u64>,
    /// A folder where prefixes are also kept, so that they outlive the worker
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub prefix_cache_dir: Option<std::path::PathBuf>,
    /// The most that they may take there [default: half of the free space, up to 32GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size, requires = "prefix_cache_dir")]
    pub prefix_cache_disk: Option<u64>,
    /// The most requests that a worker runs at once
    #[arg(long, value_name = "N", value_parser = values::within(MemoryConfig::RUNNING_REQUESTS))]
    pub max_running_requests: Option<u32>,
    /// The most prompt tokens in one step
    #[arg(long, value_name = "TOKENS", value_parser = values::within(MemoryConfig::PREFILL_LENGTH))]
    pub max_prefill_length: Option<u32>,
    #[command(flatten)]
    pub speculation: super::speculation::SpeculationFlags,
    /// The vision tower of a GGUF model [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Leave the vision tower out, and refuse images
    #[arg(long, conflicts_with = "mmproj")]
    pub text_model_only: bool,
    /// Give a request the same tokens and logprobs, to the bit, whatever else the server does
    #[arg(long)]
    pub deterministic: bool,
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum KvCacheDtype {
    Auto,
    // vLLM's and llama.cpp's names for 8 bits.
    #[value(alias = "fp8_e4m3", alias = "q8_0")]
    Fp8,
}

impl EngineFlags {
    pub fn has_fp8_kv_cache(&self) -> bool {
        self.kv_cache_dtype == KvCacheDtype::Fp8
    }
}

#[derive(Args)]
pub struct ChildFlags {
    /// Started by `serve`, which passes the listening socket as standard input
    #[arg(long, hide = true)]
    pub supervised: bool,
}
