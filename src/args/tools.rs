//! The flags of the commands that do one thing and exit.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgAction, Args, ValueHint, builder::PossibleValuesParser};
use spillway_convert::Rule;
use spillway_worker::DeviceSpec;

use super::{Case, Url, values};
use super::{EngineFlags, ModelFlags, SplitFlags};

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
    #[command(flatten)]
    pub split: SplitFlags,
}

#[derive(Args)]
pub struct Inspect {
    /// A model's folder, a weights file, or an id on the Hugging Face hub
    #[arg(value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
    pub model: OsString,
    /// Compare the names, shapes and types of its tensors with this model's instead
    #[arg(long, value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
    pub diff: Option<OsString>,
    /// With --diff, also check the second model's values and outputs against the first's, as `convert` does
    #[arg(long, requires = "diff")]
    pub verify: bool,
    /// Plan for a GPU with this much free memory instead of this machine's device; 0 is no GPU
    #[arg(long, value_name = "SIZE", value_parser = values::size, value_delimiter = ',', action = ArgAction::Set)]
    pub vram: Vec<u64>,
    /// Plan for this much free host memory instead of this machine's
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub ram: Option<u64>,
    /// auto, cpu, cuda:N or hip:N
    #[arg(long, default_value = "auto", value_delimiter = ',', action = ArgAction::Set)]
    pub device: Vec<DeviceSpec>,
    /// Plan for this many stages on one host. --vram or --device may then list one for each
    #[arg(long, default_value_t = 1, value_name = "STAGES", value_parser = values::within(1..=256))]
    pub pipeline_parallel_size: u32,
    /// How many layers each stage runs, such as 24,16 [default: by the devices' free memory]
    #[arg(long, value_name = "LAYERS", value_delimiter = ',', value_parser = values::count, action = ArgAction::Set)]
    pub layer_split: Vec<u32>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

impl Inspect {
    /// Refuses lists that do not suit the number of stages.
    pub fn check_stages(&self) -> Result<(), String> {
        let stages = self.pipeline_parallel_size as usize;
        if stages == 1 && !self.layer_split.is_empty() {
            return Err("--layer-split needs a --pipeline-parallel-size of 2 or more".into());
        }
        let lists = [("vram", self.vram.len()), ("device", self.device.len())];
        match lists.into_iter().find(|&(_, given)| given > 1 && given != stages) {
            Some((flag, given)) => Err(format!("--{flag} lists {given}, but --pipeline-parallel-size is {stages}")),
            None => Ok(()),
        }
    }
}

#[derive(Args)]
pub struct Convert {
    /// A model's folder, a weights file, or an id on the Hugging Face hub
    #[arg(long, value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
    pub model: OsString,
    /// A new or empty folder for the result, or a new file that ends in .gguf
    #[arg(long, value_name = "FOLDER|FILE", value_hint = ValueHint::AnyPath, required_unless_present = "dry_run")]
    pub out: Option<PathBuf>,
    /// What to write: bf16, f16, fp8-block, nvfp4 and mxfp4 are safetensors, q8_0, q4_k_m and their kin GGUF, q4nx
    /// FastFlowLM's format, and ftw-* FreeToken's
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(spillway_convert::formats()))]
    pub format: String,
    /// A folder with a LoRA adapter in PEFT's format, to merge into the weights
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub lora: Option<PathBuf>,
    /// Give the tensors whose names match another type; the first rule that matches applies
    #[arg(long, value_name = "REGEX=TYPE")]
    pub tensor_type: Vec<Rule>,
    /// Let --tensor-type quantize the small tensors that a model is ruined without
    #[arg(long)]
    pub allow_below_floor: bool,
    /// The order within Q4NX's tiles: p16 for FastFlowLM 0.9.45, p32 for its later builds [default: p16]
    #[arg(long, value_name = "p16|p32")]
    pub q4nx_order: Option<spillway_checkpoint::q4nx::Order>,
    /// Show the plan and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not read the result back and compare it with the source
    #[arg(long)]
    pub no_verify: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Doctor {
    /// Try the kernels on this model, which must be on this machine [default: a small made-up model]
    #[arg(long, value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
    pub model: Option<OsString>,
    /// The devices to examine [default: the CPU and every GPU]
    #[arg(long, value_delimiter = ',')]
    pub device: Vec<DeviceSpec>,
    /// Forget which kernels were fastest on each GPU, and time them again on --model or else at the next start
    #[arg(long)]
    pub tune: bool,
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
pub struct Completions {
    /// The shell to write the script for
    pub shell: clap_complete::Shell,
}
