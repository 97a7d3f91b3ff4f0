//! The step loop's part in KV cache offloading: evicted blocks are copied out before anything overwrites them, and a
//! new request first takes back what the tiers have of its prompt. While that is read from disk, steps run without it.

use std::time::Duration;

use spillway_ir::{CacheBlock, CachePool, Result};

use super::Engine;
use crate::kv_cache::{Fetch, Fetches, PrefixTiers};

/// How long a step with nothing to run waits for the disk, before it looks for changes again.
const IDLE_TIMEOUT: Duration = Duration::from_millis(5);
/// A restore that loses a block looks this often for a shorter one.
const MAX_ATTEMPTS: usize = 4;

/// A prefix on its way into a request's pages.
pub struct Restore {
    pages: usize,
    /// How many of the request's pages are whole.
    filled: usize,
    fetches: Fetches,
    /// The windows and the state, which have a place only once all has arrived.
    ending: Vec<Fetch>,
    attempts: usize,
}

impl<'a> Engine<'a> {
    /// Without this, what is evicted is lost. No request may have been admitted.
    pub fn with_tiers(mut self, mut tiers: Option<&'a mut PrefixTiers>) -> Self {
        if let Some(tiers) = &mut tiers {
            self.copy_failure = tiers.reset(self.backend).err();
            self.cache.note_evictions(tiers.min_snapshot_tokens(self.backend.runs_ahead()));
        }
        Self { tiers, ..self }
    }

    /// Must come between an eviction and the next step or copy. A failure is kept for the step to return.
    pub(super) fn save_evicted(&mut self) -> Result<()> {
        let Some(tiers) = &mut self.tiers else { return Ok(()) };
        if self.copy_failure.is_none() {
            self.copy_failure = tiers.save(self.backend, self.cache.take_evicted()).err();
        }
        self.copy_failure.clone().map_or(Ok(()), Err)
    }

    /// Looks in the tiers for a request that has matched its prefix on the device and has no pages of its own yet.
    pub(super) fn begin_restore(&mut self, index: usize, attempts: usize) {
        if attempts == MAX_ATTEMPTS || self.save_evicted().is_err() {
            return;
        }
        let (Some(tiers), request) = (&mut self.tiers, &mut self.running[index]) else { return };
        let Some(plan) = request.plan_restore(&self.cache, |prefix, pool| tiers.has(prefix, pool)) else { return };
        match tiers.fetch(self.backend, &plan.blocks) {
            Ok(fetches) => {
                request.hold_path(&mut self.cache, plan.pages);
                let (pages, filled) = (plan.pages, request.block_table.shared);
                request.restore = Some(Restore { pages, filled, fetches, ending: Vec::new(), attempts });
            }
            Err(error) => self.copy_failure = Some(error),
        }
    }

    /// Copies in the blocks that have arrived. The disk reads for one request at a time, the oldest.
    pub(super) fn advance_restores(&mut self) -> Result<()> {
        let is_stalled = self.in_flight.is_empty() && self.running.iter().all(|request| request.deferred);
        let mut may_read = true;
        for index in 0..self.running.len() {
            if self.running.get(index).is_some_and(|request| request.restore.is_some()) {
                self.reserve(index)?;
                self.save_evicted()?;
                let timeout = if is_stalled && may_read { IDLE_TIMEOUT } else { Duration::ZERO };
                may_read &= self.advance_restore(index, may_read, timeout)?;
            }
        }
        Ok(())
    }

    /// Returns whether the request is done with the disk.
    fn advance_restore(&mut self, index: usize, may_read: bool, timeout: Duration) -> Result<bool> {
        let (Some(tiers), Some(request)) = (&self.tiers, self.running.get_mut(index)) else { return Ok(true) };
        let Some(restore) = &mut request.restore else { return Ok(true) };
        let arrived = tiers.poll(&mut restore.fetches, may_read, timeout).into_iter();
        let (pages, ending): (Vec<_>, Vec<_>) = arrived.partition(|fetch| fetch.pool == CachePool::Pages(None));
        let block = |fetch: &Fetch| CacheBlock { pool: fetch.pool, id: request.block_table.pages[fetch.page] };
        if !pages.is_empty() {
            self.backend.restore_blocks(&Vec::from_iter(pages.iter().map(|fetch| (block(fetch), fetch.bytes()))))?;
        }
        restore.filled += pages.len();
        restore.ending.extend(ending);
        let is_over = |it: &mut Restore| it.fetches.has_failed || it.fetches.is_empty() && request.has_slot;
        let Some(restore) = request.restore.take_if(is_over) else { return Ok(false) };

        request.share_restored(&mut self.cache, restore.filled);
        let find = |page, pool| restore.ending.iter().find(|fetch| (fetch.page, fetch.pool) == (page, pool));
        let can_fill = |page, pool| find(page, pool).is_some();
        let hold = || self.cache.hold_windows(&mut request.block_table, restore.pages, can_fill);
        let Some(windows) = (!restore.fetches.has_failed).then(hold).flatten() else {
            request.match_prefix(&mut self.cache);
            self.begin_restore(index, restore.attempts + 1);
            return self.reserve(index).map(|()| true);
        };
        request.resume_restored(restore.pages);
        self.cache.note_restored_snapshot(request.block_table.pages[restore.pages - 1]);
        let state = (restore.pages - 1, CacheBlock { pool: CachePool::States, id: request.slot });
        let blocks = windows.into_iter().chain([state]);
        let blocks = Vec::from_iter(blocks.filter_map(|(page, block)| Some((block, find(page, block.pool)?.bytes()))));
        self.save_evicted()?;
        self.backend.restore_blocks(&blocks).map(|()| true)
    }

    /// Whatever spoiled a request's logits may have come from the tiers, and would come again.
    pub(super) fn forget_prefixes(&mut self, index: usize) {
        if let Some(tiers) = &mut self.tiers {
            self.cache.prefixes(&self.running[index].block_table).into_iter().for_each(|prefix| tiers.forget(prefix));
        }
    }

    /// Drops every request, and writes all that is cached to the disk, if there is a folder for it. `verify` says
    /// whether the steps in flight had the right weights.
    pub fn persist(&mut self, verify: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.tiers.as_ref().is_some_and(|tiers| tiers.is_persistent()) {
            return Ok(());
        }
        while !self.in_flight.is_empty() {
            self.collect()?;
        }
        verify()?;
        (0..self.running.len()).rev().for_each(|index| self.remove(index, None));
        self.cache.evict_all();
        let Some(tiers) = &mut self.tiers else { return Ok(()) };
        tiers.save_all(self.backend, self.cache.take_evicted())
    }
}
