//! Restart on Unix: a thread that crashes is held, and the process replaces itself with `exec`.

use std::{
    env, io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use spillway_kernels::watchdog::Watchdog;

use super::{RestartState, VARIABLE};
use crate::os;
pub use crate::os::{held_crash, release_crash};

/// A process needs no other to start over.
pub fn supervise_if_needed(_supervised: bool) -> io::Result<Option<ExitCode>> {
    Ok(None)
}

/// Returns what the thread that will start the process over must call first.
pub fn arm(_: &Watchdog) -> io::Result<impl FnOnce() + Send + use<>> {
    os::hold_crashes()?;
    let signal = os::ParentDeathSignal::of_this_thread();
    Ok(move || signal.apply())
}

/// Each crash is held, and judged in this process.
pub fn disarm() {}

pub fn restart(program: &Path, state: RestartState) -> io::Error {
    os::close_files_on_exec();
    Command::new(program).args(env::args_os().skip(1)).env(VARIABLE, state.text()).exec()
}
