//! What the file system says of a file, as far as that tells it from any other and from itself after a write.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

const NANOS: i128 = 1_000_000_000;
/// More than a tick of the clock that stamps files, and the same where times are whole seconds, as on FAT.
const TICK: Duration = Duration::from_millis(50);
const COARSE_TICK: Duration = Duration::from_millis(2050);
/// One write call sets the times as it begins, and may then take this long for each MiB, up to the limit.
const WRITE_TIME_PER_MIB: Duration = Duration::from_millis(2);
const MAX_WRITE_TIME: Duration = Duration::from_secs(4);
/// A time further ahead than this comes from another host's clock, and says nothing of the file's age.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(3);

/// Times are nanoseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub len: u64,
    pub links: u64,
    pub mtime: i128,
    /// Unlike `mtime`, no program can set it back. A new name, owner or mode moves it too.
    pub ctime: i128,
}

impl Stamp {
    #[cfg(unix)]
    pub fn of(file: &File) -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;
        let stat = file.metadata()?;
        Ok(Self {
            device: stat.dev(),
            inode: stat.ino(),
            len: stat.len(),
            links: stat.nlink(),
            mtime: i128::from(stat.mtime()) * NANOS + i128::from(stat.mtime_nsec()),
            ctime: i128::from(stat.ctime()) * NANOS + i128::from(stat.ctime_nsec()),
        })
    }

    #[cfg(windows)]
    pub fn of(file: &File) -> io::Result<Self> {
        use std::os::windows::io::AsRawHandle;
        use windows_sys::Win32::Storage::FileSystem as windows;
        /// Windows counts 100 ns from 1601.
        const UNIX_EPOCH: i128 = 11_644_473_600 * NANOS;
        let mut info = windows::BY_HANDLE_FILE_INFORMATION::default();
        let mut times = windows::FILE_BASIC_INFO::default();
        let (handle, size) = (file.as_raw_handle(), size_of_val(&times) as u32);
        // SAFETY: the handle is open, and each pointer is to a local of the type and size that its call writes.
        let is_read = unsafe {
            windows::GetFileInformationByHandle(handle, &mut info) != 0
                && windows::GetFileInformationByHandleEx(handle, windows::FileBasicInfo, (&raw mut times).cast(), size)
                    != 0
        };
        if !is_read {
            return Err(io::Error::last_os_error());
        }
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let nanos = |time: i64| i128::from(time) * 100 - UNIX_EPOCH;
        Ok(Self {
            device: info.dwVolumeSerialNumber.into(),
            inode: join(info.nFileIndexHigh, info.nFileIndexLow),
            len: join(info.nFileSizeHigh, info.nFileSizeLow),
            links: info.nNumberOfLinks.into(),
            mtime: nanos(times.LastWriteTime),
            // FAT keeps no time of change.
            ctime: nanos(if times.ChangeTime == 0 { times.LastWriteTime } else { times.ChangeTime }),
        })
    }

    /// `None` unless the path leads to a regular file. Opening anything else, such as a pipe, could block for good.
    pub fn at(path: &Path) -> Option<Self> {
        path.is_file().then(|| Self::of(&File::open(path).ok()?).ok())?
    }

    /// How long after `read_at` the file's last write is surely over, and a further one sure to change this stamp.
    /// `None` if that held already. Git calls a file "racily clean" until then.
    pub fn time_to_settle(&self, read_at: SystemTime) -> Option<Duration> {
        let changed_at = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.ctime.try_into().ok()?);
        if changed_at > SystemTime::now() + MAX_CLOCK_SKEW {
            return None;
        }
        let tick = if self.ctime % NANOS == 0 { COARSE_TICK } else { TICK };
        let mebibytes = u32::try_from(self.len >> 20).unwrap_or(u32::MAX);
        (changed_at + tick + MAX_WRITE_TIME.min(WRITE_TIME_PER_MIB * mebibytes)).duration_since(read_at).ok()
    }
}
