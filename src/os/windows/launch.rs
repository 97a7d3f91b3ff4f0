//! Starts children that get a listening socket and do not outlive this process.

use std::{
    io::{self, IsTerminal, Read, Write},
    mem,
    net::TcpListener,
    os::windows::io::{AsRawHandle, AsRawSocket, FromRawSocket, OwnedHandle},
    ptr::{self, null},
    slice,
    sync::{Mutex, PoisonError},
};

use tokio::process::{Child, Command};
use windows_sys::Win32::{
    Networking::WinSock::{
        FROM_PROTOCOL_INFO, INVALID_SOCKET, WSA_FLAG_NO_HANDLE_INHERIT, WSA_FLAG_OVERLAPPED, WSADuplicateSocketW,
        WSAPROTOCOL_INFOW, WSASocketW, WSAStartup,
    },
    System::{
        JobObjects::{
            AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
            JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
        },
        Threading::{CREATE_NEW_PROCESS_GROUP, GetCurrentProcess},
    },
};

use super::{owned, succeeded};

/// What lets one process open another's socket.
const PROTOCOL_INFO_BYTES: usize = size_of::<WSAPROTOCOL_INFOW>();

/// Runs a command any number of times. Each run takes the socket with [`inherited_listener`].
pub struct Launcher {
    command: Command,
    listener: TcpListener,
}

impl Launcher {
    pub fn new(command: Command, listener: TcpListener) -> Self {
        Self { command, listener }
    }

    pub fn spawn(&mut self) -> io::Result<Child> {
        end_children_with_this_process()?;
        let (reader, writer) = io::pipe()?;
        let child = self.command.stdin(reader).spawn()?;
        // A child that gets no socket ends, and is restarted like any other.
        if let Some(Err(error)) = child.id().map(|pid| send_listener(&self.listener, pid, writer)) {
            tracing::error!("cannot give a child its socket: {error}");
        }
        Ok(child)
    }
}

/// Ctrl-C then misses the child.
pub fn leave_process_group(command: &mut Command) {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
}

/// Puts this process in a job that Windows kills as the process ends, however that happens. Children are born into the
/// job, so none has a moment in which to escape.
pub fn end_children_with_this_process() -> io::Result<()> {
    static JOB: Mutex<Option<OwnedHandle>> = Mutex::new(None);
    let mut held = JOB.lock().unwrap_or_else(PoisonError::into_inner);
    if held.is_some() {
        return Ok(());
    }
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    // SAFETY: the job is new, and the limits are of the class and the size given.
    unsafe {
        let job = owned(CreateJobObjectW(null(), null()))?;
        let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        succeeded(SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size))?;
        succeeded(AssignProcessToJobObject(job.as_raw_handle(), GetCurrentProcess()))?;
        *held = Some(job);
    }
    Ok(())
}

/// Shares the socket with a process, through the pipe that is its standard input.
pub fn send_listener(listener: &TcpListener, pid: u32, mut input: impl Write) -> io::Result<()> {
    let mut info = WSAPROTOCOL_INFOW::default();
    // SAFETY: the socket is open, and the pointer is to a local.
    if unsafe { WSADuplicateSocketW(listener.as_raw_socket() as _, pid, &mut info) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the struct is integers with no padding between them.
    input.write_all(unsafe { slice::from_raw_parts((&raw const info).cast(), PROTOCOL_INFO_BYTES) })
}

pub fn inherited_listener() -> io::Result<TcpListener> {
    let mut bytes = [0; PROTOCOL_INFO_BYTES];
    if io::stdin().is_terminal() {
        return Err(io::Error::other("standard input is a console"));
    }
    io::stdin().read_exact(&mut bytes)?;
    // SAFETY: any bytes make a protocol info, which Windows checks. The pointers are to locals, and the socket is new.
    let listener = unsafe {
        WSAStartup(0x202, &mut mem::zeroed());
        let (info, any) = (ptr::read_unaligned(bytes.as_ptr().cast()), FROM_PROTOCOL_INFO);
        match WSASocketW(any, any, any, &info, 0, WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT) {
            INVALID_SOCKET => return Err(io::Error::last_os_error()),
            socket => TcpListener::from_raw_socket(socket as _),
        }
    };
    listener.local_addr().map(|_| listener)
}
