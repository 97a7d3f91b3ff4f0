//! Every call that only Windows has. It offers what `unix` does, by other means.

mod console;
mod launch;
mod stop;

use std::{
    fs::File,
    io,
    os::windows::io::{AsHandle, AsRawHandle, FromRawHandle, OwnedHandle},
};

use windows_sys::Win32::{
    Foundation::HANDLE,
    Storage::FileSystem::{FILE_TYPE_DISK, GetFileType},
    System::{
        SystemInformation::OSVERSIONINFOW,
        Threading::{
            GetCurrentProcess, PROCESS_POWER_THROTTLING_CURRENT_VERSION, PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
            PROCESS_POWER_THROTTLING_STATE, ProcessPowerThrottling, SetProcessAffinityMask, SetProcessInformation,
            TerminateProcess,
        },
    },
};

pub use console::{decode_input, prepare_console};
pub use launch::{Launcher, end_children_with_this_process, inherited_listener, leave_process_group, send_listener};
pub use stop::{ask_to_stop, hangup_signal, interrupt_signal, pass_stop_on, stop_signal};

/// The kernel's version, such as 10.0.26100. The usual call gives a program without a manifest that of Windows 8.
pub fn release() -> Option<String> {
    #[link(name = "ntdll")]
    unsafe extern "system" {
        fn RtlGetVersion(version: *mut OSVERSIONINFOW) -> i32;
    }
    let mut it = OSVERSIONINFOW { dwOSVersionInfoSize: size_of::<OSVERSIONINFOW>() as u32, ..Default::default() };
    // SAFETY: the pointer is to a local that holds its own size.
    let found = unsafe { RtlGetVersion(&mut it) } == 0;
    found.then(|| format!("{}.{}.{}", it.dwMajorVersion, it.dwMinorVersion, it.dwBuildNumber))
}

/// Keeps the process on these hardware threads. Where the system declines, it stays free.
pub fn set_cpu_affinity(cpus: &[usize]) {
    let mask = cpus.iter().filter(|&&cpu| cpu < usize::BITS as usize).fold(0, |mask, cpu| mask | 1 << cpu);
    // SAFETY: the call takes no pointers.
    unsafe { SetProcessAffinityMask(GetCurrentProcess(), mask) };
}

/// Another handle to a standard stream, which children do not inherit.
pub fn duplicate(stream: impl AsHandle) -> io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}

/// Whether it is a regular file. `Metadata::is_file` also says so of a pipe.
pub fn is_on_disk(file: &File) -> bool {
    // SAFETY: the file keeps its handle open.
    unsafe { GetFileType(file.as_raw_handle()) == FILE_TYPE_DISK }
}

/// Windows has no such limit.
pub fn allow_many_files() {}

/// Whether GPUs are under Windows' display driver model.
pub fn has_wddm() -> bool {
    true
}

/// Windows has no such limit.
pub fn survive_file_size_limit() {}

/// Keeps Windows from moving the process to efficiency cores while its window is hidden.
pub fn refuse_power_throttling() {
    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    // SAFETY: the pointer is to a local of the size given.
    unsafe {
        SetProcessInformation(
            GetCurrentProcess(),
            ProcessPowerThrottling,
            (&raw const state).cast(),
            size_of_val(&state) as u32,
        )
    };
}

/// Runs no library's exit handlers, which may wait for a device that hangs.
pub fn exit_at_once(code: i32) -> ! {
    // SAFETY: the calls have no preconditions.
    unsafe { TerminateProcess(GetCurrentProcess(), code as u32) };
    std::process::exit(code)
}

fn succeeded(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// The handle must be null, for a failed call, or have no other owner.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: the caller gives the handle up.
    if handle.is_null() { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedHandle::from_raw_handle(handle) }) }
}
