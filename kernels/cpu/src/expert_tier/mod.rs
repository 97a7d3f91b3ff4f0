//! The RAM tier of experts that do not all fit there: an LFU cache over the checkpoint's own files.
//!
//! Misses are read by direct I/O, in pieces, by as many threads as a disk's queue is deep. That takes no ring, which
//! containers forbid by default, and those threads also repack the experts that need it. Experts that are ready are
//! handed over while the others are read. Prefill's misses pass through transit slots, so a prompt flushes nothing.

mod layout;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapRaw};
use rayon::{ThreadPool, ThreadPoolBuilder};
use spillway_ir::{Blob, DIRECT_READ_BYTES, Error, FileNote, Mlp, Result, with_direct_reads};

pub use self::layout::{TierClass, TierLayer, TierLayout};
pub use self::tables::{Slot, Tables};
use crate::ExpertTask;
use crate::memory::advise_for_weights;

/// A disk that ends no read for this long has failed.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// While reads are to come, so many experts are handed over at a time, so that the queue is soon filled again.
const HANDED_AT_ONCE: usize = 16;

/// What becomes of the experts that a visit must read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Misses {
    /// They take the places of those least used, and the visit counts as a use. This is for decode.
    Admit,
    /// The cache stays as it is.
    Stream,
}

/// An expert's class, and each of its matrices with its offset in a slot.
#[derive(Clone, Default)]
struct Source {
    class: usize,
    matrices: Vec<(Blob, usize)>,
}

struct Shared {
    memory: MmapRaw,
    tables: Mutex<Tables>,
    /// A read or a lease has ended.
    changed: Condvar,
}

impl Shared {
    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ExpertTier {
    pub layout: TierLayout,
    sources: Vec<Source>,
    shared: Arc<Shared>,
    readers: ThreadPool,
    timeout: Duration,
    read_bytes: AtomicU64,
}

/// An expert that a visit has a lease on: its index in the visit, and its slot.
struct Lease {
    index: usize,
    slot: usize,
}

impl ExpertTier {
    /// It is empty until it is [filled](Self::fill).
    pub fn new(layout: TierLayout, layers: &[TierLayer<'_>]) -> Result<Self> {
        let count = layers.iter().map(|(first, experts)| first + experts.len()).max().unwrap_or(0);
        let mut sources = vec![Source::default(); count];
        for (number, mlp) in layers.iter().flat_map(|&(first, experts)| (first..).zip(experts)) {
            let (starts, bytes) = mlp.packed_layout();
            let matrices = mlp.matrices().into_iter().zip(starts).skip(mlp.gate.is_none().into());
            let class = layout.classes.iter().position(|class| class.bytes == bytes);
            let class = class.ok_or_else(|| Error::Invalid("the RAM tier has no slots for an expert".into()))?;
            sources[number] = Source { class, matrices: matrices.map(|(it, at)| (it.data.clone(), at)).collect() };
        }
        let mut memory = MmapMut::map_anon(layout.bytes)
            .map_err(|error| Error::Failed(format!("cannot reserve {} bytes for experts: {error}", layout.bytes)))?;
        advise_for_weights(&mut memory);
        let readers =
            ThreadPoolBuilder::new().num_threads(layout.readers).thread_name(|_| "expert-reader".into()).build();
        let readers = readers.map_err(|error| Error::Failed(format!("cannot start the experts' readers: {error}")))?;
        let tables = Mutex::new(Tables::new(&layout, count));
        let shared = Arc::new(Shared { memory: memory.into(), tables, changed: Condvar::new() });
        Ok(Self { layout, sources, shared, readers, timeout: READ_TIMEOUT, read_bytes: AtomicU64::new(0) })
    }

    /// Gives every cache slot an expert: the last of all layers in turn, since a GPU starts with the first.
    pub fn fill(&self, loaded: &dyn Fn(usize)) -> Result<()> {
        for class in &self.layout.classes {
            let longest = class.layers.iter().map(Range::len).max().unwrap_or(0);
            let in_turn = (0..longest).flat_map(|index| class.layers.iter().flat_map(move |it| it.clone().nth(index)));
            let mut experts = Vec::from_iter(in_turn.skip(class.expert_count() - class.cache.len()));
            experts.sort_unstable();
            self.visit(&experts, Misses::Admit, |ready| {
                loaded(ready.len() * class.bytes);
                Ok(())
            })?;
        }
        self.tables().scores.fill(0.0);
        self.read_bytes.store(0, Relaxed);
        Ok(())
    }

    /// Nothing that may block is to be called while they are held.
    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        self.shared.tables()
    }

