//! The paged KV cache's manager: block tables, a prefix cache (LRU eviction policy), elastic pages and state slots.
//!
//! Full pages form a radix tree, each under the page before it. First pages differ by cache scope, so scopes share no
//! page and no snapshot. A request's block table is a path from the root, and then pages of its own. It releases from
//! the end, so a page is always idle for longer than its parent, and is evicted first. Recurrent state cannot be cut
//! back to a prefix, so with it a request resumes only after a page that has a snapshot. Likewise, with
//! sliding-window layers it resumes only where their groups still have the window: see [`window`].
//!
//! A step in flight may still write to a page or slot that changes hands here. Steps run in order, so the next owner
//! finds it whole, or overwrites it.

mod block_table;
mod id_pool;
mod lru;
mod offload;
mod snapshots;
mod tiers;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use spillway_ir::{BackendConfig, CachePool, PAGE_TOKENS, Result, Sequence};
use spillway_proto::{PrefixPage, PrefixRetention, prefix_pages};

pub use self::block_table::BlockTable;
pub use self::id_pool::IdPool;
use self::lru::{Lru, LruKey};
use self::offload::Evicted;
pub use self::offload::{Prefix, RestorePlan};
pub use self::snapshots::Snapshots;
pub use self::tiers::{Fetch, Fetches, PrefixTiers, SAVE_TIMEOUT, WRITE_BUFFER_BYTES, identity};
use self::window::WindowGroup;
use crate::engine::Limits;

/// How long an idle prefix may keep memory from the expert cache.
pub const ELASTIC_TTL: Duration = Duration::from_secs(300);
/// Elastic pages are taken this many at a time.
const ELASTIC_INCREMENT: usize = 16;

/// Sets how many elastic pages are taken from the expert cache.
pub type SetElasticPages<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// All that identifies a page of the tree.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    parent: u32,
    tokens: Box<[u32]>,
    extra_keys: Box<[u8]>,
}

struct Node {
    key: Key,
    hash: u64,
    /// What the tiers know it by, if it is to go there.
    prefix: Option<Prefix>,
    /// A snapshot at its end or beyond has gone there. A recurrent model's page is of no use without one.
    leads_to_snapshot: bool,
    /// Its state slot, and its place in `KvCacheManager::snapshots`.
    snapshot: Option<(u32, LruKey)>,
    /// While nobody holds it: its place in `KvCacheManager::lru`, and since when.
    idle: (LruKey, Duration),
    /// It served a request that reused a prefix, so more such are likely.
    reused: bool,
    /// Otherwise only the choices of one request can find it, and it is evicted first.
    is_retained: bool,
}

/// Where a request can take up its prompt.
#[derive(Debug, Clone, Copy, Default)]
pub struct PrefixHit {
    pub position: usize,
    /// The slot with the recurrent state there.
    pub state: Option<u32>,
    /// How far the tree has the tokens, which may be further.
    pub matched: usize,
}

pub struct KvCacheManager {
    config: BackendConfig,
    recurrent: bool,
    windows: Vec<WindowGroup>,
    ref_counts: Vec<u32>,
    nodes: Vec<Option<Box<Node>>>,
    index: HashMap<Key, u32>,
    /// The parent of first pages, which is no page's id.
    root: u32,
    /// The lowest goes out first, so that a light load touches little memory and elastic pages fall free.
    free: BTreeSet<u32>,
    /// Pages that have memory: ids below this.
    backed: usize,
    /// Pages that only the tree has, and pages with a snapshot. Each is least recently used first.
    lru: Lru,
    snapshots: Lru,
    slots: IdPool,
    now: Duration,
    /// KV cache events: whether each prefix that changed can now be resumed from.
    events: BTreeMap<u64, bool>,
    /// Blocks for the tiers, if there are any.
    evicted: Option<Vec<Evicted>>,
    min_snapshot_tokens: usize,
}

