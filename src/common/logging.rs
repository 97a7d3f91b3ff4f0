//! Sets up logs and traces for the command.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    env,
    fs::File,
    io::{self, IsTerminal, Write},
    panic, thread,
};

use anyhow::{Context, Result};
use spillway_telemetry::{Collector, Role, Traces, log, output::Stream};

use crate::{
    args::{Cli, Command, MonitorFlags},
    os,
};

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
    // The other commands' output is their result, so they wait for its reader.
    if cli.command.serves() {
        stop_waiting_for_readers().context("cannot set up the log")?;
    }
    let collector = flags.map(collector).transpose()?.flatten();
    let traces = role.zip(collector).map(|(role, collector)| Traces::start(role, &collector));
    let traces = traces.transpose().context("cannot send traces")?;
    log::init(cli.log_level, cli.log_format, role, traces.as_ref());
    Ok(traces)
}

fn stop_waiting_for_readers() -> io::Result<()> {
    queue(Stream::Stdout, io::stdout(), os::duplicate(io::stdout()))?;
    queue(Stream::Stderr, io::stderr(), os::duplicate(io::stderr()))?;
    // The standard hook writes to standard error itself.
    panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (thread::current(), Backtrace::capture());
        let trace = if trace.status() == BacktraceStatus::Captured { trace.to_string() } else { String::new() };
        let text = format!("thread '{}' {panic}\n{trace}", thread.name().unwrap_or("<unnamed>"));
        Stream::Stderr.print_urgently(text.as_bytes());
    }));
    Ok(())
}

fn queue(stream: Stream, standard: impl Write + Send + 'static, duplicate: io::Result<File>) -> io::Result<()> {
    match duplicate {
        // A file has no reader to wait for, and written directly it keeps the last line before any crash.
        Ok(file) if os::is_on_disk(&file) => Ok(()),
        // A write that is stuck in the standard handle would hold its lock against other threads.
        Ok(file) if !(cfg!(windows) && file.is_terminal()) => stream.start_queue(file),
        // Only the standard handle speaks UTF-16 to a console.
        _ => stream.start_queue(standard),
    }
}

fn collector(flags: &MonitorFlags) -> Result<Option<Collector>> {
    let disabled = env::var("OTEL_SDK_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if flags.otlp_endpoint.is_some() || disabled {
        return Ok(flags.otlp_endpoint.clone());
    }
    Collector::from_variables().map_err(anyhow::Error::msg)
}