    /// Of the experts that were read since it was filled.
    pub fn read_bytes(&self) -> u64 {
        self.read_bytes.load(Relaxed)
    }

    /// Fails if a read ever has.
    pub fn check(&self) -> Result<()> {
        self.tables().failure.clone().map_or(Ok(()), Err)
    }

    /// Whether an expert is in a cache slot.
    pub fn has(&self, expert: usize) -> bool {
        let cache = &self.layout.classes[self.sources[expert].class].cache;
        self.tables().slot_of(expert).is_some_and(|slot| cache.contains(&slot))
    }

    /// The start of a slot. Others may be writing it.
    pub fn address(&self, slot: usize) -> *mut u8 {
        self.shared.memory.as_mut_ptr().wrapping_add(self.layout.class_of_slot(slot).offset(slot))
    }

    /// # Safety
    /// The slot must be leased or locked while the slice lives, with no read under way.
    pub unsafe fn bytes(&self, slot: usize) -> &[u8] {
        // SAFETY: the slot is within the mapping, and only idle slots are written.
        unsafe { std::slice::from_raw_parts(self.address(slot), self.layout.class_of_slot(slot).bytes) }
    }

    /// Hands `each` the bytes of all `experts`, some at a time, with their indices in that list. Those that it lacks
    /// are read once, in their order. Returns how long it waited for the disk.
    pub fn visit(
        &self,
        experts: &[usize],
        mode: Misses,
        mut each: impl FnMut(&[(usize, &[u8])]) -> Result<()>,
    ) -> Result<Duration> {
        let (mut tables, mut waited) = (self.tables(), Duration::ZERO);
        let (mut hits, mut misses, mut reading) = (Vec::new(), VecDeque::new(), Vec::new());
        for (index, &expert) in experts.iter().enumerate() {
            if mode == Misses::Admit {
                tables.count_use(expert);
            }
            match tables.slot_of(expert) {
                Some(slot) => hits.push(Lease::take(&mut tables, index, slot)),
                None => misses.push_back(index),
            }
        }
        let note = &mut Vec::new();
        while !(hits.is_empty() && misses.is_empty() && reading.is_empty()) {
            tables.failure.clone().map_or(Ok(()), Err)?;
            while let Some(&index) = misses.front()
                && let Some(slot) = self.begin_read(&mut tables, experts[index], mode, reading.len(), note)
            {
                reading.push(Lease::take(&mut tables, index, slot));
                misses.pop_front();
            }
            let most = if misses.is_empty() { usize::MAX } else { HANDED_AT_ONCE };
            let is_ready = |lease: &mut Lease| tables.slots[lease.slot].reads == 0;
            let ready =
                Vec::from_iter(reading.extract_if(.., is_ready).chain(hits.extract_if(.., is_ready)).take(most));
            if ready.is_empty() {
                let began = Instant::now();
                tables = self.wait(tables, note);
                waited += began.elapsed();
                continue;
            }
            drop(tables);
            // SAFETY: these slots are leased, and their reads have ended.
            let used = each(&Vec::from_iter(ready.iter().map(|it| (it.index, unsafe { self.bytes(it.slot) }))));
            tables = self.tables();
            ready.iter().for_each(|lease| tables.slots[lease.slot].leases -= 1);
            tables.failure = tables.failure.take().or(used.err());
            self.shared.changed.notify_all();
        }
        tables.failure.clone().map_or(Ok(waited), Err)
    }

