//! The disk tier: an index of the folder, a thread that writes behind the steps, and threads that read for them.
//!
//! No lock is held while the disk is used, so the step loop never waits for it. Workers may share a folder, whatever
//! their models: each lists it again now and then, and evicts the others' files as it does its own.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use metrics::gauge;
use rayon::{ThreadPool, ThreadPoolBuilder};
use spillway_telemetry::metric;

use super::files::{Folder, is_full, space_for};
use super::sized_lru::SizedLru;
use super::{BlockKey, Bytes};
use crate::status::{Recurring, Status};

/// Blocks that the RAM tier does not hold may wait for the disk up to this size.
pub const WRITE_BUFFER_BYTES: u64 = 256 << 20;
/// Without a flag, the folder may take half of the space that is left, up to this.
const DEFAULT_LIMIT: u64 = 32 << 30;
/// Bounds the index where blocks are tiny.
const MAX_FILES: usize = 1 << 20;
/// The folder is listed again after this share of the limit is written.
const LISTINGS_PER_LIMIT: u64 = 16;
const READERS: usize = 4;
/// What a queued touch is taken to cost.
const TOUCH_BYTES: u64 = 128;

#[derive(Default)]
struct State {
    files: SizedLru<()>,
    /// Blocks to write, and as `None` files to touch. When it is full the oldest goes, which is a prefix's end.
    queue: SizedLru<Option<Bytes>>,
    reads: usize,
    /// A read has timed out, and some have yet to end.
    is_stalled: bool,
    is_closed: bool,
}

struct Shared {
    folder: Folder,
    limit: u64,
    state: Mutex<State>,
    changed: Condvar,
    status: Status,
}

pub struct Disk {
    shared: Arc<Shared>,
    readers: ThreadPool,
    queue_limit: u64,
}

impl Disk {
    pub fn open(parent: &Path, limit: Option<u64>, queue_limit: u64, status: Status) -> io::Result<Self> {
        let folder = Folder::open(parent)?;
        let taken: u64 = folder.list()?.iter().map(|(_, space)| space).sum();
        let limit = limit.unwrap_or(DEFAULT_LIMIT.min((fs4::available_space(folder.path())? + taken) / 2));
        let shared = Arc::new(Shared { folder, limit, state: Mutex::default(), changed: Condvar::new(), status });
        shared.list()?;
        shared.make_room(0);
        let readers = ThreadPoolBuilder::new().num_threads(READERS).thread_name(|_| "prefix-reader".into());
        let (readers, writer) = (readers.build().map_err(io::Error::other)?, shared.clone());
        std::thread::Builder::new().name("prefix-writer".into()).spawn(move || writer.write_behind())?;
        Ok(Self { shared, readers, queue_limit })
    }

    pub fn has(&self, key: &BlockKey) -> bool {
        let state = self.shared.lock();
        matches!(state.queue.get(key), Some(Some(_))) || !state.is_stalled && state.files.get(key).is_some()
    }

    pub fn unwritten(&self, key: &BlockKey) -> Option<Bytes> {
        self.shared.lock().queue.get(key)?.clone()
    }

    /// Counts a use of a block, and writes it if it is given and has no file.
    pub fn keep(&self, key: BlockKey, block: Option<&Bytes>) {
        let mut state = self.shared.lock();
        if !state.queue.touch(&key) {
            match (state.files.get(&key), block) {
                (Some(()), _) => state.queue.insert(key, None, TOUCH_BYTES),
                (None, Some(block)) => state.queue.insert(key, Some(block.clone()), block.len() as u64),
                (None, None) => return,
            }
        }
        while state.queue.bytes() > self.queue_limit && state.queue.len() > 1 {
            state.queue.evict(|_| true);
        }
        self.shared.changed.notify_all();
    }

    /// Gives up a write that has not begun.
    pub fn abandon(&self, key: &BlockKey) {
        self.shared.lock().queue.remove(key);
    }

