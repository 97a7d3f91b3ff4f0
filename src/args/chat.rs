//! The flags of `chat`.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, ValueHint};
use spillway_worker::DeviceSpec;

use super::{EngineFlags, SplitFlags};
use super::{Url, values};

#[derive(Args)]
pub struct Chat {
    /// One message to send before exiting. What is piped in is added to it
    pub message: Vec<String>,
    /// A running server [default: http://127.0.0.1:1919, unless --model is given]
    #[arg(long, alias = "server", value_name = "URL")]
    pub url: Option<Url>,
    /// That server's bearer token
    #[arg(long, value_name = "KEY", value_parser = values::word)]
    pub api_key: Option<String>,
    /// A model to start a server for; with --url, which of that server's models to use
    #[arg(long, value_name = "DIR|FILE|HUB_ID", value_hint = ValueHint::AnyPath)]
    pub model: Option<OsString>,
    /// A PNG, JPEG, WebP or GIF file to send with the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// From 0, which takes the likeliest token, to 2 [default: the model's]
    #[arg(long, value_name = "NUMBER", value_parser = values::temperature)]
    pub temperature: Option<f64>,
    /// Sample among the likeliest tokens that make up this share [default: the model's]
    #[arg(long, value_name = "RATIO", value_parser = values::ratio)]
    pub top_p: Option<f64>,
    /// The most tokens in a reply [default: the server's]
    #[arg(long, value_name = "TOKENS", value_parser = values::count)]
    pub max_tokens: Option<u32>,
    /// Fixes the random draws
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// How much a model that reasons should do so
    #[arg(long, value_name = "EFFORT", value_parser = ["none", "minimal", "low", "medium", "high", "xhigh", "max"])]
    pub reasoning_effort: Option<String>,
    /// auto, cpu, cuda:N or hip:N; a list starts one worker for each
    #[arg(long, default_value = "auto", value_delimiter = ',')]
    pub device: Vec<DeviceSpec>,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub split: SplitFlags,
}
