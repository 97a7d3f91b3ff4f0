//! Starting over on Unix: a thread that crashes is held, and the process replaces itself.

use std::{
    env, io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use spillway_kernels::watchdog::Watchdog;

use super::{Legacy, VARIABLE};
use crate::os;
pub use crate::os::{held_crash, release_crash};

/// A process needs no other to start over.
pub fn keep(_supervised: bool) -> io::Result<Option<ExitCode>> {
    Ok(None)
}

/// Returns what the thread that will start the process over must call first.
pub fn arm(_: &Watchdog) -> io::Result<impl FnOnce() + Send + use<>> {
    os::hold_crashes()?;
    let bond = os::ParentBond::of_this_thread();
    Ok(move || bond.adopt())
}

/// Each crash is held, and judged in this process.
pub fn disarm() {}

pub fn start_over(program: &Path, legacy: Legacy) -> io::Error {
    os::close_files_on_exec();
    Command::new(program).args(env::args_os().skip(1)).env(VARIABLE, legacy.text()).exec()
}
