//! Weight bytes that stay in their file until a back end wants them.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use crate::{Error, Result, direct_read};

/// Writes whole units of derived bytes, from the one with the given index on.
type Fill = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

enum Source {
    Derived { len: usize, unit: usize, fill: Box<Fill>, whole: OnceLock<Vec<u8>> },
    File { path: PathBuf, file: File, map: Mmap, checks_due: AtomicU8 },
    Memory(Vec<u8>),
    Shared(Box<dyn AsRef<[u8]> + Send + Sync>),
}

/// The most steps that a back end has in flight.
const STEPS_IN_FLIGHT: u8 = 2;

thread_local! {
    /// The files opened so far, inside [`Blob::record`].
    static OPENED: RefCell<Option<Vec<Blob>>> = const { RefCell::new(None) };
}

/// A cheaply cloned range of a file or of memory, with no promise of alignment.
#[derive(Clone)]
pub struct Blob {
    source: Arc<Source>,
    range: Range<usize>,
}

impl Blob {
    /// Maps a whole file without reading it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is read-only. Another program may still write the file, which changes weights and no
        // index or length; a worker looks for that with `take_read`, and discards what it has computed.
        let map = unsafe { Mmap::map(&file)? };
        let (range, path) = (0..map.len(), path.to_owned());
        let blob = Self { range, source: Arc::new(Source::File { path, file, map, checks_due: AtomicU8::new(0) }) };
        OPENED.with_borrow_mut(|opened| {
            if let Some(opened) = opened {
                opened.push(blob.clone());
            }
        });
        Ok(blob)
    }

    /// Runs `work`, and also returns every file that it opens on this thread.
    pub fn record<T>(work: impl FnOnce() -> T) -> (T, Vec<Self>) {
        let outer = OPENED.replace(Some(Vec::new()));
        let result = work();
        (result, OPENED.replace(outer).unwrap_or_default())
    }

    /// The file that this is a range of, and the path that it was opened by.
    pub fn file(&self) -> Option<(&Path, &File)> {
        let Source::File { path, file, .. } = &*self.source else { return None };
        Some((path, file))
    }

    /// Whether the step that was just collected may have read this blob's file. Call it once after each step. A read
    /// counts for two calls, since it may belong to the step that is still in flight.
    pub fn take_read(&self) -> bool {
        let Source::File { checks_due, .. } = &*self.source else { return false };
        checks_due.fetch_update(Relaxed, Relaxed, |due| due.checked_sub(1)).is_ok()
    }

    /// It stores only on a change, so that threads which read side by side do not contend for the cache line.
    fn note_read(&self) {
        if let Source::File { checks_due, .. } = &*self.source
            && checks_due.load(Relaxed) != STEPS_IN_FLIGHT
        {
            checks_due.store(STEPS_IN_FLIGHT, Relaxed);
        }
    }

    /// Whole pages of host memory that other processes use too. Back ends use such weights where they lie.
    pub fn shared(memory: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..memory.as_ref().len(), source: Arc::new(Source::Shared(Box::new(memory))) }
    }

    /// All of the [shared](Self::shared) memory that this is a part of, if any.
    pub fn shared_whole(&self) -> Option<Self> {
        let Source::Shared(memory) = &*self.source else { return None };
        Some(Self { range: 0..(**memory).as_ref().len(), source: self.source.clone() })
    }

    /// `count` units of `unit` bytes that `fill` makes whenever they are read, such as rows that a file stores in
    /// another order or layout. `fill` is given the index of a unit, and room for some whole units from there on.
    pub fn derived(
        count: usize,
        unit: usize,
        fill: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (len, whole) = (count * unit, OnceLock::new());
        Self {
            range: 0..len,
            source: Arc::new(Source::Derived { len, unit: unit.max(1), fill: Box::new(fill), whole }),
        }
    }

    /// The parts end to end. Reading goes straight to them.
    pub fn joined(parts: Vec<Self>) -> Self {
        if let [only] = &parts[..] {
            return only.clone();
        }
        let ends = Vec::from_iter(parts.iter().scan(0, |end, part| {
            *end += part.len();
            Some(*end)
        }));
        Self::derived(ends.last().map_or(0, |&end| end), 1, move |mut offset, mut out| {
            while !out.is_empty() {
                let index = ends.partition_point(|&end| end <= offset);
                let left = ends[index] - offset;
                let (front, rest) = out.split_at_mut(left.min(out.len()));
                parts[index].read_at(parts[index].len() - left, front)?;
                (offset, out) = (offset + front.len(), rest);
            }
            Ok(())
        })
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this blob, or `None` if the range leaves it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len()).then(|| Self {
            source: self.source.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// The bytes in place. File pages that are touched count toward this process's memory, and derived bytes are all
    /// made and kept, as 0xff if their file has become unreadable. Back ends load through [`Self::read_at`].
    ///
    /// A file's bytes must be asked for again in each step, for [`Self::take_read`].
    pub fn bytes(&self) -> &[u8] {
        self.note_read();
        match &*self.source {
            Source::Derived { len, fill, whole, .. } => &whole.get_or_init(|| {
                let mut bytes = vec![0; *len];
                fill(0, &mut bytes).unwrap_or_else(|_| bytes.fill(0xff));
                bytes
            })[self.range.clone()],
            Source::File { map, .. } => &map[self.range.clone()],
            Source::Memory(bytes) => &bytes[self.range.clone()],
            Source::Shared(memory) => &(**memory).as_ref()[self.range.clone()],
        }
    }

    /// Whether its bytes are made as they are read, and so cannot be used in place.
    pub fn is_derived(&self) -> bool {
        matches!(*self.source, Source::Derived { .. })
    }

    /// The bytes, for one use: in place, with the disk asked for all of them at once, or made and not kept.
    pub fn fetch(&self) -> Result<Cow<'_, [u8]>> {
        if self.is_derived() {
            let mut bytes = vec![0; self.len()];
            return self.read_at(0, &mut bytes).map(|()| bytes.into());
        }
        if let Source::File { map, .. } = &*self.source {
            prefetch(map, self.range.clone());
        }
        Ok(self.bytes().into())
    }

    /// Copies the bytes from `offset` on into `out`, bypassing the mapping so that no second copy stays resident.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        crate::ensure!(offset + out.len() <= self.len(), "read past the end of a tensor of {} bytes", self.len());
        self.note_read();
        match &*self.source {
            Source::File { path, file, .. } => direct_read::read(path, file, out, self.range.start + offset)
                .unwrap_or_else(|| read_exact_at(file, out, (self.range.start + offset) as u64))
                .map_err(|error| Error::Failed(format!("cannot read {}: {error}", path.display()))),
            Source::Derived { unit, fill, .. } => read_derived(*unit, fill, self.range.start + offset, out),
            Source::Memory(_) | Source::Shared(_) => {
                out.copy_from_slice(&self.bytes()[offset..offset + out.len()]);
                Ok(())
            }
        }
    }
}

