//! `spillway inspect`: what a checkpoint holds and how it would fit, from its headers.

mod diff;
mod text;

use anyhow::{Result, anyhow};
use serde::Serialize;
use spillway_worker::{
    Config, Source,
    inspect::{Inspection, Machine, inspect},
};

use crate::{cli, model, restart, roles, say};

#[derive(Serialize)]
struct Report {
    model: String,
    /// Whether chat requests can be served, and not only completions.
    chat: bool,
    #[serde(flatten)]
    inspection: Inspection,
}

pub async fn run(args: cli::Inspect) -> Result<()> {
    if let Some(other) = &args.diff {
        return diff::run(&args, other).await;
    }
    let watch = restart::watch(&args.engine, restart::REPORT_TIMEOUT)?;
    let (model, outline) = model::present::or_outline(&args.model).await?;
    let config = Config { watch, ..roles::worker_config(model, args.device, args.engine) };
    let (source, no_chat) = read(&config)
        .map_err(|error| model::present::naming(&config.served_model_name, outline.as_ref(), format!("{error:#}")))?;
    // The folder goes now, as a fault of the device would start the process over and leave it behind.
    let on_hub = outline.map(drop).map(|()| "it is not on this machine, so only its headers were fetched and checked");
    let mut inspection = inspect(&source, &config, Machine { vram: args.vram, ram: args.ram })?;
    inspection.warnings.extend(on_hub.map(String::from));
    let chat = no_chat.is_none();
    inspection.warnings.extend(no_chat.map(|why| format!("chat requests would be refused: {why}")));
    let report = Report { model: config.served_model_name, chat, inspection };
    say(&if args.json { serde_json::to_string_pretty(&report)? } else { text::report(&report) });
    Ok(())
}

/// Checks a model as a worker and a gateway would. Also returns why it cannot chat, if it cannot.
pub fn read(config: &Config) -> Result<(Source, Option<String>)> {
    let (source, card) = Source::read(config)?;
    let no_chat = spillway_gateway::check_card(card).map_err(|why| anyhow!("{}: {why}", config.model.display()))?;
    Ok((source, no_chat))
}
