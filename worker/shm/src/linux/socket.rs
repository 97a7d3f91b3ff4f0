//! The calls on Unix sockets that the standard library lacks.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

pub fn own_user() -> libc::uid_t {
    // SAFETY: the call takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

pub fn user_of(peer: &UnixStream) -> io::Result<libc::uid_t> {
    let (mut user, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `user`.
    match unsafe {
        libc::getsockopt(peer.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut user).cast(), &mut len)
    } {
        0 => Ok(user.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Refuses new callers, and wakes a thread that waits for one.
pub fn stop_listening(listener: &UnixListener) {
    // SAFETY: the call takes only integers.
    unsafe { libc::shutdown(listener.as_raw_fd(), libc::SHUT_RDWR) };
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

const RIGHTS_LEN: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

/// Makes a call on a message of one byte with room for a descriptor, and returns the rights as the call left them.
fn transfer(descriptor: Option<RawFd>, call: impl Fn(&mut libc::msghdr) -> isize) -> io::Result<Rights> {
    // SAFETY: both are plain C structures, for which zeros mean nothing at all.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    if let Some(descriptor) = descriptor {
        (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        (rights.header.cmsg_len, rights.descriptor) = (RIGHTS_LEN as _, descriptor);
    }
    let mut byte = 0u8;
    let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), RIGHTS_LEN as _);
    loop {
        match (call(&mut message), io::Error::last_os_error()) {
            (1, _) => return Ok(rights),
            (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            (_, error) if error.kind() == io::ErrorKind::Interrupted => {}
            (_, error) => return Err(error),
        }
    }
}

pub fn send(peer: &UnixStream, file: Option<&File>) -> io::Result<()> {
    let Some(file) = file else { return io::Write::write_all(&mut &*peer, &[0]) };
    // SAFETY: the message points to buffers that outlive the call.
    transfer(Some(file.as_raw_fd()), |message| unsafe { libc::sendmsg(peer.as_raw_fd(), message, libc::MSG_NOSIGNAL) })
        .map(drop)
}

pub fn receive(peer: &UnixStream) -> io::Result<Option<File>> {
    // SAFETY: the message points to buffers that outlive the call, and has their sizes.
    let rights = transfer(None, |message| unsafe { libc::recvmsg(peer.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC) })?;
    let carries = rights.header.cmsg_type == libc::SCM_RIGHTS && rights.header.cmsg_len == RIGHTS_LEN as _;
    // SAFETY: the system has just made the descriptor, for this process.
    Ok(carries.then(|| unsafe { File::from_raw_fd(rights.descriptor) }))
}
