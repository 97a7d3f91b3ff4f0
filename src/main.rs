//! The `spillway` binary: flags, logging, and the supervisor that runs the three roles on one machine.

mod args;
mod commands;
mod common;
#[cfg_attr(unix, path = "os/unix/mod.rs")]
#[cfg_attr(windows, path = "os/windows/mod.rs")]
mod os;
mod supervisor;

use std::process::ExitCode;

use args::{Cli, Command};
use commands::{
    bench, chat, completions, convert, doctor, gateway, inspect, library, parity, scheduler, serve, worker,
};
use common::{logging, report};
use spillway_telemetry::{
    log::Format,
    output::{self, Stream},
};
use supervisor::restart;
use tokio::runtime::Builder;

fn main() -> ExitCode {
    let code = run();
    output::flush();
    code
}

fn run() -> ExitCode {
    os::prepare_console();
    os::refuse_power_throttling();
    let (cli, flags) = match Cli::read() {
        Ok(parsed) => parsed,
        Err(mistake) => return fail(&mistake, 2),
    };
    let traces = match logging::init(&cli) {
        Ok(traces) => traces,
        Err(error) => return fail(&format!("{error:#}"), 2),
    };
    match restart::supervise_if_needed(&cli.command) {
        Ok(None) => {}
        Ok(Some(code)) => return code,
        Err(error) => return fail(&format!("{error:#}"), 1),
    }
    let warn = || cli.notices.iter().for_each(|notice| tracing::warn!("{notice}"));
    let serves = cli.command.serves();
    if serves {
        warn();
    }
    let outcome = match cli.command {
        Command::Serve(args) => block_on(Builder::new_current_thread(), serve::run(*args, flags)),
        Command::Gateway(args) => block_on(Builder::new_multi_thread(), gateway::run(args)),
        Command::Scheduler(args) => block_on(Builder::new_current_thread(), scheduler::run(args)),
        Command::Worker(args) => block_on(Builder::new_current_thread(), worker::run(args, flags)),
        Command::Chat(args) => block_on(Builder::new_current_thread(), chat::run(args, flags)),
        Command::Pull(args) => block_on(Builder::new_current_thread(), library::pull::run(args)),
        Command::List(args) => library::list::run(args),
        Command::Rm(args) => library::rm::run(args),
        Command::Ps(args) => block_on(Builder::new_current_thread(), library::ps::run(args)),
        Command::Unload(args) => block_on(Builder::new_current_thread(), library::unload::run(args)),
        Command::Bench(args) => block_on(Builder::new_current_thread(), bench::run(args, flags)),
        Command::Inspect(args) => block_on(Builder::new_current_thread(), inspect::run(args)),
        Command::Convert(args) => block_on(Builder::new_current_thread(), convert::run(args)),
        Command::Doctor(args) => doctor::run(args),
        Command::Parity(args) => parity::run(args),
        Command::Completions(args) => completions::run(args),
    };
    if let Some(traces) = traces {
        traces.finish();
    }
    match outcome {
        Ok(()) => {
            // Last, where a report does not bury them, and so that a failure stays one line.
            if !serves {
                warn();
            }
            ExitCode::SUCCESS
        }
        Err(error) if cli.log_format == Format::Json => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
        Err(error) => fail(&format!("{error:#}"), 1),
    }
}

fn block_on(mut builder: Builder, command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A blocking task, such as a model half loaded, must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn fail(message: &str, code: u8) -> ExitCode {
    Stream::Stderr.print(format!("error: {}\n", report::printable(message)).as_bytes());
    ExitCode::from(code)
}
