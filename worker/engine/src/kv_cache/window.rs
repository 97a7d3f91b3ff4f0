//! A cache group of sliding-window layers, as in vLLM's hybrid KV cache manager: a pool of pages of its own.
//!
//! Each of its pages belongs to the full-attention page of the same tokens, its owner, and is freed no later than that.
//! So one radix tree serves all groups. A request holds only the pages that its next rows read. Those that it leaves
//! behind stay cached until the pool needs them, and the windows before its reuse points stay longest.
//!
//! The pool is large enough for all running requests ([`BackendConfig::group_pages`]), so it never causes a preemption,
//! and the scheduler counts only full-attention pages.

use std::ops::Range;

use spillway_ir::{BackendConfig, CacheBlock, CachePool, PAGE_TOKENS, WindowTable, pages_behind};

use super::BlockTable;
use super::id_pool::IdPool;
use super::lru::{Lru, LruKey};

#[derive(Clone, Copy, Default)]
struct Page {
    owner: u32,
    ref_count: u32,
    /// It is in the window before a reuse point.
    is_protected: bool,
    /// While nobody holds it.
    lru_key: LruKey,
}

pub struct WindowGroup {
    window: usize,
    /// Its index in each [`BlockTable::windows`].
    index: usize,
    pages: Vec<Page>,
    /// For each full-attention page, the one of this group that it owns.
    by_owner: Vec<Option<u32>>,
    free: IdPool,
    lru: Lru,
    /// How many pages a step's sequences may take in all, beyond the one that each starts in.
    spare_pages: usize,
    /// The owner and id of each protected page that has made room for another, until the manager takes them.
    evicted: Vec<(u32, u32)>,
}

impl WindowGroup {
    pub fn new(index: usize, window: usize, config: &BackendConfig) -> Self {
        let count = config.group_pages(Some(window));
        // With a page for every owner, it cannot run out.
        let spare_pages =
            if count == config.pages { usize::MAX } else { count - config.sequences * (pages_behind(window) + 1) };
        Self {
            window,
            index,
            pages: vec![Page::default(); count],
            by_owner: vec![None; config.pages],
            free: IdPool::new(count),
            lru: Lru::default(),
            spare_pages,
            evicted: Vec::new(),
        }
    }

