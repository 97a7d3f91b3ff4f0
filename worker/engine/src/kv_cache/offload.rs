//! The manager's part in KV cache offloading: it notes what it evicts, and takes prefixes back from the
//! [tiers](super::tiers).
//!
//! A prefix comes back into a request's own pages, which join the tree only once they are whole.

use spillway_ir::{CacheBlock, CachePool, PAGE_TOKENS};
use spillway_proto::{PrefixPage, prefix_pages};

use super::{BlockTable, KvCacheManager};

/// Whole pages from a request's start, known by a hash that no other scope or tokens can be made to have.
#[derive(Debug, Clone, Copy)]
pub struct Prefix {
    pub digest: blake3::Hash,
    pub pages: usize,
}

impl Prefix {
    const EMPTY: Self = Self { digest: blake3::Hash::from_bytes([0; 32]), pages: 0 };

    pub fn tokens(self) -> usize {
        self.pages * PAGE_TOKENS
    }

    fn followed_by(self, page: PrefixPage<'_>) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(self.digest.as_bytes());
        hasher.update(bytemuck::cast_slice(page.tokens)).update(page.extra_keys);
        Self { digest: hasher.finalize(), pages: self.pages + 1 }
    }
}

/// A block that the cache has given up, with the prefix that it ends. It keeps its bytes until a later step or copy.
pub struct Evicted {
    pub prefix: Prefix,
    pub block: CacheBlock,
}

/// How far the tiers can take a request, and the blocks that the device lacks for that, with its pages first.
pub struct RestorePlan {
    pub pages: usize,
    pub blocks: Vec<(Prefix, CachePool)>,
}

impl KvCacheManager {
    /// Evictions are noted from now on, but for those of snapshots that follow fewer tokens than these. The cache must
    /// be empty.
    pub fn note_evictions(&mut self, min_snapshot_tokens: usize) {
        (self.evicted, self.min_snapshot_tokens) = (Some(Vec::new()), min_snapshot_tokens);
    }

