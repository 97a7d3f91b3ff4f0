//! `spillway list`: the models on this machine, and whether each fits.

use anyhow::Result;
use serde::Serialize;
use spillway_hub::{Model, library::Entry};
use spillway_worker::{
    Config, HostMemory, ModelSource,
    inspect::{Machine, Timing, inspect},
    size,
};

use crate::{
    args,
    common::{
        library, model,
        report::{columns, say},
    },
    supervisor::restart,
};

#[derive(Default, Serialize)]
struct Row {
    name: String,
    path: String,
    /// Of the weights' files.
    bytes: u64,
    commit: Option<String>,
    architecture: Option<String>,
    /// Whether it can be served in the memory that is free now.
    fits: bool,
    device: Option<String>,
    strategy: Option<&'static str>,
    max_model_len: Option<usize>,
    /// Why it cannot.
    reason: Option<String>,
}

impl Row {
    fn of(Entry { name, path, bytes, commit, .. }: Entry) -> Self {
        Self { name, path: path.to_string_lossy().into(), bytes, commit, ..Self::default() }
    }
}

pub fn run(args: args::List) -> Result<()> {
    let watch = restart::watch(&args.engine, restart::REPORT_TIMEOUT)?;
    let nothing = Model { path: Default::default(), name: String::new() };
    let mut config = Config { watch, ..model::worker_config(nothing, args.device, args.engine) };
    let mut rows = Vec::new();
    for entry in library::scan(true, args.models_dir.as_deref()) {
        (config.model, config.served_model_name) = (entry.path.clone(), entry.name.clone());
        rows.push(row(entry, &config)?);
    }
    say(&match args.json {
        true => format!("{:#}", serde_json::json!({"models": rows})),
        false if rows.is_empty() => "No model is on this machine yet. `spillway pull OWNER/NAME` gets one.".into(),
        false => table(&rows),
    });
    Ok(())
}

/// Fails only if the flags or the device would fail for any model.
fn row(entry: Entry, config: &Config) -> Result<Row> {
    if spillway_encoder::is_trained_for_it(&entry.path) {
        return encoder_row(entry);
    }
    let source = match library::may_be_served(&entry) {
        true => ModelSource::read(config).map_err(|error| error.to_string()),
        false => Err(format!("{} models are not supported", entry.model_types.join(" and "))),
    };
    let row = Row::of(entry);
    let inspection = match source {
        Ok((source, _)) => inspect(&source, config, Machine { vram: None, ram: None }, Timing::Nothing)?,
        Err(reason) => return Ok(Row { reason: Some(reason), ..row }),
    };
    let plan = inspection.fallback.filter(|fallback| fallback.fits).unwrap_or(inspection.plan);
    Ok(Row {
        architecture: Some(inspection.architecture),
        fits: plan.fits,
        device: Some(plan.device),
        strategy: plan.sizes.as_ref().and_then(|sizes| sizes.strategy),
        max_model_len: plan.sizes.map(|sizes| sizes.max_model_len),
        reason: plan.refusal,
        ..row
    })
}

fn encoder_row(entry: Entry) -> Result<Row> {
    let settings = spillway_encoder::Settings::read(&entry.path)?;
    // It holds its file and a copy of the weights while it loads.
    let fits = HostMemory::read().free.is_none_or(|free| free > 2 * entry.bytes);
    Ok(Row {
        architecture: Some(settings.architecture),
        fits,
        device: Some("cpu".into()),
        max_model_len: Some(settings.max_tokens),
        reason: (!fits).then(|| "loading it takes twice its size in free RAM".into()),
        ..Row::of(entry)
    })
}

fn table(rows: &[Row]) -> String {
    let fits = |row: &Row| match (&row.reason, &row.device, row.max_model_len) {
        (None, Some(device), Some(context)) => {
            let experts = row.strategy.map_or(String::new(), |strategy| format!(", {strategy}"));
            format!("yes: {device}{experts}, {context} tokens")
        }
        (reason, ..) => format!("no: {}", reason.as_deref().unwrap_or_default()),
    };
    let lines = rows.iter().map(|row| [row.name.clone(), size(row.bytes), fits(row)]);
    columns([["name", "size", "fits"].map(String::from)].into_iter().chain(lines), &[1])
}
