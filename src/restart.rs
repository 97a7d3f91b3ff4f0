//! Starts this process over when a kernel crashes, hangs or ruins its device.
//!
//! The process replaces itself, and hands what it has learnt to its next life in a variable. So it needs no supervisor
//! and no file, and a process that is started afresh, for whatever reason, tries every kernel again.

use std::{
    env,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use spillway_kernels::watch::{History, Watch};

use crate::{cli::EngineFlags, os};

const VARIABLE: &str = "SPILLWAY_EARLIER_LIVES";
const TICK: Duration = Duration::from_millis(200);

/// The defaults of `--kernel-timeout`: for a worker, and where someone waits for a report.
pub const WORKER_TIMEOUT: u32 = 120;
pub const REPORT_TIMEOUT: u32 = 60;

static PORT: AtomicU16 = AtomicU16::new(0);
static STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(Default, Serialize, Deserialize)]
struct Legacy {
    history: History,
    port: u16,
}

fn legacy() -> Legacy {
    env::var(VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

/// The port that an earlier life asked to keep, or 0.
pub fn kept_port() -> u16 {
    legacy().port
}

pub fn keep_port(port: u16) {
    PORT.store(port, Relaxed);
}

/// From now on a fault ends the process, as its next life would not know that it was asked to stop.
pub fn forbid() {
    STOPPING.store(true, Relaxed);
}

/// Starts the thread that restarts the process for the devices under the returned watch. Call it on the main thread.
pub fn watch(flags: &EngineFlags, default_timeout: u32) -> Result<Watch> {
    let patience = Duration::from_secs(flags.kernel_timeout.unwrap_or(default_timeout).into());
    let watch = Watch::new(legacy().history, patience, flags.inject_fault.clone());
    let program = env::current_exe().context("cannot find this program's file")?;
    os::hold_crashes().context("cannot catch signals")?;
    let (polled, bond) = (watch.clone(), os::ParentBond::of_this_thread());
    thread::Builder::new().name("watchdog".into()).spawn(move || {
        bond.adopt();
        loop {
            thread::sleep(TICK);
            let signal = os::held_crash();
            match polled.poll(TICK, signal) {
                Some((fault, history)) => restart(&program, &fault, history),
                None if signal.is_some() => os::release_crash(),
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
        let legacy = serde_json::to_string(&Legacy { history, port: PORT.load(Relaxed) }).unwrap_or_default();
        os::close_files_on_exec();
        let error = Command::new(program).args(env::args_os().skip(1)).env(VARIABLE, legacy).exec();
        tracing::error!("cannot start {} over: {error}", program.display());
    }
    os::exit_at_once(1)
}
