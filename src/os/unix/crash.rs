//! Holds a thread that has crashed, so that another can decide what becomes of the process.

use std::{
    ffi::{c_int, c_void},
    io, ptr,
    sync::atomic::{AtomicI32, Ordering::SeqCst},
};

const SIGNALS: [(c_int, &str); 5] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGABRT, "SIGABRT"),
];
/// How long a crash is held at most, in hundredths of a second. It may have left a lock that the other thread needs.
const MAX_HOLD: usize = 3000;

static HELD: AtomicI32 = AtomicI32::new(0);

pub fn hold_crashes() -> io::Result<()> {
    for (signal, _) in SIGNALS {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that SA_SIGINFO calls for.
        let status = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = hold as extern "C" fn(_, _, _) as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut())
        };
        if status != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// The signal of a thread that is being held.
pub fn held_crash() -> Option<&'static str> {
    let held = HELD.load(SeqCst);
    SIGNALS.iter().find(|(signal, _)| *signal == held).map(|(_, name)| *name)
}

/// Lets the crash end the process.
pub fn release_crash() {
    HELD.store(0, SeqCst);
}

extern "C" fn hold(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid `info`, and each of these calls is safe in a signal handler.
    unsafe {
        // A signal that another process sent says nothing about this one's code.
        if (*info).si_code > 0 || (*info).si_pid() == libc::getpid() {
            HELD.store(signal, SeqCst);
            for _ in (0..MAX_HOLD).take_while(|_| HELD.load(SeqCst) != 0) {
                libc::poll(ptr::null_mut(), 0, 10);
            }
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Runs no library's exit handlers, which may wait for a device that hangs.
pub fn exit_at_once(code: c_int) -> ! {
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Keeps a driver's files, and with them its memory, from outliving `exec`. An old kernel leaves that to the driver.
pub fn close_files_on_exec() {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes only integers, and closes nothing yet.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
    }
}

/// The signal that [`super::die_with_parent`] set up. Each thread has its own, and `exec` keeps only its caller's.
#[derive(Clone, Copy)]
pub struct ParentDeathSignal(c_int);

impl ParentDeathSignal {
    pub fn of_this_thread() -> Self {
        let mut signal = 0;
        #[cfg(target_os = "linux")]
        // SAFETY: the pointer is to a local of the type that this form of `prctl` writes.
        unsafe {
            libc::prctl(libc::PR_GET_PDEATHSIG, &raw mut signal);
        }
        Self(signal)
    }

    pub fn apply(self) {
        #[cfg(target_os = "linux")]
        // SAFETY: this form of `prctl` takes only integers.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, self.0 as libc::c_ulong);
        }
    }
}
