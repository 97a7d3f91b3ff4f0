//! The flags that say which models `serve` offers, and the settings that each of them comes to.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, ValueHint};

use super::{Environment, Serve, values};

#[derive(Args)]
#[command(next_help_heading = "Several models (repeat --model; each loads when a request names it)")]
pub struct OfferFlags {
    /// Settings in TOML, with the flags' names as keys and a [models.NAME] table for each model
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,
    /// Also offer every model in the hub cache
    #[arg(long)]
    pub library: bool,
    /// Also offer every model under this folder
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, value_parser = values::folder)]
    pub models_dir: Option<PathBuf>,
    /// The most models that are loaded at once, however much memory is free
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = values::count)]
    pub max_loaded_models: u32,
    #[arg(skip)]
    pub settings: OfferedSettings,
}

#[derive(Args)]
#[command(next_help_heading = "A model's settings")]
pub struct PerModelFlags {
    /// Unload a model that has had no request for this long; 0 never does
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    pub idle_unload: u32,
    /// Further names that the first model answers to
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = values::word)]
    pub aliases: Vec<String>,
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, value_parser = template)]
    pub chat_template: Option<String>,
    /// For requests that give none, as are the following [default: the model's]
    #[arg(long, value_name = "NUMBER", value_parser = values::between(0.0..=2.0))]
    pub temperature: Option<f32>,
    /// Sample among this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "N")]
    pub top_k: Option<u32>,
    /// Sample among the likeliest tokens that make up this share
    #[arg(long, value_name = "RATIO", value_parser = values::between(0.0..=1.0))]
    pub top_p: Option<f32>,
    /// Sample among the tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "RATIO", value_parser = values::between(0.0..=1.0))]
    pub min_p: Option<f32>,
    /// Divides the logits of tokens that have occurred
    #[arg(long, value_name = "NUMBER", value_parser = values::between(0.01..=10.0))]
    pub repetition_penalty: Option<f32>,
    /// Is taken off the logits of tokens that have been generated
    #[arg(long, value_name = "NUMBER", value_parser = values::between(-2.0..=2.0))]
    pub presence_penalty: Option<f32>,
    /// The same, for each time that they have
    #[arg(long, value_name = "NUMBER", value_parser = values::between(-2.0..=2.0))]
    pub frequency_penalty: Option<f32>,
}

#[derive(Default)]
pub struct OfferedSettings {
    /// Those of `--model` and of the file's tables. The first is the default.
    pub named: Vec<ModelSettings>,
    /// For the models of `--library` and `--models-dir`, if there is either.
    pub library: Option<Box<ModelSettings>>,
}

/// The command as it would be for one model alone.
pub struct ModelSettings {
    pub args: Serve,
    /// The same, for its workers.
    pub environment: Environment,
}

impl ModelSettings {
    /// A flag's value as it was written.
    pub fn text_of(&self, variable: &str) -> OsString {
        self.environment.iter().find(|(name, _)| name == variable).map(|(_, value)| value.clone()).unwrap_or_default()
    }
}

/// The text of a template's file. Jinja reads any line end as a line feed.
fn template(path: &str) -> Result<String, String> {
    let text = values::text_file(path.as_ref())?.replace("\r\n", "\n");
    spillway_gateway::check_template(&text).map(|()| text)
}
