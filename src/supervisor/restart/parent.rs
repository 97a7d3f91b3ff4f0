//! Restart on Windows, where a process can neither replace itself nor catch every crash.
//!
//! The process that was started stays behind as a parent supervisor, and runs the command in a child. The child writes
//! a crash context down a pipe whenever its device takes up other work. When it ends, the parent reads the last one and
//! starts the next child.

use std::{
    env,
    io::{self, BufRead, BufReader, PipeWriter, Write},
    os::windows::io::{AsRawHandle, FromRawHandle},
    path::Path,
    process::{Command, ExitCode, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Serialize};
use spillway_kernels::watchdog::{Watchdog, Work};
use windows_sys::Win32::Foundation::{self as windows, HANDLE_FLAG_INHERIT, SetHandleInformation};

use super::{RestartState, VARIABLE};
use crate::os;

/// The child's end of the pipe, by its handle.
const PIPE: &str = "SPILLWAY_PARENT_PIPE";
/// The exit code of a child that asks to be restarted.
const RESTART_CODE: i32 = 75;
const CRASHES: [(i32, &str); 9] = [
    (windows::STATUS_ACCESS_VIOLATION, "an access violation"),
    (windows::STATUS_IN_PAGE_ERROR, "a page that could not be read"),
    (windows::STATUS_ILLEGAL_INSTRUCTION, "an illegal instruction"),
    (windows::STATUS_PRIVILEGED_INSTRUCTION, "an illegal instruction"),
    (windows::STATUS_INTEGER_DIVIDE_BY_ZERO, "a division by zero"),
    (windows::STATUS_STACK_OVERFLOW, "a stack overflow"),
    (windows::STATUS_HEAP_CORRUPTION, "a damaged heap"),
    (windows::STATUS_STACK_BUFFER_OVERRUN, "an abort"),
    // The C library's own abort.
    (3, "an abort"),
];

static PARENT_PIPE: Mutex<Option<PipeWriter>> = Mutex::new(None);

#[derive(Serialize, Deserialize)]
struct CrashContext {
    state: RestartState,
    /// What to blame for a crash.
    work: Option<Work>,
}

/// In the parent, runs the command to its end. In the child, returns `None`.
pub fn supervise_if_needed(supervised: bool) -> io::Result<Option<ExitCode>> {
    if let Some(handle) = env::var(PIPE).ok().and_then(|number| number.parse::<usize>().ok()) {
        // SAFETY: the parent passed this handle on for the purpose, and it is taken only here.
        *parent_pipe() = Some(unsafe { PipeWriter::from_raw_handle(handle as _) });
        return Ok(None);
    }
    let listener = supervised.then(os::inherited_listener).transpose()?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).stdin(if supervised { Stdio::piped() } else { Stdio::inherit() });
    os::end_children_with_this_process()?;
    let _stop = os::pass_stop_on(&mut command)?;
    loop {
        let (contexts, writer) = io::pipe()?;
        // SAFETY: the handle is open.
        if unsafe { SetHandleInformation(writer.as_raw_handle(), HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT) } == 0 {
            return Err(io::Error::last_os_error());
        }
        let mut child = command.env(PIPE, writer.as_raw_handle().addr().to_string()).spawn()?;
        drop(writer);
        if let Some((listener, input)) = listener.as_ref().zip(child.stdin.take()) {
            os::send_listener(listener, child.id(), input)?;
        }
        let last = BufReader::new(contexts).lines().map_while(Result::ok).last();
        let code = child.wait()?.code().unwrap_or(1);
        match last.and_then(|line| serde_json::from_str(&line).ok()).and_then(|context| next_state(context, code)) {
            Some(state) => command.env(VARIABLE, state.text()),
            None => return Ok(Some(u8::try_from(code).map_or_else(|_| os::exit_at_once(code), ExitCode::from))),
        };
    }
}

/// What the next run starts with, if there is to be one.
fn next_state(CrashContext { mut state, work }: CrashContext, code: i32) -> Option<RestartState> {
    if code != RESTART_CODE {
        let (_, crash) = CRASHES.iter().find(|(known, _)| *known == code)?;
        let fault = state.history.blame(&work?, &format!("crashed with {crash}"));
        tracing::error!("{fault}, so the process starts over");
    }
    Some(state)
}

fn parent_pipe() -> MutexGuard<'static, Option<PipeWriter>> {
    PARENT_PIPE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write(pipe: &mut Option<PipeWriter>, context: &CrashContext) -> io::Result<()> {
    let pipe = pipe.as_mut().ok_or_else(|| io::Error::other("it has no parent supervisor"))?;
    pipe.write_all((serde_json::to_string(context)? + "\n").as_bytes())
}

/// Returns what the thread that will start the process over must call first.
pub fn arm(watch: &Watchdog) -> io::Result<impl FnOnce() + Send + use<>> {
    // A parent that has gone takes this process with it.
    watch.tell(|work| {
        _ = write(&mut parent_pipe(), &CrashContext { state: RestartState::current(), work: work.cloned() })
    });
    Ok(|| ())
}

/// Clears the crash context for good, so that no restart follows.
pub fn disarm() {
    if let Some(mut pipe) = parent_pipe().take() {
        let _ = pipe.write_all(b"\n");
    }
}

/// A crash ends the process, and the parent judges it.
pub fn held_crash() -> Option<&'static str> {
    None
}

pub fn release_crash() {}

pub fn restart(_: &Path, state: RestartState) -> io::Error {
    // The lock is held to the end, so that this context is the last.
    let mut pipe = parent_pipe();
    match write(&mut pipe, &CrashContext { state, work: None }) {
        Ok(()) => os::exit_at_once(RESTART_CODE),
        Err(error) => error,
    }
}
