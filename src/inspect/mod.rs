//! `spillway inspect`: what a checkpoint holds and how it would fit, from its headers.

mod diff;
mod text;

use anyhow::{Result, anyhow};
use serde::Serialize;
use spillway_kernels::DeviceSpec;
use spillway_worker::{
    Config, ModelSource,
    inspect::{Inspection, Machine, Stage, inspect, stages},
};

use crate::{cli, model, restart, roles, say};

#[derive(Serialize)]
struct Report {
    model: String,
    /// Whether chat requests can be served, and not only completions.
    chat: bool,
    #[serde(flatten)]
    inspection: Inspection,
    /// Empty if the model is not split.
    stages: Vec<Stage>,
}

pub async fn run(args: cli::Inspect) -> Result<()> {
    if let Some(other) = &args.diff {
        return diff::run(&args, other).await;
    }
    let places = places(&args);
    let ((device, machine), layer_split) = (places[0], Vec::from_iter(args.layer_split.iter().map(|&it| it as usize)));
    let watch = restart::watch(&args.engine, restart::REPORT_TIMEOUT)?;
    let (model, outline) = model::present::or_outline(&args.model).await?;
    let config = Config { watch, ..roles::worker_config(model, device, args.engine) };
    let (source, no_chat) = read(&config)
        .map_err(|error| model::present::naming(&config.served_model_name, outline.as_ref(), format!("{error:#}")))?;
    // The folder goes now, as a fault of the device would start the process over and leave it behind.
    let on_hub = outline.map(drop).map(|()| "it is not on this machine, so only its headers were fetched and checked");
    let mut inspection = inspect(&source, &config, machine)?;
    let stages = if places.len() > 1 { stages(source, &config, &places, &layer_split)? } else { Vec::new() };
    if let Some(stage) = stages.iter().find(|stage| !stage.plan.fits).or(stages.first()) {
        (inspection.plan, inspection.fallback) = (stage.plan.clone(), None);
    }
    inspection.warnings.extend(on_hub.map(String::from));
    let chat = no_chat.is_none();
    inspection.warnings.extend(no_chat.map(|why| format!("chat requests would be refused: {why}")));
    let report = Report { model: config.served_model_name, chat, inspection, stages };
    say(&if args.json { serde_json::to_string_pretty(&report)? } else { text::report(&report) });
    Ok(())
}

/// What each stage would run on. One value of a flag holds for all, though `--vram` not for a listed CPU.
fn places(args: &cli::Inspect) -> Vec<(DeviceSpec, Machine)> {
    let stages = args.pipeline_parallel_size as usize;
    let place = |stage| {
        let device = args.device[stage % args.device.len()];
        let vram = match args.vram[..] {
            [_] if args.device.len() > 1 && device == DeviceSpec::Cpu => None,
            [each] => Some(each),
            _ => args.vram.get(stage).copied(),
        };
        (device, Machine { vram, ram: args.ram })
    };
    (0..stages).map(place).collect()
}

/// Checks a model as a worker and a gateway would. Also returns why it cannot chat, if it cannot.
pub fn read(config: &Config) -> Result<(ModelSource, Option<String>)> {
    let (source, metadata) = ModelSource::read(config)?;
    let no_chat =
        spillway_gateway::check_metadata(metadata).map_err(|why| anyhow!("{}: {why}", config.model.display()))?;
    Ok((source, no_chat))
}