impl KvCacheManager {
    /// The back end must have no elastic page.
    pub fn new(limits: &Limits) -> Self {
        let config = limits.backend_config;
        let (pages, backed) = (config.pages, config.fixed_pages());
        let group = |(index, &window)| WindowGroup::new(index, window, &config);
        Self {
            config,
            recurrent: limits.recurrent,
            windows: limits.windows.iter().enumerate().map(group).collect(),
            ref_counts: vec![0; pages],
            nodes: std::iter::repeat_with(|| None).take(pages).collect(),
            index: HashMap::new(),
            root: u32::MAX,
            free: (0..backed as u32).collect(),
            backed,
            lru: Lru::default(),
            snapshots: Lru::default(),
            slots: IdPool::new(config.state_slots),
            now: Duration::ZERO,
            events: BTreeMap::new(),
            evicted: None,
            min_snapshot_tokens: 0,
        }
    }

    /// Pages that requests hold, pages that only keep a prefix, and pages that have memory.
    pub fn counts(&self) -> [usize; 3] {
        [self.backed - self.free.len() - self.lru.len(), self.lru.len(), self.backed]
    }

    /// Pages that no request holds.
    pub fn available(&self) -> usize {
        self.config.pages - self.counts()[0]
    }

    pub fn take_events(&mut self) -> BTreeMap<u64, bool> {
        std::mem::take(&mut self.events)
    }

    /// Makes `block_table` the longest path that a request with these tokens can resume after. Snapshots and windows
    /// at its reuse points on the way count as used.
    pub fn match_prefix(&mut self, block_table: &mut BlockTable, tokens: &[u32]) -> PrefixHit {
        self.release(block_table);
        let mut path = self.longest_path(block_table, tokens);
        let matched = path.len() * PAGE_TOKENS;
        path.truncate(self.resumable_pages(&path));
        let position = path.len() * PAGE_TOKENS;
        for (end, &page) in (1..).map(|count| count * PAGE_TOKENS).zip(&path) {
            self.acquire(page);
            if (end == position || block_table.reuse_points.contains(&end))
                && let Some(slot) = self.take_snapshot(page)
            {
                self.keep_snapshot(page, slot);
            }
        }
        let state = path.last().and_then(|&page| self.snapshot(page));
        block_table.note_reuse(position, tokens.len());
        (block_table.shared, block_table.pages) = (path.len(), path);
        self.windows.iter_mut().for_each(|group| group.resume(block_table));
        PrefixHit { position, state, matched }
    }

    /// Where [`Self::match_prefix`] would resume.
    pub fn resumable_tokens(&self, block_table: &BlockTable, tokens: &[u32]) -> usize {
        self.resumable_pages(&self.longest_path(block_table, tokens)) * PAGE_TOKENS
    }

    fn longest_path(&self, block_table: &BlockTable, tokens: &[u32]) -> Vec<u32> {
        let mut path: Vec<u32> = Vec::new();
        for page in prefix_pages(&block_table.keys, tokens, PAGE_TOKENS) {
            let Some(&found) = self.index.get(&self.key(path.last().copied(), page)) else { break };
            path.push(found);
        }
        path
    }

    fn resumable_pages(&self, path: &[u32]) -> usize {
        (1..=path.len()).rfind(|&pages| self.can_resume_after(&path[..pages])).unwrap_or(0)
    }

    fn can_resume_after(&self, path: &[u32]) -> bool {
        let has_state = !self.recurrent || path.last().is_none_or(|&page| self.snapshot(page).is_some());
        has_state && self.windows.iter().all(|group| group.has_window(path))
    }

    /// Makes `block_table` at least `count` pages long, or adds nothing and returns false. It is an error if only a
    /// failure to take elastic pages stands in the way.
    pub fn allocate(
        &mut self,
        block_table: &mut BlockTable,
        count: usize,
        set_elastic_pages: SetElasticPages<'_>,
    ) -> Result<bool> {
        let (wanted, total) = (count.saturating_sub(block_table.pages.len()), self.config.pages);
        if wanted > self.available() {
            return Ok(false);
        }
        let now = self.now;
        while self.free.len() < wanted && self.evict_lru_if(|node| !node.reused || node.idle.1 + ELASTIC_TTL <= now) {}
        if self.free.len() < wanted && self.backed < total {
            let backed = total.min(self.backed + (wanted - self.free.len()).next_multiple_of(ELASTIC_INCREMENT));
            if let Err(error) = self.resize(backed, set_elastic_pages)
                && self.free.len() + self.lru.len() < wanted
            {
                return Err(error);
            }
        }
        while self.free.len() < wanted && self.evict_lru_if(|_| true) {}
        for page in std::iter::from_fn(|| self.free.pop_first()).take(wanted) {
            self.ref_counts[page as usize] = 1;
            block_table.pages.push(page);
        }
        Ok(true)
    }