    /// A request whose drafts cross the end of a page holds one page more, which is not spare meanwhile.
    pub fn spare_pages<'a>(&self, tables: impl Iterator<Item = &'a BlockTable>) -> usize {
        let held = tables.filter_map(|table| table.windows.get(self.index));
        self.spare_pages - held.filter(|held| held.len() > pages_behind(self.window) + 1).count()
    }

    /// The indices of the pages that rows in the page of this index may read, but for that page.
    pub fn behind(&self, index: usize) -> Range<usize> {
        index.saturating_sub(pages_behind(self.window))..index
    }

    /// Whether a request can resume after this path of the tree.
    pub fn has_window(&self, path: &[u32]) -> bool {
        path[self.behind(path.len())].iter().all(|&owner| self.has_page(owner))
    }

    pub fn pool(&self) -> CachePool {
        CachePool::Pages(Some(self.window))
    }

    pub fn has_page(&self, owner: u32) -> bool {
        self.by_owner[owner as usize].is_some()
    }

    /// The page that this one owns, if requests are likely to resume with it.
    pub fn protected_page(&self, owner: u32) -> Option<u32> {
        self.by_owner[owner as usize].filter(|&id| self.pages[id as usize].is_protected)
    }

    pub fn take_evicted(&mut self) -> Vec<(u32, u32)> {
        std::mem::take(&mut self.evicted)
    }

    /// Has a request that holds none hold the window after its first `pages`. Returns the new pages, which are to be
    /// filled, by their indices.
    pub fn restore(&mut self, table: &mut BlockTable, pages: usize) -> Vec<(usize, CacheBlock)> {
        table.windows[self.index] = self.behind(pages);
        let (cached, new): (Vec<_>, Vec<_>) = self.behind(pages).partition(|&index| self.has_page(table.pages[index]));
        cached.iter().chain(&new).for_each(|&index| self.acquire(table.pages[index]));
        let block = |index: usize| CacheBlock { pool: self.pool(), id: self.owned_by(table.pages[index]) };
        new.into_iter().map(|index| (index, block(index))).collect()
    }

    /// Has a request hold the window at the end of its path. Those at its reuse points on the way count as used.
    pub fn resume(&mut self, table: &mut BlockTable) {
        let held = self.behind(table.pages.len());
        for point in &table.reuse_points {
            let window = self.behind(point / PAGE_TOKENS);
            for &owner in table.pages.get(window).unwrap_or_default().iter().rev() {
                if self.by_owner[owner as usize].is_some() {
                    self.acquire(owner);
                    self.release_page(owner, table.is_retained());
                }
            }
        }
        table.pages[held.clone()].iter().for_each(|&owner| self.acquire(owner));
        table.windows.push(held);
    }

    /// Has a request hold the pages that rows at these positions read and write, and none before them.
    pub fn slide(&mut self, table: &mut BlockTable, positions: Range<usize>) {
        let held = table.windows[self.index].clone();
        let start = self.behind(positions.start / PAGE_TOKENS).start.max(held.start);
        let end = positions.end.div_ceil(PAGE_TOKENS).max(held.end);
        for index in (held.start..start).rev() {
            let at_reuse_point = table.reuse_points.iter().any(|at| self.behind(at / PAGE_TOKENS).contains(&index));
            self.release_page(table.pages[index], at_reuse_point && table.is_retained());
        }
        table.pages[held.end..end].iter().for_each(|&owner| self.acquire(owner));
        table.windows[self.index] = start..end;
    }

    /// The pages that a request holds, as a back end takes them.
    pub fn table(&self, table: &BlockTable) -> WindowTable {
        let held = table.windows[self.index].clone();
        let pages = table.pages[held.clone()].iter().map(|&owner| self.owned_by(owner));
        WindowTable { window: self.window, first: held.start, pages: pages.collect() }
    }

    /// Where a request ends is a reuse point too.
    pub fn release(&mut self, table: &BlockTable) {
        let Some(held) = table.windows.get(self.index) else { return };
        table.pages[held.clone()].iter().rev().for_each(|&owner| self.release_page(owner, table.is_retained()));
    }

    /// A request is about to trade its page at `index` for the tree's equal one. If that has lost its page of this
    /// group, it gets the request's.
    pub fn merge(&mut self, table: &BlockTable, index: usize, into: u32) {
        let own = table.pages[index];
        if self.by_owner[into as usize].is_none() {
            self.by_owner.swap(own as usize, into as usize);
            if let Some(id) = self.by_owner[into as usize] {
                self.pages[id as usize].owner = into;
            }
        } else if table.windows[self.index].contains(&index) {
            self.acquire(into);
        }
    }

    /// Frees the page that this one owns, if any.
    pub fn evict(&mut self, owner: u32) {
        if let Some(id) = self.by_owner[owner as usize].take() {
            self.lru.remove(self.pages[id as usize].lru_key);
            self.free.release(id);
        }
    }

    fn owned_by(&self, owner: u32) -> u32 {
        self.by_owner[owner as usize].expect("a page that is held is not evicted")
    }

    /// Holds the page that this one owns, or else a new one.
    fn acquire(&mut self, owner: u32) {
        let id = self.by_owner[owner as usize].unwrap_or_else(|| self.allocate(owner));
        let page = &mut self.pages[id as usize];
        page.ref_count += 1;
        self.lru.remove(page.lru_key);
    }

    fn allocate(&mut self, owner: u32) -> u32 {
        let oldest = self.lru.iter().next();
        if let Some(id) = oldest.filter(|_| self.free.count() == 0) {
            let Page { owner, is_protected, .. } = self.pages[id as usize];
            self.evicted.extend(is_protected.then_some((owner, id)));
            self.evict(owner);
        }
        let id = self.free.take().expect("the pool has a window for every request");
        self.pages[id as usize] = Page { owner, ..Page::default() };
        self.by_owner[owner as usize] = Some(id);
        id
    }

    fn release_page(&mut self, owner: u32, protects: bool) {
        let id = self.owned_by(owner);
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        page.is_protected |= protects;
        if page.ref_count == 0 {
            page.lru_key = self.lru.push(id, page.is_protected);
        }
    }

    /// Checks that each page is free, cached, or held by just those of these tables that name it.
    #[cfg(test)]
    pub fn assert_accounted_for(&self, tables: &[&BlockTable]) {
        let mut holders = std::collections::BTreeMap::new();
        for id in tables.iter().flat_map(|table| self.table(table).pages) {
            *holders.entry(id).or_insert(0) += 1;
        }
        assert!(holders.iter().all(|(&id, &count)| self.pages[id as usize].ref_count == count));
        assert!(self.lru.iter().all(|id| !holders.contains_key(&id)));
        assert_eq!(holders.len() + self.lru.len(), self.by_owner.iter().flatten().count());
        assert_eq!(holders.len() + self.lru.len() + self.free.count(), self.pages.len());
    }
}
