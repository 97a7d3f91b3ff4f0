//! A single-producer, single-consumer queue in memory that two processes of one host share.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use memmap2::MmapRaw;
use tempfile::TempPath;

const PREFIX: &str = "spillway-stage-";
const RANDOM_LETTERS: usize = 16;
/// Room for some decode steps, and little enough for a container's `/dev/shm`.
const CAPACITY: usize = 4 << 20;
const HEADER: usize = 512;
/// A file is needed only while a call is being answered, so one this old was left by a stage that was killed then.
const STALE: Duration = Duration::from_secs(60);

/// Where the header's words lie, each on a cache line of its own.
#[derive(Clone, Copy)]
enum Word {
    Key = 0,
    /// Bytes ever written, and ever read.
    Written = 128,
    Read = 256,
    Asleep = 384,
}

fn folder() -> PathBuf {
    Some(PathBuf::from("/dev/shm")).filter(|folder| folder.is_dir()).unwrap_or_else(std::env::temp_dir)
}

/// What cannot be removed is another user's.
fn sweep(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_str().is_some_and(is_queue) && age().is_some_and(|age| age > STALE) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

fn is_queue(name: &str) -> bool {
    let is_random = |rest: &str| rest.len() == RANDOM_LETTERS && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    name.strip_prefix(PREFIX).is_some_and(is_random)
}

/// A mapping of `HEADER + CAPACITY` bytes.
struct Mapping(MmapRaw);

impl Mapping {
    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the word is aligned and within the mapping, and both processes touch it only atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(word as usize).cast()) }
    }

    /// The two runs of the queue that hold `len` bytes from a position on.
    fn runs(&self, position: u64, len: usize) -> [(*mut u8, usize); 2] {
        assert!(len <= CAPACITY, "a record exceeds the queue");
        let (queue, start) = (self.0.as_mut_ptr().wrapping_add(HEADER), (position % CAPACITY as u64) as usize);
        let first = len.min(CAPACITY - start);
        [(queue.wrapping_add(start), first), (queue, len - first)]
    }
}

pub struct Writer {
    mapping: Mapping,
    written: u64,
}

impl Writer {
    /// Also returns the file, which the reader needs only until it has opened it.
    pub fn create(key: u64) -> io::Result<(Self, TempPath)> {
        sweep(&folder());
        let mut file = tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM_LETTERS).tempfile_in(folder())?;
        // A full file system then fails here, and not with a signal when a page is first touched.
        file.write_all(&vec![0; HEADER + CAPACITY])?;
        let mapping = Mapping(MmapRaw::map_raw(file.as_file())?);
        mapping.word(Word::Key).store(key, Release);
        Ok((Self { mapping, written: 0 }, file.into_temp_path()))
    }

    /// Adds a record of two parts, if there is room.
    pub fn push(&mut self, parts: [&[u8]; 2]) -> bool {
        let lengths = parts.map(|shard| shard.len() as u64);
        let waiting = self.written.wrapping_sub(self.mapping.word(Word::Read).load(Acquire));
        if waiting.saturating_add(size_of_val(&lengths) as u64 + lengths[0] + lengths[1]) > CAPACITY as u64 {
            return false;
        }
        for mut bytes in [bytemuck::bytes_of(&lengths), parts[0], parts[1]] {
            for (to, len) in self.mapping.runs(self.written, bytes.len()) {
                // SAFETY: the run is within the mapping, and the reader is done with it.
                unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), len) };
                (bytes, self.written) = (&bytes[len..], self.written + len as u64);
            }
        }
        self.mapping.word(Word::Written).store(self.written, Release);
        true
    }

    /// Whether the reader must be woken for what was pushed. It is true once for each time that it goes to sleep.
    pub fn must_wake(&self) -> bool {
        // Pairs with the fence in `announce_sleep`: either the reader sees the record, or it is seen to sleep.
        fence(SeqCst);
        self.mapping.word(Word::Asleep).swap(0, Relaxed) != 0
    }
}

pub struct Reader {
    mapping: Mapping,
    read: u64,
}

impl Reader {
    /// `None` if this host has no such queue.
    pub fn open(name: &str, key: u64) -> Option<Self> {
        is_queue(name).then_some(())?;
        let file = std::fs::File::options().read(true).write(true).open(folder().join(name)).ok()?;
        let mapping = Mapping(MmapRaw::map_raw(&file).ok().filter(|map| map.len() == HEADER + CAPACITY)?);
        (mapping.word(Word::Key).load(Acquire) == key).then_some(Self { mapping, read: 0 })
    }

