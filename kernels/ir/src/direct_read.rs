//! Direct I/O: reads that pass the system's file cache by, and so take no memory but their destination.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A direct read's offset, length and address are multiples of this, which suits any disk's sectors.
const ALIGNMENT: usize = 4096;
/// The most that one read takes, and so about the most in a thread's bounce buffer.
pub const DIRECT_READ_BYTES: usize = 512 << 10;
/// A shorter read, such as of one row, is better served by the file cache.
const MIN_DIRECT_BYTES: usize = 32 << 10;

/// Is told the file that some reads go to, so that one which hangs can be named.
pub type FileNote = Arc<OnceLock<PathBuf>>;

thread_local! {
    static SCOPE: RefCell<Option<FileNote>> = const { RefCell::new(None) };
    static BOUNCE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Has the blobs that `work` reads on this thread use direct I/O, also where they are derived from others.
pub fn with_direct_reads<T>(note: FileNote, work: impl FnOnce() -> T) -> T {
    let outer = SCOPE.replace(Some(note));
    let result = work();
    SCOPE.set(outer);
    result
}

/// `None` if the read is to be an ordinary one, as it is on a file system that has no direct I/O.
pub(crate) fn read(path: &Path, file: &File, out: &mut [u8], offset: usize) -> Option<io::Result<()>> {
    SCOPE.with_borrow(|scope| scope.as_ref().map(|note| _ = note.get_or_init(|| path.into())))?;
    // Each read has its own handle, since Windows runs those of one handle in turn.
    let direct = (out.len() >= MIN_DIRECT_BYTES).then(|| reopen(file).ok())??;
    let outcome = BOUNCE.with_borrow_mut(|bounce| {
        let needed = out.len().min(DIRECT_READ_BYTES) + 3 * ALIGNMENT;
        if bounce.len() < needed {
            *bounce = vec![0; needed];
        }
        let start = bounce.as_ptr().align_offset(ALIGNMENT);
        let mut pieces = out.chunks_mut(DIRECT_READ_BYTES).zip((offset..).step_by(DIRECT_READ_BYTES));
        pieces.try_for_each(|(piece, offset)| read_piece(&direct, &mut bounce[start..], piece, offset))
    });
    Some(outcome).filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput))
}

fn read_piece(file: &File, bounce: &mut [u8], out: &mut [u8], offset: usize) -> io::Result<()> {
    let (skipped, mut done) = (offset % ALIGNMENT, 0);
    let bounce = &mut bounce[..(skipped + out.len()).next_multiple_of(ALIGNMENT)];
    while done < skipped + out.len() {
        match read_some(file, &mut bounce[done..], (offset - skipped + done) as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    out.copy_from_slice(&bounce[skipped..][..out.len()]);
    Ok(())
}

/// The same file, whatever now lies at its path.
#[cfg(unix)]
fn reopen(file: &File) -> io::Result<File> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

#[cfg(windows)]
fn reopen(file: &File) -> io::Result<File> {
    use std::os::windows::io::{AsRawHandle, HandleOrInvalid, OwnedHandle};
    use windows_sys::Win32::Storage::FileSystem::{
        FILE_FLAG_NO_BUFFERING, FILE_GENERIC_READ, FILE_SHARE_DELETE, FILE_SHARE_READ, ReOpenFile,
    };
    let sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
    // SAFETY: the handle is open, and the call returns a new one that nothing else owns, or an invalid one.
    let handle = unsafe {
        HandleOrInvalid::from_raw_handle(ReOpenFile(
            file.as_raw_handle(),
            FILE_GENERIC_READ,
            sharing,
            FILE_FLAG_NO_BUFFERING,
        ))
    };
    OwnedHandle::try_from(handle).map(File::from).map_err(|_| io::Error::last_os_error())
}

#[cfg(unix)]
fn read_some(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::read_at(file, out, offset)
}

#[cfg(windows)]
fn read_some(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, out, offset)
}

/// Asks the system to drop what its file cache has of a file. Where it declines, that merely stays until it is needed.
pub fn drop_from_file_cache(_file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and this advice changes no contents.
    unsafe {
        libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(_file), 0, 0, libc::POSIX_FADV_DONTNEED)
    };
}
