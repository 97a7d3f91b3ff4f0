//! Requests to stop. Windows has no SIGTERM, so each process that would hear one makes an event named after its id.

use std::{
    env, io,
    os::windows::io::{AsRawHandle, OwnedHandle},
    process,
    ptr::null,
    thread,
};

use tokio::{process::Child, signal::windows as console, sync::oneshot};
use windows_sys::Win32::{
    Foundation::WAIT_OBJECT_0,
    System::{
        Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, CTRL_LOGOFF_EVENT, SetConsoleCtrlHandler},
        Threading::{
            CreateEventW, EVENT_MODIFY_STATE, INFINITE, OpenEventW, SetEvent, TerminateProcess, WaitForSingleObject,
        },
    },
};

use super::{owned, succeeded};

/// The id of the process in whose place this one listens.
const VARIABLE: &str = "SPILLWAY_STOP_EVENT_PID";

fn name(pid: u32) -> Vec<u16> {
    format!("Local\\spillway-stop-{pid}\0").encode_utf16().collect()
}

/// Makes or opens a process's event. Once set, it stays set.
fn event(pid: u32) -> io::Result<OwnedHandle> {
    // SAFETY: the name ends in a zero, and the handle is new.
    unsafe { owned(CreateEventW(null(), 1, 0, name(pid).as_ptr())) }
}

/// Completes on [`ask_to_stop`], Ctrl-C or Ctrl-Break, or as the window closes or the system shuts down. They are caught
/// from this call on, not from the first poll.
pub fn stop_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let event = event(env::var(VARIABLE).ok().and_then(|pid| pid.parse().ok()).unwrap_or_else(process::id))?;
    let (ask, asked) = oneshot::channel();
    thread::Builder::new().name("stop".into()).spawn(move || {
        // SAFETY: this thread owns the handle.
        if unsafe { WaitForSingleObject(event.as_raw_handle(), INFINITE) } == WAIT_OBJECT_0 {
            let _ = ask.send(());
        }
    })?;
    let (mut interrupt, mut pause) = (console::ctrl_c()?, console::ctrl_break()?);
    let (mut close, mut shutdown) = (console::ctrl_close()?, console::ctrl_shutdown()?);
    Ok(async move {
        tokio::select! {
            Ok(()) = asked => {}
            _ = interrupt.recv() => {}
            _ = pause.recv() => {}
            _ = close.recv() => {}
            _ = shutdown.recv() => {}
        }
    })
}

/// Completes on Ctrl-C alone, after which nobody wants to wait.
pub fn interrupt_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut interrupt = console::ctrl_c()?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}

/// Never completes, since [`stop_signal`] hears the window close.
pub fn hangup_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    Ok(std::future::pending())
}

/// A child that does not listen yet has nothing to finish, and is ended.
pub fn ask_to_stop(child: &Child) {
    let Some((pid, process)) = child.id().zip(child.raw_handle()) else { return };
    // SAFETY: the name ends in a zero, the event's handle is new, and the child keeps its own open.
    unsafe {
        match owned(OpenEventW(EVENT_MODIFY_STATE, 0, name(pid).as_ptr())) {
            Ok(event) => SetEvent(event.as_raw_handle()),
            Err(_) => TerminateProcess(process, 1),
        };
    }
}

/// Leaves every request to stop this process to the runs of `command`, for as long as the result is kept.
pub fn pass_stop_on(command: &mut process::Command) -> io::Result<OwnedHandle> {
    /// The child shares the console, and hears these itself.
    extern "system" fn wait_for_child(signal: u32) -> i32 {
        // After the others, Windows ends the process as soon as this returns.
        while ![CTRL_C_EVENT, CTRL_BREAK_EVENT, CTRL_LOGOFF_EVENT].contains(&signal) {
            thread::park();
        }
        1
    }
    command.env(VARIABLE, process::id().to_string());
    // SAFETY: the handler has the signature that the call asks for.
    succeeded(unsafe { SetConsoleCtrlHandler(Some(wait_for_child), 1) })?;
    event(process::id())
}
