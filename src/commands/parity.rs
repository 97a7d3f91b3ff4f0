//! `spillway parity`: every kernel of a device against the reference.

use anyhow::{Result, ensure};
use spillway_kernels::parity::{self, Check, Options};

use crate::{args, common::report::say};

pub fn run(args: args::Parity) -> Result<()> {
    let opened = spillway_kernels::open(args.device, None)?;
    if let Some(reason) = &opened.degraded {
        tracing::warn!("{reason}");
    }
    let options = Options { filter: args.filter, full: args.full };
    let report = parity::run(&*opened.device, &options, &mut |check| {
        if !args.json {
            say(&describe(check));
        }
    });
    let (checks, failures) = (report.checks.len(), report.failures().count());
    if args.json {
        say(&serde_json::to_string_pretty(&report)?);
    } else if checks > 0 {
        for untested in &report.untested {
            let reasons: Vec<_> = untested.reasons.iter().map(String::as_str).collect();
            say(&format!("skip  {}: {}", untested.kernel, reasons.join("; ")));
        }
        say(&format!("{}: {} of {checks} checks passed", report.device, checks - failures));
    }
    ensure!(checks > 0, "no check on {} matches --filter", report.device);
    ensure!(report.passed(), "{failures} of {checks} checks failed on {}", report.device);
    Ok(())
}

fn describe(check: &Check) -> String {
    match &check.failure {
        Some(failure) => format!("FAIL  {}: {failure}", check.name),
        None => format!("ok    {}  (error {:.1e})", check.name, check.error.unwrap_or_default()),
    }
}
