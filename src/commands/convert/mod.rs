//! `spillway convert`: a model written in another format or precision.

mod progress;
mod text;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, bail};
use serde::Serialize;
use spillway_convert::{CanonicalModel, Conversion, Options, Outcome, Plan};

pub use self::progress::Meter;
use crate::{
    args::{self, ModelFlags},
    common::{model, report::say},
    os,
};

#[derive(Serialize)]
struct Report<'a> {
    model: &'a str,
    out: Option<String>,
    dry_run: bool,
    #[serde(flatten)]
    plan: &'a Plan,
    #[serde(flatten)]
    outcome: Option<Outcome>,
}

pub async fn run(args: args::Convert) -> Result<()> {
    // A dry run needs only the headers of a model on the hub.
    let (model, _headers) = match args.dry_run {
        true => spillway_hub::lookup::on_disk_or_headers(&args.model).await?,
        false => (model::find(&ModelFlags { model: args.model, served_model_name: None }, Vec::new()).await?, None),
    };
    let mut source = CanonicalModel::open(&model.path)?;
    source.name = model.name;
    if let Some(adapter) = &args.lora {
        source.merge_lora(adapter)?;
    }
    let options = Options {
        format: args.format,
        rules: args.tensor_type,
        allow_below_floor: args.allow_below_floor,
        no_verify: args.no_verify,
        q4nx_order: args.q4nx_order,
    };
    let mut conversion = Conversion::plan(source, options)?;
    args.out.iter().try_for_each(|out| conversion.check(out))?;
    let conversion = Arc::new(conversion);
    let (model, out) = (&conversion.source.name, args.out.as_ref().map(|out| out.display().to_string()));
    let mut report = Report { model, out, dry_run: args.dry_run, plan: &conversion.plan, outcome: None };
    if !args.json {
        say(&text::plan(&report));
    }
    if let Some(out) = args.out.filter(|_| !args.dry_run) {
        report.outcome = Some(write(conversion.clone(), out).await?);
    }
    say(&if args.json { serde_json::to_string_pretty(&report)? } else { text::outcome(&report) });
    Ok(())
}

async fn write(conversion: Arc<Conversion>, out: PathBuf) -> Result<Outcome> {
    let (stop, hangup, writer) = (os::stop_signal()?, os::hangup_signal()?, conversion.clone());
    let mut writing = tokio::task::spawn_blocking(move || writer.run(&out, &Meter::new()));
    tokio::select! {
        outcome = &mut writing => return Ok(outcome??),
        () = stop => {}
        () = hangup => {}
    }
    // The signal may have come just before the first file, or just after the last.
    while !conversion.abandon() {
        if writing.is_finished() {
            return Ok(writing.await??);
        }
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    bail!("interrupted; what was written has been removed")
}
