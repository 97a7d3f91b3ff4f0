//! Prefix caching for recurrent layers: where a request snapshots its state, and how a step does so.

use spillway_ir::{Batch, PAGE_TOKENS, Sequence, Snapshot};

use super::{BlockTable, KvCacheManager};

/// All positions here are ends of pages.
#[derive(Default)]
pub struct Snapshots {
    /// From here on the tokens are output, and a single snapshot follows them. `None` takes no snapshots at all.
    output_from: Option<usize>,
    latest: Option<usize>,
    /// Those that the step being launched leaves: the position and the slot.
    pending: Vec<(usize, u32)>,
}

impl Snapshots {
    pub fn new(prompt_len: usize) -> Self {
        Self { output_from: Some(prompt_len), ..Self::default() }
    }

    /// How many of `rows` to run from `start`. A step can snapshot only at whole pages from its start, so a run that
    /// leaves some over ends at a page's end if it can, and one that starts elsewhere stops at the first snapshot.
    pub fn cut(&self, block_table: &BlockTable, start: usize, rows: usize, leaves_some: bool) -> usize {
        if self.output_from.is_none() {
            return rows;
        }
        let mut end = start + rows;
        if leaves_some && end - end % PAGE_TOKENS > start {
            end -= end % PAGE_TOKENS;
        }
        let next =
            block_table.reuse_points.iter().find(|&&position| position > start && !start.is_multiple_of(PAGE_TOKENS));
        next.map_or(end, |&position| position.min(end)) - start
    }

    /// Adds snapshots to the batch's last sequence, which may then write its state to another slot.
    pub fn plan(&mut self, batch: &mut Batch, cache: &mut KvCacheManager, block_table: &BlockTable) {
        let (Some(output_from), Some(sequence)) = (self.output_from, batch.sequences.len().checked_sub(1)) else {
            return;
        };
        let Sequence { position: start, rows, state_from, state_to, .. } = batch.sequences[sequence];
        if !start.is_multiple_of(PAGE_TOKENS) {
            return;
        }
        let busy: Vec<u32> = batch.sequences.iter().map(|sequence| sequence.state_from).collect();
        // The state as the step finds it needs no copy: its slot is given away, and the step writes to a new one.
        if start > 0 && state_from == state_to && cache.snapshot(block_table.pages[start / PAGE_TOKENS - 1]).is_none() {
            let slot = match block_table.reuse_points.contains(&start) {
                true => cache.take_slot(&busy),
                false if start > output_from => self.follow_output(start, cache, block_table, &busy),
                false => None,
            };
            if let Some(slot) = slot {
                batch.sequences[sequence].state_to = slot;
                self.pending.push((start, state_from));
            }
        }
        for &position in
            block_table.reuse_points.iter().filter(|&&position| (start + 1..=start + rows).contains(&position))
        {
            let Some(slot) = cache.take_slot(&busy) else { break };
            batch.snapshots.push(Snapshot { sequence, rows: position - start, slot });
            self.pending.push((position, slot));
        }
    }

    /// Hands the launched step's snapshots to the cache. Their pages must be in the tree.
    pub fn commit(&mut self, cache: &mut KvCacheManager, block_table: &BlockTable) {
        self.pending
            .drain(..)
            .for_each(|(position, slot)| cache.keep_snapshot(block_table.pages[position / PAGE_TOKENS - 1], slot));
    }

    /// Takes a slot with the state at a page's end that accepted drafts have passed. The page must be in the tree.
    pub fn pass_page_end(&mut self, position: usize, slot: u32, cache: &mut KvCacheManager, block_table: &BlockTable) {
        let page_before = |position: usize| block_table.pages[position / PAGE_TOKENS - 1];
        if self.output_from.is_none_or(|from| position <= from) {
            return cache.release_slot(slot);
        }
        if !block_table.reuse_points.contains(&position)
            && let Some(older) = self.latest.replace(position).and_then(|at| cache.take_snapshot(page_before(at)))
        {
            cache.release_slot(older);
        }
        cache.keep_snapshot(page_before(position), slot);
    }

    /// A slot for the next snapshot of the output. Only the first may evict another's, or long replies would evict all.
    fn follow_output(
        &mut self,
        position: usize,
        cache: &mut KvCacheManager,
        block_table: &BlockTable,
        busy: &[u32],
    ) -> Option<u32> {
        let Some(latest) = self.latest.replace(position) else { return cache.take_slot(busy) };
        let page = block_table.pages[latest / PAGE_TOKENS - 1];
        match cache.snapshot(page) {
            Some(slot) if !busy.contains(&slot) => cache.take_snapshot(page),
            _ => cache.free_slot(),
        }
    }
}