/// Whole units are made in place, and a partial one at either end apart.
fn read_derived(unit: usize, fill: &Fill, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
    while !out.is_empty() {
        let (skipped, whole) = (offset % unit, out.len() / unit * unit);
        let done = if skipped == 0 && whole > 0 {
            fill(offset / unit, &mut out[..whole])?;
            whole
        } else {
            let (mut bytes, len) = (vec![0; unit], out.len().min(unit - skipped));
            fill(offset / unit, &mut bytes)?;
            out[..len].copy_from_slice(&bytes[skipped..][..len]);
            len
        };
        (offset, out) = (offset + done, &mut out[done..]);
    }
    Ok(())
}

/// Where the system declines, it is merely slower.
#[cfg(unix)]
fn prefetch(map: &Mmap, range: Range<usize>) {
    let _ = map.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
}

#[cfg(windows)]
fn prefetch(map: &Mmap, range: Range<usize>) {
    use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let bytes = &map[range];
    let entry = WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: bytes.as_ptr() as _, NumberOfBytes: bytes.len() };
    // SAFETY: there is one entry, and its range is mapped and left as it is.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &entry, 0) };
}

#[cfg(unix)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), source: Arc::new(Source::Memory(bytes)) }
    }
}

/// Two blobs are equal when they are the same bytes of the same source, as a tied embedding and head are.
impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source) && self.range == other.range
    }
}

impl Eq for Blob {}

impl Hash for Blob {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (Arc::as_ptr(&self.source).addr(), &self.range).hash(state);
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_and_joined_bytes_read_the_same_from_any_offset() {
        let blob = Blob::derived(4, 5, |first, out| {
            assert_eq!(out.len() % 5, 0);
            out.iter_mut().zip(5 * first as u8..).for_each(|(byte, value)| *byte = value);
            Ok(())
        });
        let pieces = [2..9, 9..9, 9..10, 10..20].map(|range| blob.slice(range).unwrap());
        let (part, wanted): (_, Vec<u8>) = (Blob::joined(pieces.into()), (2..20).collect());
        for (start, end) in (0..=18).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut found = vec![0; end - start];
            part.read_at(start, &mut found).unwrap();
            assert_eq!(found, wanted[start..end]);
        }
        assert_eq!(part.bytes(), wanted);
    }
}
