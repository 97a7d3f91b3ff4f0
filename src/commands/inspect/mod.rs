//! `spillway inspect`: what a checkpoint holds and how it would fit, from its headers.

mod diff;
mod text;

use anyhow::Result;
use serde::Serialize;
use spillway_hub::lookup;
use spillway_kernels::DeviceSpec;
use spillway_worker::{
    Config,
    inspect::{Inspection, Machine, Stage, Timing, inspect, stages},
};

use crate::{
    args,
    common::{model, report::say},
    supervisor::restart,
};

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

pub async fn run(mut args: args::Inspect) -> Result<()> {
    if let Some(other) = &args.diff {
        return diff::run(&args, other).await;
    }
    args.engine.ram_limit = args.engine.ram_limit.or(args.ram);
    let places = places(&args);
    let ((device, machine), layer_split) = (places[0], Vec::from_iter(args.layer_split.iter().map(|&it| it as usize)));
    let watch = restart::watch(&args.engine, restart::REPORT_TIMEOUT)?;
    let (model, headers) = lookup::on_disk_or_headers(&args.model).await?;
    let config = Config { watch, ..model::worker_config(model, device, args.engine) };
    let (source, no_chat) = model::read(&config)
        .map_err(|error| lookup::name_error(&config.served_model_name, headers.as_ref(), format!("{error:#}")))?;
    // The folder goes now, as a fault of the device would start the process over and leave it behind.
    let on_hub = headers.map(drop).map(|()| "it is not on this machine, so only its headers were fetched and checked");
    let timing = if on_hub.is_some() { Timing::AllButDisk } else { Timing::All };
    let mut inspection = inspect(&source, &config, machine, timing)?;
    let stages = if places.len() > 1 { stages(source, &config, &places, &layer_split)? } else { Vec::new() };
    if let Some(stage) = stages.iter().find(|stage| !stage.plan.fits).or(stages.first()) {
        (inspection.plan, inspection.fallback, inspection.decode) = (stage.plan.clone(), None, None);
    }
    inspection.warnings.extend(on_hub.map(String::from));
    let chat = no_chat.is_none();
    inspection.warnings.extend(no_chat.map(|why| format!("chat requests would be refused: {why}")));
    let report = Report { model: config.served_model_name, chat, inspection, stages };
    say(&if args.json { serde_json::to_string_pretty(&report)? } else { text::report(&report) });
    Ok(())
}

/// What each stage would run on. One value of a flag holds for all, though `--vram` not for a listed CPU.
fn places(args: &args::Inspect) -> Vec<(DeviceSpec, Machine)> {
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
