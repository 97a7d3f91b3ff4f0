//! H2D copies of experts by DMA. Those that are unpinned or on disk go through a ring of pinned bounce buffers, which
//! several threads fill. A driver would bounce them on one thread, at a fifth of the bus's rate.

use std::sync::Arc;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use spillway_cpu::Misses;
use spillway_ir::{Error, Result};

use super::map::{Layer, Map, Staging};
use super::store::Store;
use crate::compile::shared::Ptr;
use crate::driver::host_memory::Pinned;
use crate::driver::{Event, Stream};
use crate::runtime::queue::Queue;

/// This many keep up with a PCIe 5 bus.
const MAX_THREADS: usize = 8;
/// What a thread copies at a time.
const PIECE_BYTES: usize = 512 << 10;

/// An expert of a layer, and the slot on the device that it goes to.
pub type Upload<'a> = (&'a Layer, usize, Ptr<u8>);

pub struct PinnedRing {
    store: Arc<Store>,
    pinned: Arc<Pinned>,
    ring: Staging,
    /// For each group: its copies to the device have ended.
    emptied: Vec<Event>,
    next_group: usize,
    /// Started by the first expert that needs them.
    threads: Option<ThreadPool>,
}

impl PinnedRing {
    pub fn new(queue: &mut Queue, map: &Map, store: Arc<Store>, pinned: Arc<Pinned>) -> Result<Self> {
        let emptied = (0..map.pinned_ring.groups).map(|_| queue.event()).collect::<Result<_>>()?;
        Ok(Self { store, pinned, ring: map.pinned_ring, emptied, next_group: 0, threads: None })
    }

    /// Queues the copies. While the ring is full it blocks, and calls `watch`.
    ///
    /// # Safety
    /// The slots must be allocated, and have no reader once the stream gets there.
    pub unsafe fn send<'a>(
        &mut self,
        queue: &Queue,
        stream: Stream,
        uploads: impl IntoIterator<Item = Upload<'a>>,
        mut watch: impl FnMut(),
    ) -> Result<()> {
        let (direct, bounced): (Vec<_>, Vec<_>) =
            uploads.into_iter().partition(|&(layer, expert, _)| self.store.is_pinned(layer, expert));
        for (layer, expert, slot) in direct {
            // SAFETY: the caller vouches for the slot, and the store outlives the queue.
            unsafe { queue.driver.copy_in(stream, slot.0, self.store.expert(layer, expert))? };
        }
        let store = self.store.clone();
        let (tiered, others): (Vec<_>, Vec<_>) = bounced.into_iter().partition(|(layer, ..)| layer.is_tiered());
        if let Some(tier) = store.tier.as_ref().filter(|_| !tiered.is_empty()) {
            let experts = Vec::from_iter(tiered.iter().map(|(layer, expert, _)| layer.first_expert + expert));
            tier.cache.visit(&experts, Misses::Stream, |ready| {
                let uploads = Vec::from_iter(ready.iter().map(|&(index, _)| tiered[index]));
                let read = |index: usize, offset: usize, out: &mut [u8]| {
                    out.copy_from_slice(&ready[index].1[offset..][..out.len()]);
                    Ok(())
                };
                // SAFETY: the caller vouches for the slots.
                unsafe { self.bounce((queue, stream), &uploads, read, &mut watch) }
            })?;
        }
        let read = |index: usize, offset, out: &mut [u8]| store.read(others[index].0, others[index].1, offset, out);
        // SAFETY: the caller vouches for the slots.
        unsafe { self.bounce((queue, stream), &others, read, watch) }
    }

    /// `read` writes the bytes of the upload at an index, from an offset on.
    ///
    /// # Safety
    /// As for [`Self::send`].
    unsafe fn bounce(
        &mut self,
        (queue, stream): (&Queue, Stream),
        uploads: &[Upload<'_>],
        read: impl Fn(usize, usize, &mut [u8]) -> Result<()> + Sync,
        mut watch: impl FnMut(),
    ) -> Result<()> {
        let group_slots = self.ring.group_slots.max(1);
        for (first, uploads) in (0..).step_by(group_slots).zip(uploads.chunks(group_slots)) {
            self.next_group = (self.next_group + 1) % self.ring.groups;
            queue.wait(self.emptied[self.next_group], &mut watch)?;
            let threads = match self.threads.take() {
                Some(threads) => threads,
                None => start_threads()?,
            };
            let threads = self.threads.insert(threads);
            let buffers = uploads.iter().zip(self.ring.slots(self.next_group)).map(|(&(layer, ..), buffer)| {
                // SAFETY: the last copies out of this group have ended, and its buffers do not overlap.
                unsafe { self.pinned.slice(buffer, layer.bytes) }
            });
            let mut buffers = Vec::from_iter(buffers);
            threads.install(|| {
                buffers.par_iter_mut().enumerate().try_for_each(|(upload, buffer)| {
                    let pieces = buffer.par_chunks_mut(PIECE_BYTES).enumerate();
                    pieces.try_for_each(|(index, piece)| read(first + upload, index * PIECE_BYTES, piece))
                })
            })?;
            for (buffer, (.., slot)) in buffers.into_iter().zip(uploads) {
                // SAFETY: the caller vouches for the slot, and the buffer is next written after the event.
                unsafe { queue.driver.copy_in(stream, slot.0, buffer)? };
            }
            queue.driver.record(stream, self.emptied[self.next_group])?;
        }
        Ok(())
    }
}

fn start_threads() -> Result<ThreadPool> {
    let threads = ThreadPoolBuilder::new().num_threads(spillway_cpu::usable_cores().min(MAX_THREADS));
    let threads = threads.thread_name(|index| format!("bounce-{index}")).build();
    threads.map_err(|error| Error::Failed(format!("cannot start the threads that copy experts: {error}")))
}