    pub fn take_evicted(&mut self) -> Vec<Evicted> {
        self.evicted.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Evicts all that no request holds.
    pub fn evict_all(&mut self) {
        while self.evict_lru_if(|_| true) {}
    }

    /// What the tiers are to know a new page of the tree by, if they are to have it.
    pub(super) fn name_page(&self, table: &BlockTable, parent: Option<u32>, page: PrefixPage<'_>) -> Option<Prefix> {
        self.evicted.as_ref().filter(|_| table.is_retained())?;
        Some(parent.map_or(Some(Prefix::EMPTY), |parent| self.prefix(parent))?.followed_by(page))
    }

    fn prefix(&self, page: u32) -> Option<Prefix> {
        self.node(page)?.prefix
    }

    /// Those that end with each of a request's pages in the tree.
    pub fn prefixes(&self, table: &BlockTable) -> Vec<Prefix> {
        table.pages[..table.shared].iter().filter_map(|&page| self.prefix(page)).collect()
    }

    /// Notes the eviction of a block that belongs to this page of the tree.
    pub(super) fn note_evicted(&mut self, page: u32, pool: CachePool, id: u32) {
        let (Some(node), Some(evicted)) = (&mut self.nodes[page as usize], &mut self.evicted) else { return };
        let Some(prefix) = node.prefix else { return };
        let is_useful = match pool {
            CachePool::States => prefix.tokens() >= self.min_snapshot_tokens,
            CachePool::Pages(None) => !self.recurrent || node.leads_to_snapshot,
            CachePool::Pages(Some(_)) => true,
        };
        node.leads_to_snapshot |= is_useful && pool == CachePool::States;
        evicted.extend(is_useful.then_some(Evicted { prefix, block: CacheBlock { pool, id } }));
    }

    /// Notes that of a page, with its snapshot and its windows.
    pub(super) fn note_evicted_page(&mut self, page: u32) {
        let windows = self.windows.iter().filter_map(|group| Some((group.pool(), group.protected_page(page)?)));
        let snapshot = self.snapshot(page).map(|slot| (CachePool::States, slot));
        for (pool, id) in Vec::from_iter(windows.chain(snapshot).chain([(CachePool::Pages(None), page)])) {
            self.note_evicted(page, pool, id);
        }
        let parent = self.node(page).filter(|node| node.leads_to_snapshot).map(|node| node.key.parent);
        if let Some(Some(parent)) = parent.and_then(|parent| self.nodes.get_mut(parent as usize)) {
            parent.leads_to_snapshot = true;
        }
    }

    /// Notes those that the sliding windows' groups have made for room of their own.
    pub(super) fn note_evicted_windows(&mut self) {
        for index in 0..self.windows.len() {
            for (owner, id) in self.windows[index].take_evicted() {
                self.note_evicted(owner, self.windows[index].pool(), id);
            }
        }
    }

    /// The furthest that a request can resume with the blocks that `has` finds, if that is beyond `position`.
    pub fn plan_restore(
        &self,
        table: &BlockTable,
        tokens: &[u32],
        position: usize,
        has: impl Fn(Prefix, CachePool) -> bool,
    ) -> Option<RestorePlan> {
        let path = Some(self.longest_path(table, tokens)).filter(|_| table.is_retained())?;
        let mut prefixes: Vec<Prefix> = path.iter().map(|&page| self.prefix(page)).collect::<Option<_>>()?;
        for page in prefix_pages(&table.keys, tokens, PAGE_TOKENS).skip(path.len()) {
            let prefix = prefixes.last().unwrap_or(&Prefix::EMPTY).followed_by(page);
            if !has(prefix, CachePool::Pages(None)) {
                break;
            }
            prefixes.push(prefix);
        }
        let (path, prefixes) = (&path, &prefixes);
        // What it takes to resume after some pages, beside the pages themselves.
        let ending = |pages: usize| {
            let windows = self.windows.iter().flat_map(move |group| {
                let lacks = move |&index: &usize| path.get(index).is_none_or(|&owner| !group.has_page(owner));
                group.behind(pages).filter(lacks).map(move |index| (prefixes[index], group.pool()))
            });
            self.recurrent.then_some((prefixes[pages - 1], CachePool::States)).into_iter().chain(windows)
        };
        let pages = (position / PAGE_TOKENS + 1..=prefixes.len())
            .rfind(|&pages| ending(pages).all(|(prefix, pool)| has(prefix, pool)))?;
        let lacking = prefixes[path.len().min(pages)..pages].iter().map(|&prefix| (prefix, CachePool::Pages(None)));
        Some(RestorePlan { pages, blocks: lacking.chain(ending(pages)).collect() })
    }

    /// The tiers have a snapshot after this page of the tree.
    pub fn note_restored_snapshot(&mut self, page: u32) {
        self.nodes[page as usize].iter_mut().for_each(|node| node.leads_to_snapshot = true);
    }

    /// Makes `table` the tree's path for these tokens, whether or not one can resume there, and with no windows.
    pub fn hold_path(&mut self, table: &mut BlockTable, tokens: &[u32]) {
        self.release(table);
        table.pages = self.longest_path(table, tokens);
        table.pages.iter().for_each(|&page| self.acquire(page));
        (table.shared, table.windows) = (table.pages.len(), vec![0..0; self.windows.len()]);
    }

    /// Has a request, which holds no windows, hold those at the end of its first `pages`. Returns the blocks that are
    /// new, by their page's index, or does nothing if `can_fill` denies one of them.
    pub fn hold_windows(
        &mut self,
        table: &mut BlockTable,
        pages: usize,
        can_fill: impl Fn(usize, CachePool) -> bool,
    ) -> Option<Vec<(usize, CacheBlock)>> {
        let is_whole = self.windows.iter().all(|group| {
            group.behind(pages).all(|index| group.has_page(table.pages[index]) || can_fill(index, group.pool()))
        });
        let new = is_whole.then(|| self.windows.iter_mut().flat_map(|group| group.restore(table, pages)).collect());
        self.note_evicted_windows();
        new
    }
}
