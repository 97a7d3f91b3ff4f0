//! Copies of pages and state slots between the device and ordinary host memory, through a pinned staging buffer.
//!
//! They run in order with the steps. The host waits for the device only when the buffer is full.

use std::collections::VecDeque;

use rayon::prelude::*;
use spillway_ir::{BackendConfig, Result};

use crate::compile::shared::Ptr;
use crate::driver::Event;
use crate::runtime::arena::{Arena, Region};
use crate::runtime::backend::Memory;

const MAX_STAGING_BYTES: usize = 160 << 20;
/// The buffer has room for what a step commonly evicts: this many pages, and this many snapshots.
const STAGED_PAGES: usize = 32;
const STAGED_STATES: usize = 2;
/// What a thread copies at a time, and the least that is worth waking threads for.
const PIECE_BYTES: usize = 1 << 20;
const PARALLEL_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Staging {
    start: Ptr<u8>,
    bytes: usize,
}

impl Staging {
    /// `page_bytes` are those of a page in every cache group.
    pub fn new(arena: &mut Arena, config: &BackendConfig, page_bytes: usize, state_bytes: usize) -> Self {
        let bytes = MAX_STAGING_BYTES.min(config.pages.min(STAGED_PAGES) * page_bytes + STAGED_STATES * state_bytes);
        Self { start: arena.take(Region::HostBuffers, bytes), bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

/// A block on its way out. Its last `staged` bytes before `queued` are in the staging buffer, or will be.
struct Outgoing {
    bytes: Vec<u8>,
    queued: usize,
    staged: usize,
    staged_at: Ptr<u8>,
}

pub struct BlockCopies {
    staging: Staging,
    /// Bytes of the buffer that queued copies use.
    used: usize,
    /// Follows the last of those copies.
    copied: Event,
    outgoing: VecDeque<Outgoing>,
}

impl BlockCopies {
    pub fn new(memory: &mut Memory, staging: Staging) -> Result<Self> {
        Ok(Self { staging, used: 0, copied: memory.queue.event()?, outgoing: VecDeque::new() })
    }

    /// Queues the copy of each block: its address and size on the device, and the bytes that are to follow those.
    pub fn save(&mut self, memory: &mut Memory, blocks: Vec<(Ptr<u8>, usize, Vec<u8>)>) -> Result<()> {
        for (from, len, on_host) in blocks {
            let mut block =
                Outgoing { bytes: vec![0; len + on_host.len()], queued: 0, staged: 0, staged_at: Ptr::default() };
            spillway_cpu::advise_for_weights(&mut block.bytes);
            block.bytes[len..].copy_from_slice(&on_host);
            let index = self.outgoing.len();
            self.outgoing.push_back(block);
            while self.outgoing[index].queued < len {
                if self.used == self.staging.bytes {
                    self.drain(memory)?;
                }
                let queued = self.outgoing[index].queued;
                let (staged_at, staged) = self.take_room(len - queued);
                memory.queue.copy(staged_at, from.at(queued), staged)?;
                let block = &mut self.outgoing[index];
                (block.queued, block.staged, block.staged_at) = (queued + staged, staged, staged_at);
            }
        }
        memory.queue.record(self.copied)
    }

    pub fn take_saved(&mut self, memory: &mut Memory, wait: bool) -> Result<Vec<Vec<u8>>> {
        let is_staged = |block: &Outgoing| block.staged > 0;
        if self.outgoing.iter().any(is_staged) && (wait || memory.queue.driver.is_done(self.copied)?) {
            self.empty_buffer(memory)?;
        }
        let whole = self.outgoing.iter().position(is_staged).unwrap_or(self.outgoing.len());
        Ok(self.outgoing.drain(..whole).map(|block| block.bytes).collect())
    }

    /// Queues copies of these bytes to these addresses.
    pub fn restore(&mut self, memory: &mut Memory, blocks: Vec<(Ptr<u8>, &[u8])>) -> Result<()> {
        let mut left = VecDeque::from_iter(blocks.into_iter().filter(|(_, bytes)| !bytes.is_empty()));
        while !left.is_empty() {
            if self.used == self.staging.bytes {
                self.drain(memory)?;
            }
            let mut round = Vec::new();
            while self.used < self.staging.bytes
                && let Some((to, bytes)) = left.pop_front()
            {
                let (staged_at, staged) = self.take_room(bytes.len());
                round.push((to, staged_at, &bytes[..staged]));
                if staged < bytes.len() {
                    left.push_front((to.at(staged), &bytes[staged..]));
                }
            }
            // SAFETY: each part was just taken, and no queued copy uses it.
            copy_all(round.iter().map(|&(_, at, bytes)| (unsafe { memory.pinned.slice(at, bytes.len()) }, bytes)));
            round.into_iter().try_for_each(|(to, at, bytes)| memory.queue.copy(to, at, bytes.len()))?;
        }
        memory.queue.record(self.copied)
    }

    fn take_room(&mut self, wanted: usize) -> (Ptr<u8>, usize) {
        let (start, bytes) = (self.staging.start.at(self.used), wanted.min(self.staging.bytes - self.used));
        self.used += bytes;
        (start, bytes)
    }

    fn drain(&mut self, memory: &mut Memory) -> Result<()> {
        memory.queue.record(self.copied)?;
        self.empty_buffer(memory)
    }

    /// The event must follow every queued copy.
    fn empty_buffer(&mut self, memory: &mut Memory) -> Result<()> {
        memory.experts.wait(&memory.queue, self.copied)?;
        copy_all(self.outgoing.iter_mut().filter(|block| block.staged > 0).map(|block| {
            let staged = std::mem::take(&mut block.staged);
            // SAFETY: the copy that wrote this part has ended.
            let from = unsafe { &*memory.pinned.slice(block.staged_at, staged) };
            (&mut block.bytes[block.queued - staged..block.queued], from)
        }));
        self.used = 0;
        Ok(())
    }
}

fn copy_all<'a>(pairs: impl Iterator<Item = (&'a mut [u8], &'a [u8])>) {
    let pieces = Vec::from_iter(pairs.flat_map(|(to, from)| to.chunks_mut(PIECE_BYTES).zip(from.chunks(PIECE_BYTES))));
    let copy = |(to, from): (&mut [u8], &[u8])| to.copy_from_slice(from);
    if pieces.iter().map(|(to, _)| to.len()).sum::<usize>() < PARALLEL_BYTES {
        pieces.into_iter().for_each(copy);
    } else {
        pieces.into_par_iter().for_each(copy);
    }
}