    /// Has the writer wake this reader for its next record. Look once more before sleeping.
    pub fn announce_sleep(&self) {
        self.mapping.word(Word::Asleep).store(1, Relaxed);
        fence(SeqCst);
    }

    /// The oldest record, whose second part is f32 values.
    pub fn pop(&mut self) -> io::Result<Option<(Vec<u8>, Vec<f32>)>> {
        let waiting = self.mapping.word(Word::Written).load(Acquire).wrapping_sub(self.read);
        if waiting == 0 {
            return Ok(None);
        }
        let mut lengths = [0u64; 2];
        self.take(bytemuck::bytes_of_mut(&mut lengths));
        let whole = lengths.into_iter().fold(size_of_val(&lengths) as u64, u64::saturating_add);
        if whole > waiting.min(CAPACITY as u64) || !lengths[1].is_multiple_of(4) {
            return Err(io::Error::other("its shared memory is corrupt"));
        }
        let (mut bytes, mut values) = (vec![0; lengths[0] as usize], vec![0.0; lengths[1] as usize / 4]);
        self.take(&mut bytes);
        self.take(bytemuck::cast_slice_mut(&mut values));
        self.mapping.word(Word::Read).store(self.read, Release);
        Ok(Some((bytes, values)))
    }

    fn take(&mut self, mut out: &mut [u8]) {
        for (from, len) in self.mapping.runs(self.read, out.len()) {
            // SAFETY: the run is within the mapping, and the writer leaves it alone until it is marked as read.
            unsafe { from.copy_to_nonoverlapping(out.as_mut_ptr(), len) };
            (out, self.read) = (&mut out[len..], self.read + len as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    fn pair() -> (Writer, Reader) {
        let (writer, file) = Writer::create(7).unwrap();
        let name = file.file_name().unwrap().to_str().unwrap();
        assert!(Reader::open(name, 8).is_none() && Reader::open(&format!("./{name}"), 7).is_none());
        (writer, Reader::open(name, 7).unwrap())
    }

    proptest! {
        #![proptest_config(crate::seeded(8))]

        #[test]
        fn records_come_out_whole_and_in_order_and_only_a_full_queue_refuses_one(
            moves in prop::collection::vec(prop::option::weighted(0.6, (0..50usize, 0..CAPACITY / 7)), 40),
        ) {
            let ((mut writer, mut reader), mut model) = (pair(), VecDeque::new());
            let size = |(bytes, values): &(Vec<u8>, Vec<u8>)| 16 + bytes.len() + values.len();
            let pattern = Vec::from_iter(0..251).repeat(CAPACITY / 251);
            for (turn, lengths) in moves.into_iter().enumerate() {
                let Some((bytes, values)) = lengths else {
                    let found = reader.pop().unwrap().map(|(bytes, values)| (bytes, bytemuck::cast_slice(&values).to_vec()));
                    prop_assert!(found == model.pop_front());
                    continue;
                };
                let record = (pattern[turn..][..bytes].to_vec(), pattern[2 * turn..][..4 * values].to_vec());
                let fits = model.iter().chain([&record]).map(size).sum::<usize>() <= CAPACITY;
                prop_assert_eq!(writer.push([&record.0, &record.1]), fits);
                model.extend(fits.then_some(record));
            }
        }
    }

    #[test]
    fn only_stale_queues_are_swept() {
        let folder = tempfile::tempdir().unwrap();
        let files = [("0123456789abcdef", 2 * STALE), ("fedcba9876543210", Duration::ZERO), ("notes", 2 * STALE)];
        let paths = files.map(|(name, age)| {
            let path = folder.path().join(format!("{PREFIX}{name}"));
            std::fs::File::create(&path).unwrap().set_modified(std::time::SystemTime::now() - age).unwrap();
            path
        });
        sweep(folder.path());
        assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    }

    #[test]
    fn a_sleeper_is_woken_once_and_nonsense_is_an_error() {
        let (writer, mut reader) = pair();
        assert!(!writer.must_wake());
        reader.announce_sleep();
        assert_eq!([writer.must_wake(), writer.must_wake()], [true, false]);
        writer.mapping.word(Word::Written).store(3, Release);
        assert!(reader.pop().is_err());
    }
}
