//! A part in memory: its bytes, and after them a byte for each piece that says how far it is filled.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

use spillway_ir::{Error, Result};

use crate::Origin;
use crate::parts::{PAGE, Part};

const HUGE_PAGE: usize = 2 << 20;
pub const PIECE: usize = 4 * HUGE_PAGE;
/// From Linux 6.1 on. Not every C library names it.
const MADV_COLLAPSE: libc::c_int = 25;

const CLAIMED: u8 = 1;
const DONE: u8 = 2;

/// The nodes that have processors. Workers on all of them read the one copy.
static NODES: LazyLock<u64> = LazyLock::new(|| {
    let cpus = |node: &u64| fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"));
    (0..64).filter(|node| cpus(node).is_ok_and(|list| !list.trim().is_empty())).map(|node| 1 << node).sum()
});

fn file_len(len: usize) -> usize {
    len + len.div_ceil(PIECE)
}

/// An empty file for a part of `len` bytes, whose size nobody can change.
pub fn create(len: usize) -> io::Result<File> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    // Going past it would be answered with a signal.
    if file_len(len) as libc::rlim_t > limit.rlim_cur {
        return Err(io::Error::other("`ulimit -f` is less than a layer of the model"));
    }
    // SAFETY: the name is a C string, and a descriptor that comes back is new and has no other owner.
    let file = unsafe {
        match libc::memfd_create(c"spillway-weights".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.set_len(file_len(len) as u64)?;
    // SAFETY: this form of `fcntl` takes only integers.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW) };
    Ok(file)
}

pub struct Region {
    /// Addresses that were reserved so that `start` could be that of a huge page.
    reserved: Range<usize>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread. Its flags are atomic, and a byte is only ever given its one final value.
unsafe impl Send for Region {}
// SAFETY: likewise.
unsafe impl Sync for Region {}

impl Region {
    pub fn map(file: &File, len: usize) -> io::Result<Self> {
        if file.metadata()?.len() != file_len(len) as u64 {
            return Err(io::Error::other("another worker's memory has the wrong size"));
        }
        let map = |at: *mut u8, len, protection, flags, descriptor| {
            // SAFETY: a mapping goes where the system likes, or over addresses that this region has reserved.
            match unsafe { libc::mmap(at.cast(), len, protection, flags, descriptor, 0) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(start.cast::<u8>()),
            }
        };
        let room = file_len(len) + HUGE_PAGE;
        let first = map(null_mut(), room, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        let start = first.wrapping_add(first.align_offset(HUGE_PAGE));
        let region = Self { reserved: first.addr()..first.addr() + room, start, len };
        // Drivers pin only what can be written.
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        map(start, file_len(len), protection, flags, file.as_raw_fd())?;
        let _ = region.advise(0..file_len(len), libc::MADV_HUGEPAGE);
        region.spread();
        Ok(region)
    }

    /// Has pages come from each node in turn, unless the process was started with a policy.
    fn spread(&self) {
        let mut policy = libc::MPOL_DEFAULT;
        // SAFETY: the pointers are to values of the sizes given, and a policy leaves the mapping's contents alone.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, 0usize, 0usize);
            if NODES.count_ones() > 1 && policy == libc::MPOL_DEFAULT {
                let nodes: *const u64 = &*NODES;
                libc::syscall(libc::SYS_mbind, self.start, self.len, libc::MPOL_INTERLEAVE, nodes, 65usize, 0usize);
            }
        }
    }

    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> io::Result<()> {
        // SAFETY: the range is within the mapping, and none of the advice given here changes its contents.
        match unsafe { libc::madvise(self.start.wrapping_add(range.start).cast(), range.len(), advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Every piece must be done.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped. A worker that is late may still write to it, but only what is already there.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        (0..self.len).step_by(PIECE).map(|start| Piece { region: self, range: start..self.len.min(start + PIECE) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the addresses are this region's, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.with_addr(self.reserved.start).cast(), self.reserved.len()) };
    }
}

pub struct Piece<'a> {
    region: &'a Region,
    range: Range<usize>,
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    fn state(&self) -> &AtomicU8 {
        // SAFETY: the byte is mapped, and every worker reaches it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.region.start.add(self.region.len + self.range.start / PIECE)) }
    }

    /// Whether nobody had begun it.
    pub fn claim(&self) -> bool {
        self.state().fetch_or(CLAIMED, Ordering::Relaxed) == 0
    }

    pub fn is_done(&self) -> bool {
        self.state().load(Ordering::Acquire) & DONE != 0
    }

    /// Gives the piece memory and maps it, so that no step waits for that.
    ///
    /// Most systems give shared memory no huge pages, which stream and pin faster. They do merge a range that has a
    /// small page into a huge one, on that page's node, which is cheap while the range is nearly empty.
    pub fn touch(&self) -> Result<()> {
        let Self { region, range } = self;
        for huge in range.clone().step_by(HUGE_PAGE).filter(|start| start + HUGE_PAGE <= range.end) {
            // Nodes take turns by the small page, so the first of each huge one would always be on the same node.
            let seed = huge + huge / HUGE_PAGE % (HUGE_PAGE / PAGE) * PAGE;
            let _ = region.advise(seed..seed + PAGE, libc::MADV_POPULATE_WRITE);
        }
        let busy = |outcome: io::Result<()>| outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let _ = (0..3).all(|_| busy(region.advise(range.clone(), MADV_COLLAPSE)));
        match region.advise(range.clone(), libc::MADV_POPULATE_WRITE) {
            // Writing would be answered with a signal. Other errors mean that the system lacks this advice.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EFAULT)) => {
                Err(Error::Failed("the system has no more shared memory to give".into()))
            }
            _ => Ok(()),
        }
    }

    /// Reads through `buffer`, since repacking may leave other values in its output on the way, and other workers must
    /// never see bytes of a file that has changed.
    pub fn fill(&self, part: &Part<'_>, origin: Origin<'_>, buffer: &mut Vec<u8>) -> Result<()> {
        self.touch()?;
        let Range { start, end } = self.range;
        if buffer.len() < self.len() {
            *buffer = vec![0; self.len()];
        }
        let before = part.matrices.partition_point(|(offset, matrix)| offset + matrix.data.len() <= start);
        let mut filled = Vec::new();
        for (offset, matrix) in part.matrices[before..].iter().take_while(|(offset, _)| *offset < end) {
            let within = start.max(*offset) - start..end.min(offset + matrix.data.len()) - start;
            matrix.data.read_at(start + within.start - offset, &mut buffer[within.clone()])?;
            filled.push(within);
        }
        (origin.verify)()?;
        for within in filled {
            let (to, bytes) = (start + within.start, &buffer[within]);
            // SAFETY: the range is within the piece, and whoever else writes it writes the same.
            unsafe { self.region.start.add(to).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        self.state().fetch_or(DONE, Ordering::Release);
        Ok(())
    }
}