    /// Hands `run` the tasks for some experts, each given with its number and its rows.
    pub fn run(
        &self,
        experts: &[(usize, &Mlp, Range<usize>)],
        mode: Misses,
        mut run: impl FnMut(&[ExpertTask<'_>]),
    ) -> Result<Duration> {
        self.visit(&Vec::from_iter(experts.iter().map(|&(number, ..)| number)), mode, |ready| {
            let tasks = ready.iter().map(|&(index, bytes)| {
                let (_, mlp, rows) = &experts[index];
                ExpertTask::packed(mlp, bytes, rows.clone())
            });
            run(&Vec::from_iter(tasks));
            Ok(())
        })
    }

    /// Waits for any read or lease to end. `notes` have the files of the visit's reads, of which some may hang.
    fn wait<'a>(&self, tables: MutexGuard<'a, Tables>, notes: &[(usize, FileNote)]) -> MutexGuard<'a, Tables> {
        let reads_ended = tables.reads_ended;
        let (mut tables, wait) =
            self.shared.changed.wait_timeout(tables, self.timeout).unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() && tables.reads_ended == reads_ended {
            let hung = notes.iter().filter(|&&(slot, _)| tables.slots[slot].reads > 0).find_map(|(_, note)| note.get());
            let file = hung.map_or("the checkpoint".into(), |path| path.display().to_string());
            let reason = format!("cannot read {file}: the disk has not answered in {:?}", self.timeout);
            tables.failure.get_or_insert(Error::Failed(reason));
        }
        tables
    }

    /// The slot that an expert is on its way to. `None` if the visit has enough under way, or no slot is idle.
    fn begin_read(
        &self,
        tables: &mut Tables,
        expert: usize,
        mode: Misses,
        under_way: usize,
        notes: &mut Vec<(usize, FileNote)>,
    ) -> Option<usize> {
        let Source { class: index, matrices } = &self.sources[expert];
        let class = &self.layout.classes[*index];
        if under_way >= class.reads_at_once() {
            return None;
        }
        if let Some(slot) = tables.slot_of(expert) {
            return Some(slot);
        }
        let slot = tables.find_slot((*index, class), mode == Misses::Admit)?;
        tables.assign(slot, Some(expert));
        let note = FileNote::default();
        notes.retain(|&(slot, _)| tables.slots[slot].reads > 0);
        notes.push((slot, note.clone()));
        for (matrix, start) in matrices {
            // What is repacked may be so in units of any size.
            let step = if matrix.is_derived() { matrix.len() } else { DIRECT_READ_BYTES };
            for from in (0..matrix.len()).step_by(step) {
                let piece = Piece {
                    matrix: matrix.clone(),
                    bytes: from..matrix.len().min(from + step),
                    slot,
                    offset: class.offset(slot) + start + from,
                };
                let (shared, note) = (self.shared.clone(), note.clone());
                tables.slots[slot].reads += 1;
                self.readers.spawn_fifo(move || piece.read(&shared, note));
            }
            self.read_bytes.fetch_add(matrix.len() as u64, Relaxed);
        }
        Some(slot)
    }
}

impl Lease {
    fn take(tables: &mut Tables, index: usize, slot: usize) -> Self {
        tables.slots[slot].leases += 1;
        Self { index, slot }
    }
}

/// One read: some bytes of a matrix, and where they go in the tier's memory.
struct Piece {
    matrix: Blob,
    bytes: Range<usize>,
    slot: usize,
    offset: usize,
}

impl Piece {
    fn read(self, shared: &Shared, note: FileNote) {
        // SAFETY: the range is within the slot, which was idle and is not used until its reads have ended. Pieces do
        // not overlap.
        let out =
            unsafe { std::slice::from_raw_parts_mut(shared.memory.as_mut_ptr().add(self.offset), self.bytes.len()) };
        let read = AssertUnwindSafe(|| with_direct_reads(note, || self.matrix.read_at(self.bytes.start, out)));
        let read = catch_unwind(read).unwrap_or_else(|_| Err(Error::Failed("reading an expert crashed".into())));
        let mut tables = shared.tables();
        tables.failure = tables.failure.take().or(read.err());
        tables.slots[self.slot].reads -= 1;
        tables.reads_ended += 1;
        if tables.slots[self.slot].reads == 0 || tables.failure.is_some() {
            shared.changed.notify_all();
        }
    }
}