    /// How many window pages may be taken, beyond the one that each of these running requests is in.
    pub fn spare_window_pages<'a>(&self, tables: impl Iterator<Item = &'a BlockTable> + Clone) -> usize {
        self.windows.iter().map(|group| group.spare_pages(tables.clone())).min().unwrap_or(usize::MAX)
    }

    /// Has the request hold the sliding windows' pages for rows at these positions, and release those before. No
    /// batch that has yet to be launched may read those.
    pub fn slide_windows(&mut self, block_table: &mut BlockTable, positions: Range<usize>) {
        self.windows.iter_mut().for_each(|group| group.slide(block_table, positions.clone()));
        self.note_evicted_windows();
    }

    /// Rows at these positions with each group's block table, and with state slots yet to be set. Their pages must be
    /// [allocated](Self::allocate).
    pub fn sequence(&mut self, block_table: &mut BlockTable, positions: Range<usize>) -> Sequence {
        self.slide_windows(block_table, positions.clone());
        Sequence {
            rows: positions.len(),
            position: positions.start,
            pages: block_table.pages.clone(),
            window_tables: self.windows.iter().map(|group| group.table(block_table)).collect(),
            ..Sequence::default()
        }
    }

    /// Puts the full pages of `tokens` in the tree. Their rows must be launched. Where the tree has a page already, the
    /// request takes that one and frees its own.
    pub fn cache_full_pages(&mut self, block_table: &mut BlockTable, tokens: &[u32]) {
        if block_table.retention == PrefixRetention::None {
            return;
        }
        for content in prefix_pages(&block_table.keys, tokens, PAGE_TOKENS).skip(block_table.shared) {
            let parent = block_table.pages[..block_table.shared].last().copied();
            let (key, own) = (self.key(parent, content), block_table.pages[block_table.shared]);
            let page = *self.index.entry(key.clone()).or_insert(own);
            if page == own {
                let hash = content.hash(parent.and_then(|page| self.node(page)).map_or(0, |node| node.hash));
                let (idle, is_retained) = ((LruKey::default(), self.now), block_table.is_retained());
                let prefix = self.name_page(block_table, parent, content);
                let node = Node {
                    key,
                    hash,
                    prefix,
                    leads_to_snapshot: false,
                    snapshot: None,
                    idle,
                    reused: false,
                    is_retained,
                };
                self.nodes[own as usize] = Some(Box::new(node));
                self.events.extend((!self.recurrent).then_some((hash, true)));
            } else {
                self.acquire(page);
                self.windows.iter_mut().for_each(|group| group.merge(block_table, block_table.shared, page));
                self.release_page(own, false);
                block_table.pages[block_table.shared] = page;
            }
            block_table.shared += 1;
        }
    }

    pub fn release(&mut self, block_table: &mut BlockTable) {
        self.windows.iter_mut().for_each(|group| group.release(block_table));
        block_table.windows.clear();
        block_table.shared = 0;
        while let Some(page) = block_table.pages.pop() {
            self.release_page(page, block_table.reused);
        }
    }

    /// Puts all that is cached out of reach, to be evicted in its turn.
    pub fn invalidate(&mut self) {
        self.root -= 1;
        self.nodes.iter_mut().flatten().for_each(|node| node.prefix = None);
        self.take_evicted();
    }

    /// While elastic pages are in use, evicts the prefixes that have long been idle.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
        while self.backed > self.config.fixed_pages() && self.evict_lru_if(|node| node.idle.1 + ELASTIC_TTL <= now) {}
    }

    /// Gives back the elastic pages that it can.
    pub fn shrink_elastic(&mut self, set_elastic_pages: SetElasticPages<'_>) -> Result<()> {
        let own = self.config.fixed_pages();
        let unused =
            self.free.iter().rev().zip((own..self.backed).rev()).take_while(|&(&a, b)| a as usize == b).count();
        let backed = self.backed - unused;
        if unused >= 2 * ELASTIC_INCREMENT || (unused > 0 && backed == own) {
            self.resize(backed, set_elastic_pages)
        } else {
            Ok(())
        }
    }

    pub fn free_slot(&mut self) -> Option<u32> {
        self.slots.take()
    }

    /// A free slot, or else that of the snapshot longest unused, but none of `busy`.
    pub fn take_slot(&mut self, busy: &[u32]) -> Option<u32> {
        self.free_slot().or_else(|| {
            let spare = |&page: &u32| self.snapshot(page).is_some_and(|slot| !busy.contains(&slot));
            let page = self.snapshots.iter().find(spare)?;
            self.take_snapshot(page).inspect(|&slot| self.note_evicted(page, CachePool::States, slot))
        })
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    pub fn release_slot(&mut self, slot: u32) {
        self.slots.release(slot);
    }

    pub fn snapshot(&self, page: u32) -> Option<u32> {
        self.node(page)?.snapshot.map(|(slot, _)| slot)
    }

    /// Takes over a slot that holds the state after this page of the tree.
    pub fn keep_snapshot(&mut self, page: u32, slot: u32) {
        self.drop_snapshot(page);
        let Some(node) = &mut self.nodes[page as usize] else { return self.slots.release(slot) };
        node.snapshot = Some((slot, self.snapshots.push(page, node.is_retained)));
        self.events.insert(node.hash, true);
    }

    pub fn take_snapshot(&mut self, page: u32) -> Option<u32> {
        let node = self.nodes[page as usize].as_mut()?;
        let (slot, used) = node.snapshot.take()?;
        self.snapshots.remove(used);
        self.events.insert(node.hash, false);
        Some(slot)
    }

    fn drop_snapshot(&mut self, page: u32) {
        if let Some(slot) = self.take_snapshot(page) {
            self.slots.release(slot);
        }
    }

    fn key(&self, parent: Option<u32>, page: PrefixPage<'_>) -> Key {
        Key { parent: parent.unwrap_or(self.root), tokens: page.tokens.into(), extra_keys: page.extra_keys.into() }
    }

    fn node(&self, page: u32) -> Option<&Node> {
        self.nodes[page as usize].as_deref()
    }

    fn acquire(&mut self, page: u32) {
        self.ref_counts[page as usize] += 1;
        if let Some(node) = &self.nodes[page as usize] {
            self.lru.remove(node.idle.0);
        }
    }

    fn release_page(&mut self, page: u32, reused: bool) {
        self.ref_counts[page as usize] -= 1;
        match &mut self.nodes[page as usize] {
            _ if self.ref_counts[page as usize] > 0 => {}
            Some(node) => {
                node.idle = (self.lru.push(page, node.is_retained), self.now);
                node.reused |= reused;
            }
            None => self.free_page(page),
        }
    }

    /// LRU eviction: frees the page longest idle, if there is one and it passes the test.
    fn evict_lru_if(&mut self, test: impl Fn(&Node) -> bool) -> bool {
        let Some(page) = self.lru.iter().next().filter(|&page| self.node(page).is_some_and(&test)) else {
            return false;
        };
        self.note_evicted_page(page);
        self.drop_snapshot(page);
        if let Some(node) = self.nodes[page as usize].take() {
            self.lru.remove(node.idle.0);
            self.index.remove(&node.key);
            self.events.extend((!self.recurrent).then_some((node.hash, false)));
        }
        self.free_page(page);
        true
    }

    fn free_page(&mut self, page: u32) {
        self.windows.iter_mut().for_each(|group| group.evict(page));
        self.free.insert(page);
    }

    /// Changes how many pages have memory. Those that lose it must be free.
    fn resize(&mut self, pages: usize, set_elastic_pages: SetElasticPages<'_>) -> Result<()> {
        set_elastic_pages(pages - self.config.fixed_pages())?;
        self.free.split_off(&(pages as u32));
        self.free.extend(self.backed as u32..pages as u32);
        self.backed = pages;
        Ok(())
    }

    #[cfg(test)]
    pub fn spare_slots(&self) -> usize {
        self.slots.count() + self.snapshots.len()
    }

    #[cfg(test)]
    pub fn assert_windows_accounted_for(&self, tables: &[&BlockTable]) {
        self.windows.iter().for_each(|group| group.assert_accounted_for(tables));
    }
}
