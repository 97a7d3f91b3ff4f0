//! The flags of the commands that manage models: on disk, and in a running server.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use spillway_worker::DeviceSpec;

use super::{EngineFlags, Url, values};

#[derive(Args)]
pub struct Pull {
    /// A Hugging Face id, such as OWNER/NAME or OWNER/NAME:Q4_K_M
    #[arg(value_name = "HUB_ID")]
    pub model: String,
    /// A branch, a tag or a commit
    #[arg(long, default_value = "main", value_name = "NAME", value_parser = values::word)]
    pub revision: String,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct List {
    /// Also list the models under this folder
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, value_parser = values::folder)]
    pub models_dir: Option<PathBuf>,
    /// The device to fit them to: auto, cpu, cuda:N or hip:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceSpec,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct Rm {
    /// A model in the hub cache, as `spillway list` names it. OWNER/NAME alone is all that the cache has of it
    #[arg(value_name = "NAME")]
    pub name: String,
    /// Do not ask first, which it does only on a terminal
    #[arg(long, short)]
    pub yes: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RemoteFlags {
    /// The running server
    #[arg(long, default_value = "http://127.0.0.1:1919", value_name = "URL")]
    pub url: Url,
    /// That server's bearer token
    #[arg(long, value_name = "KEY", value_parser = values::word)]
    pub api_key: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Unload {
    /// The model's name in the API [default: every model that is loaded]
    #[arg(value_name = "NAME")]
    pub name: Option<String>,
    #[command(flatten)]
    pub server: RemoteFlags,
}
