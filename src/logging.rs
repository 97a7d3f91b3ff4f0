//! Sets up logs and traces for the command.

use std::env;

use anyhow::{Context, Result, anyhow};
use spillway_telemetry::{Collector, Role, Traces, log};

use crate::cli::{Cli, Command, MonitorFlags};

/// Returns the traces, if they are on, to be finished before the exit.
pub fn init(cli: &Cli) -> Result<Option<Traces>> {
    let (role, flags) = match &cli.command {
        Command::Gateway(args) => (Some(Role::Gateway), Some(&args.monitor)),
        Command::Scheduler(args) => (Some(Role::Scheduler), Some(&args.monitor)),
        Command::Worker(args) => (Some(Role::Worker), Some(&args.monitor)),
        // It sends no spans, but must not start children that would all refuse the address.
        Command::Serve(args) => (None, Some(&args.monitor)),
        _ => (None, None),
    };
    let collector = flags.map(collector).transpose()?.flatten();
    let traces = role.zip(collector).map(|(role, collector)| Traces::start(role, &collector));
    let traces = traces.transpose().context("cannot send traces")?;
    log::init(cli.log_level, cli.log_format, role, traces.as_ref());
    Ok(traces)
}

fn collector(flags: &MonitorFlags) -> Result<Option<Collector>> {
    let disabled = env::var("OTEL_SDK_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if flags.otlp_endpoint.is_some() || disabled {
        return Ok(flags.otlp_endpoint.clone());
    }
    let read = |name| {
        let url = env::var(name).ok().filter(|url| !url.is_empty())?;
        Some(url.parse().map_err(|remedy| anyhow!("{name} cannot be used: {remedy}")))
    };
    ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"].into_iter().find_map(read).transpose()
}
