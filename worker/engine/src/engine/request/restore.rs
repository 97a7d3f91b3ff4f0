//! A request whose prefix comes back from RAM or disk.

use spillway_ir::{CachePool, PAGE_TOKENS};

use super::RunningRequest;
use crate::kv_cache::{KvCacheManager, Prefix, RestorePlan};

impl RunningRequest {
    pub fn plan_restore(&self, cache: &KvCacheManager, has: impl Fn(Prefix, CachePool) -> bool) -> Option<RestorePlan> {
        cache.plan_restore(&self.block_table, self.reusable(), self.launched, has)
    }

    /// Holds what the device has of its first `pages`, and stays out of the steps.
    pub fn hold_path(&mut self, cache: &mut KvCacheManager, pages: usize) {
        cache.hold_path(&mut self.block_table, &self.tokens[..pages * PAGE_TOKENS]);
        self.deferred = true;
    }

    /// Puts its first `pages` in the tree, and joins the steps again.
    pub fn share_restored(&mut self, cache: &mut KvCacheManager, pages: usize) {
        cache.cache_full_pages(&mut self.block_table, &self.tokens[..pages * PAGE_TOKENS]);
        self.deferred = false;
    }

    /// Starts after these pages, with the state there in its own slot.
    pub fn resume_restored(&mut self, pages: usize) {
        self.launched = pages * PAGE_TOKENS;
        (self.resumed_state, self.matched, self.is_restored) = (None, self.matched.max(self.launched), true);
        self.block_table.note_reuse(self.launched, self.tokens.len() - 1);
    }

    /// Whether it was restored to beyond where the device's own cache would resume it.
    pub(super) fn keeps_restored(&mut self, cache: &KvCacheManager) -> bool {
        self.is_restored =
            self.is_restored && cache.resumable_tokens(&self.block_table, self.reusable()) <= self.launched;
        self.is_restored
    }
}