    /// The block comes through the channel, unless its file is bad. That is then removed.
    pub fn read(&self, key: BlockKey, block_bytes: usize) -> Receiver<Bytes> {
        let ((sender, receiver), shared) = (sync_channel(1), self.shared.clone());
        shared.lock().reads += 1;
        self.readers.spawn(move || {
            let block = shared.folder.read(&key, block_bytes).inspect_err(|error| {
                // Another worker may have evicted it.
                if error.kind() != ErrorKind::NotFound {
                    shared.warn(format!("{} was dropped, as {error}", shared.folder.file(&key).display()));
                }
                shared.remove(&key);
            });
            let mut state = shared.lock();
            state.reads -= 1;
            state.is_stalled &= state.reads > 0;
            // Its request may have left.
            let _ = block.map(|block| sender.send(Arc::new(block)));
        });
        receiver
    }

    /// Has the files count as absent until the reads under way have ended.
    pub fn time_out(&self, key: &BlockKey) {
        self.shared.warn(format!("{} was not read in time", self.shared.folder.file(key).display()));
        let mut state = self.shared.lock();
        state.is_stalled = state.reads > 0;
    }

    pub fn forget(&self, key: BlockKey) {
        let mut state = self.shared.lock();
        state.queue.remove(&key);
        if state.files.get(&key).is_some() {
            state.files.remove(&key);
            let shared = self.shared.clone();
            self.readers.spawn(move || shared.remove(&key));
        }
    }

    /// Waits for the queue to be written, and says whether it was in time.
    pub fn flush(&self, deadline: Instant) -> bool {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.shared.changed.wait_timeout_while(self.shared.lock(), timeout, |it| it.queue.len() > 0);
        waited.is_ok_and(|(_, wait)| !wait.timed_out())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn(&self, what: String) {
        self.status
            .warn_again(Recurring::PrefixDisk, format!("prefixes are computed again where the disk fails: {what}"));
    }

    fn list(&self) -> io::Result<()> {
        let mut files = SizedLru::default();
        self.folder.list()?.into_iter().for_each(|(key, space)| files.insert(key, (), space));
        std::mem::swap(&mut self.lock().files, &mut files);
        Ok(())
    }

    fn remove(&self, key: &BlockKey) {
        self.folder.remove(key);
        self.lock().files.remove(key);
    }

    /// Evicts until `space` more is within the limit.
    fn make_room(&self, space: u64) {
        self.shrink_to(self.limit.saturating_sub(space));
    }

    fn shrink_to(&self, bytes: u64) {
        let next = || {
            let files = &mut self.lock().files;
            gauge!(metric::PREFIX_TIER_BYTES, "tier" => "disk").set(files.bytes() as f64);
            if files.bytes() > bytes || files.len() > MAX_FILES { files.evict(|()| true) } else { None }
        };
        std::iter::from_fn(next).for_each(|key| self.folder.remove(&key));
    }

    fn write_behind(&self) {
        let (mut unlisted, mut is_failing) = (0, false);
        while let Some((key, block)) = self.next_job() {
            match block {
                None if self.folder.touch(&key).is_ok() => drop(self.lock().files.touch(&key)),
                None => self.remove(&key),
                Some(block) => {
                    unlisted += space_for(block.len());
                    if unlisted > self.limit / LISTINGS_PER_LIMIT && self.list().is_ok() {
                        unlisted = 0;
                    }
                    let written = self.write(&key, &block);
                    if let Some(error) = written.as_ref().err().filter(|_| !is_failing) {
                        self.warn(format!("{} cannot be written: {error}", self.folder.file(&key).display()));
                    }
                    is_failing = written.is_err();
                }
            }
            self.lock().queue.remove(&key);
            self.changed.notify_all();
        }
    }

    /// It stays in the queue meanwhile, where it can be found.
    fn next_job(&self) -> Option<(BlockKey, Option<Bytes>)> {
        let state = self.changed.wait_while(self.lock(), |it| it.queue.len() == 0 && !it.is_closed).ok()?;
        state.queue.iter().next().map(|(key, block)| (key, block.clone()))
    }

    fn write(&self, key: &BlockKey, block: &[u8]) -> io::Result<()> {
        let space = space_for(block.len());
        if space > self.limit {
            return Ok(());
        }
        self.make_room(space);
        self.folder.write(key, block).or_else(|error| {
            if !is_full(&error) {
                return Err(error);
            }
            let taken = self.lock().files.bytes();
            self.shrink_to(taken.saturating_sub(space));
            self.folder.write(key, block)
        })?;
        self.lock().files.insert(*key, (), space);
        self.make_room(0);
        Ok(())
    }
}
