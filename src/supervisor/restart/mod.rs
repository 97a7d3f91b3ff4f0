//! Restarts this process when a kernel crashes, hangs or leaves its device unusable.
//!
//! The restart state, which holds the kernels' fault history, passes to the next run in a variable. So it needs no
//! supervisor and no file, and a process that is started afresh, for whatever reason, tries every kernel again.

#[cfg_attr(unix, path = "exec.rs")]
#[cfg_attr(windows, path = "parent.rs")]
mod system;

use std::{
    env,
    path::Path,
    process::ExitCode,
    sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use spillway_kernels::watchdog::{History, Watchdog};

use crate::{
    args::{Command, EngineFlags},
    os,
};

const VARIABLE: &str = "SPILLWAY_RESTART_STATE";
const TICK: Duration = Duration::from_millis(200);

/// The defaults of `--kernel-timeout`: for a worker, and where someone waits for a report.
pub const WORKER_TIMEOUT: u32 = 120;
pub const REPORT_TIMEOUT: u32 = 60;

static PORT: AtomicU16 = AtomicU16::new(0);
static STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(Default, Serialize, Deserialize)]
struct RestartState {
    history: History,
    port: u16,
}

impl RestartState {
    /// What this run would pass on if it had met no fault.
    fn current() -> Self {
        Self { port: PORT.load(Relaxed), ..inherited_state() }
    }

    fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

fn inherited_state() -> RestartState {
    env::var(VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

/// Call it before a command runs. Where it takes a second process to start one over, this one becomes the parent, and
/// returns the command's exit code.
pub fn supervise_if_needed(command: &Command) -> Result<Option<ExitCode>> {
    let supervised = match command {
        Command::Worker(args) => args.child.supervised,
        Command::Doctor(_) | Command::Inspect(_) | Command::List(_) => false,
        _ => return Ok(None),
    };
    system::supervise_if_needed(supervised).context("cannot start the process that does the work")
}

/// The port that an earlier run asked to keep, or 0.
pub fn kept_port() -> u16 {
    inherited_state().port
}

pub fn keep_port(port: u16) {
    PORT.store(port, Relaxed);
}

/// From now on a fault ends the process, as the next run would not know that it was asked to stop.
pub fn disable() {
    STOPPING.store(true, Relaxed);
    system::disarm();
}

/// Starts the thread that restarts the process for the devices under the returned watch. Call it on the main thread.
pub fn watch(flags: &EngineFlags, default_timeout: u32) -> Result<Watchdog> {
    let timeout = Duration::from_secs(flags.kernel_timeout.unwrap_or(default_timeout).into());
    let watch = Watchdog::new(inherited_state().history, timeout, flags.inject_fault.clone());
    let program = env::current_exe().context("cannot find this program's file")?;
    let (polled, take_over) = (watch.clone(), system::arm(&watch).context("cannot catch signals")?);
    thread::Builder::new().name("watchdog".into()).spawn(move || {
        take_over();
        loop {
            thread::sleep(TICK);
            let signal = system::held_crash();
            // A mapped file that was truncated is no kernel's fault, so the history stays as it is.
            if let Some(path) =
                signal.filter(|&it| it == "SIGBUS").and_then(|_| spillway_worker::changed_weights_file())
            {
                restart(
                    &program,
                    &format!("{}: the file was cut short while it was in use", path.display()),
                    inherited_state().history,
                );
            }
            match polled.poll(TICK, signal) {
                Some((fault, history)) => restart(&program, &fault, history),
                None if signal.is_some() => system::release_crash(),
                None => {}
            }
        }
    })?;
    Ok(watch)
}

fn restart(program: &Path, fault: &str, history: History) -> ! {
    if STOPPING.load(Relaxed) {
        tracing::error!("{fault}");
    } else {
        tracing::error!("{fault}, so the process starts over");
        let error = system::restart(program, RestartState { history, ..RestartState::current() });
        tracing::error!("cannot start {} over: {error}", program.display());
    }
    os::exit_at_once(1)
}
