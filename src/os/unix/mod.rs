//! Every call that only Unix has: signals, and what a child inherits.

mod crash;

use std::{
    fs::File,
    io,
    net::TcpListener,
    os::fd::{AsFd, OwnedFd},
};

use tokio::{
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
};

pub use crash::{ParentDeathSignal, close_files_on_exec, exit_at_once, held_crash, hold_crashes, release_crash};

/// Completes on SIGTERM or Ctrl-C. They are caught from this call on, not from the first poll.
pub fn stop_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Completes on Ctrl-C alone, after which nobody wants to wait.
pub fn interrupt_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}

/// Completes when the terminal goes away, unless that is to be ignored, as under `nohup`.
pub fn hangup_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only writes the present one there.
    let ignored = unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    };
    let hangup = (!ignored).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        match hangup {
            Some(mut hangup) => hangup.recv().await.unwrap_or_default(),
            None => std::future::pending().await,
        }
    })
}

/// Raises the soft limit on open files, often 1024, to the hard one. Each client's connection is a file.
pub fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls touch only `limit`, which outlives them.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// The kernel's version.
pub fn release() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?.trim().to_owned())
}

/// Keeps the process on these hardware threads. Call it before any other thread starts, as they inherit them.
pub fn set_cpu_affinity(cpus: &[usize]) {
    spillway_kernels::device_query::pin(cpus);
}

/// A terminal needs nothing.
pub fn prepare_console() {}

/// Another handle to a standard stream, which children do not inherit.
pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Whether it is a regular file, and no pipe, socket or terminal.
pub fn is_on_disk(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file())
}

/// Text from a pipe or a file.
pub fn decode_input(bytes: Vec<u8>) -> Option<String> {
    String::from_utf8(bytes).ok()
}

/// WSL2, which Docker Desktop also uses, reaches the GPU through Windows' display driver model.
pub fn has_wddm() -> bool {
    std::path::Path::new("/dev/dxg").exists()
}

/// Only Windows slows a program that has no focus.
pub fn refuse_power_throttling() {}

/// Has a write beyond `ulimit -f` fail as on a full disk, instead of killing the process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Also thaws the child, or else it would not hear.
pub fn ask_to_stop(child: &Child) {
    let Some(pid) = child.id() else { return };
    for signal in [libc::SIGTERM, libc::SIGCONT] {
        // SAFETY: `kill` touches no memory, and a child that has an id is not yet reaped, so the id is still its own.
        unsafe { libc::kill(pid as libc::pid_t, signal) };
    }
}

/// Signals from the terminal then miss the child.
pub fn leave_process_group(command: &mut Command) {
    command.process_group(0);
}

/// Runs a command any number of times. Each run takes the socket with [`inherited_listener`].
pub struct Launcher(Command);

impl Launcher {
    pub fn new(mut command: Command, listener: TcpListener) -> Self {
        command.stdin(OwnedFd::from(listener));
        die_with_parent(&mut command);
        Self(command)
    }

    pub fn spawn(&mut self) -> io::Result<Child> {
        self.0.spawn()
    }
}

pub fn inherited_listener() -> io::Result<TcpListener> {
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr().map(|_| listener)
}

/// Has the kernel kill the child when the thread that spawns it ends, however that happens.
#[cfg(target_os = "linux")]
fn die_with_parent(command: &mut Command) {
    let parent = std::process::id();
    let arm = move || {
        // SAFETY: this form of `prctl` takes only integers.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // A parent that died before that call sends no signal.
        if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: between fork and exec, `arm` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}

#[cfg(not(target_os = "linux"))]
fn die_with_parent(_: &mut Command) {}
