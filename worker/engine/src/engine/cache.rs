//! KV pages and state slots, and the prefixes that they keep once their requests have left.
//!
//! Full pages form a tree, each under the page before it. First pages differ by cache scope, so scopes share no page and
//! no snapshot. A request holds a path from the root, and then pages of its own. It lets go from the end, so a page is
//! always idle for longer than its parent, and is evicted first. Recurrent state cannot be cut back to a prefix, so with
//! it a request resumes only after a page that has a snapshot.
//!
//! A step in flight may still write to a page or slot that changes hands here. Steps run in order, so the next owner
//! finds it whole, or overwrites it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use spillway_ir::{PAGE_TOKENS, Result};
use spillway_proto::{PrefixPage, prefix_pages};

use super::Limits;
use super::pool::Pool;

/// How long an idle prefix may keep memory from the expert cache.
pub const LOAN_TERM: Duration = Duration::from_secs(300);
/// Pages are borrowed this many at a time.
const LOAN_PAGES: usize = 16;

/// Sets how many pages are borrowed from the expert cache.
pub type Lender<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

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
    /// Its state slot, and its place in `Cache::snapshots`.
    snapshot: Option<(u32, u64)>,
    /// While nobody holds it: its place in `Cache::idle`, and since when.
    idle: (u64, Duration),
    /// It served a request that reused a prefix, so more such are likely.
    proven: bool,
}

/// A request's pages. The first `shared` are a path in the tree.
#[derive(Default)]
pub struct Held {
    pub pages: Vec<u32>,
    pub shared: usize,
    reused: bool,
}

/// Where a request can take up its prompt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Resume {
    pub position: usize,
    /// The slot with the recurrent state there.
    pub state: Option<u32>,
    /// How far the tree has the tokens, which may be further.
    pub matched: usize,
}

pub struct Cache {
    limits: Limits,
    holders: Vec<u32>,
    nodes: Vec<Option<Box<Node>>>,
    index: HashMap<Key, u32>,
    /// The parent of first pages, which is no page's id.
    root: u32,
    /// The lowest goes out first, so that a light load touches little memory and borrowed pages fall free.
    free: BTreeSet<u32>,
    /// Pages that have memory: ids below this.
    backed: usize,
    /// Pages that only the tree has, and pages with a snapshot. Each is least recently used first.
    idle: BTreeMap<u64, u32>,
    snapshots: BTreeMap<u64, u32>,
    slots: Pool,
    uses: u64,
    now: Duration,
    /// Whether each prefix that changed can now be resumed from.
    news: BTreeMap<u64, bool>,
}

impl Cache {
    /// The back end must have no page borrowed.
    pub fn new(limits: Limits) -> Self {
        let (pages, backed) = (limits.backend_config.pages, limits.backend_config.fixed_pages());
        Self {
            limits,
            holders: vec![0; pages],
            nodes: std::iter::repeat_with(|| None).take(pages).collect(),
            index: HashMap::new(),
            root: u32::MAX,
            free: (0..backed as u32).collect(),
            backed,
            idle: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            slots: Pool::new(limits.backend_config.state_slots),
            uses: 0,
            now: Duration::ZERO,
            news: BTreeMap::new(),
        }
    }

    /// Pages that requests hold, pages that only keep a prefix, and pages that have memory.
    pub fn counts(&self) -> [usize; 3] {
        [self.backed - self.free.len() - self.idle.len(), self.idle.len(), self.backed]
    }

    /// Pages that no request holds.
    pub fn available(&self) -> usize {
        self.limits.backend_config.pages - self.counts()[0]
    }

    pub fn take_news(&mut self) -> BTreeMap<u64, bool> {
        std::mem::take(&mut self.news)
    }

    /// Makes `held` the longest path that a request with these tokens can resume after. Snapshots on the way at any of
    /// `wanted` count as used.
    pub fn seat(&mut self, held: &mut Held, scope: &[u8], tokens: &[u32], wanted: &[usize]) -> Resume {
        self.release(held);
        let mut path: Vec<u32> = Vec::new();
        for page in prefix_pages(scope, tokens, PAGE_TOKENS) {
            let Some(&found) = self.index.get(&self.key(path.last().copied(), page)) else { break };
            path.push(found);
        }
        let matched = path.len() * PAGE_TOKENS;
        while self.limits.recurrent && path.pop_if(|&mut page| self.snapshot(page).is_none()).is_some() {}
        let position = path.len() * PAGE_TOKENS;
        for (end, &page) in (1..).map(|count| count * PAGE_TOKENS).zip(&path) {
            self.hold(page);
            if (end == position || wanted.contains(&end))
                && let Some(slot) = self.take_snapshot(page)
            {
                self.keep_snapshot(page, slot);
            }
        }
        let state = path.last().and_then(|&page| self.snapshot(page));
        *held = Held { shared: path.len(), pages: path, reused: 2 * position > tokens.len() };
        Resume { position, state, matched }
    }

    /// Makes `held` at least `count` pages long, or adds nothing and returns false. It is an error if only a failure
    /// to borrow stands in the way.
    pub fn grow(&mut self, held: &mut Held, count: usize, lender: Lender<'_>) -> Result<bool> {
        let (wanted, total) = (count.saturating_sub(held.pages.len()), self.limits.backend_config.pages);
        if wanted > self.available() {
            return Ok(false);
        }
        let now = self.now;
        while self.free.len() < wanted && self.evict_if(|node| !node.proven || node.idle.1 + LOAN_TERM <= now) {}
        if self.free.len() < wanted && self.backed < total {
            let backed = total.min(self.backed + (wanted - self.free.len()).next_multiple_of(LOAN_PAGES));
            if let Err(error) = self.back(backed, lender)
                && self.free.len() + self.idle.len() < wanted
            {
                return Err(error);
            }
        }
        while self.free.len() < wanted && self.evict_if(|_| true) {}
        for page in std::iter::from_fn(|| self.free.pop_first()).take(wanted) {
            self.holders[page as usize] = 1;
            held.pages.push(page);
        }
        Ok(true)
    }

    /// Puts the full pages of `tokens` in the tree. Their rows must be launched. Where the tree has a page already, the
    /// request takes that one and frees its own.
    pub fn publish(&mut self, held: &mut Held, scope: &[u8], tokens: &[u32]) {
        if !self.limits.reuses_prefixes {
            return;
        }
        for content in prefix_pages(scope, tokens, PAGE_TOKENS).skip(held.shared) {
            let parent = held.pages[..held.shared].last().copied();
            let (key, own) = (self.key(parent, content), held.pages[held.shared]);
            let page = *self.index.entry(key.clone()).or_insert(own);
            if page == own {
                let hash = content.hash(parent.and_then(|page| self.node(page)).map_or(0, |node| node.hash));
                let node = Node { key, hash, snapshot: None, idle: (0, self.now), proven: false };
                self.nodes[own as usize] = Some(Box::new(node));
                self.news.extend((!self.limits.recurrent).then_some((hash, true)));
            } else {
                self.hold(page);
                self.let_go(own, false);
                held.pages[held.shared] = page;
            }
            held.shared += 1;
        }
    }

    pub fn release(&mut self, held: &mut Held) {
        let Held { pages, reused, .. } = std::mem::take(held);
        pages.into_iter().rev().for_each(|page| self.let_go(page, reused));
    }

    /// Puts all that is cached out of reach, to be evicted in its turn.
    pub fn distrust(&mut self) {
        self.root -= 1;
    }

    /// While pages are borrowed, drops the prefixes that have long been idle and gives back what it can.
    pub fn settle(&mut self, now: Duration, lender: Lender<'_>) -> Result<()> {
        self.now = now;
        let own = self.limits.backend_config.fixed_pages();
        while self.backed > own && self.evict_if(|node| node.idle.1 + LOAN_TERM <= now) {}
        let unused =
            self.free.iter().rev().zip((own..self.backed).rev()).take_while(|&(&a, b)| a as usize == b).count();
        let backed = self.backed - unused;
        if unused >= 2 * LOAN_PAGES || (unused > 0 && backed == own) { self.back(backed, lender) } else { Ok(()) }
    }

    pub fn free_slot(&mut self) -> Option<u32> {
        self.slots.take()
    }

    /// A free slot, or else that of the snapshot longest unused, but none of `busy`.
    pub fn take_slot(&mut self, busy: &[u32]) -> Option<u32> {
        self.free_slot().or_else(|| {
            let spare = |&page: &u32| self.snapshot(page).is_some_and(|slot| !busy.contains(&slot));
            self.snapshots.values().copied().find(spare).and_then(|page| self.take_snapshot(page))
        })
    }

    pub fn release_slot(&mut self, slot: u32) {
        self.slots.release(slot);
    }

    pub fn snapshot(&self, page: u32) -> Option<u32> {
        self.node(page)?.snapshot.map(|(slot, _)| slot)
    }

    /// Takes over a slot that holds the state after this page of the tree.
    pub fn keep_snapshot(&mut self, page: u32, slot: u32) {
        self.take_snapshot(page).into_iter().for_each(|old| self.slots.release(old));
        let Some(node) = &mut self.nodes[page as usize] else { return self.slots.release(slot) };
        self.uses += 1;
        node.snapshot = Some((slot, self.uses));
        self.snapshots.insert(self.uses, page);
        self.news.insert(node.hash, true);
    }

    pub fn take_snapshot(&mut self, page: u32) -> Option<u32> {
        let node = self.nodes[page as usize].as_mut()?;
        let (slot, used) = node.snapshot.take()?;
        self.snapshots.remove(&used);
        self.news.insert(node.hash, false);
        Some(slot)
    }

    fn key(&self, parent: Option<u32>, page: PrefixPage<'_>) -> Key {
        Key { parent: parent.unwrap_or(self.root), tokens: page.tokens.into(), extra_keys: page.extra_keys.into() }
    }

    fn node(&self, page: u32) -> Option<&Node> {
        self.nodes[page as usize].as_deref()
    }

    fn hold(&mut self, page: u32) {
        self.holders[page as usize] += 1;
        if let Some(node) = &self.nodes[page as usize] {
            self.idle.remove(&node.idle.0);
        }
    }

    fn let_go(&mut self, page: u32, reused: bool) {
        self.holders[page as usize] -= 1;
        match &mut self.nodes[page as usize] {
            _ if self.holders[page as usize] > 0 => {}
            Some(node) => {
                self.uses += 1;
                (node.idle, node.proven) = ((self.uses, self.now), node.proven || reused);
                self.idle.insert(self.uses, page);
            }
            None => _ = self.free.insert(page),
        }
    }

    /// Frees the page longest idle, if there is one and it passes the test.
    fn evict_if(&mut self, test: impl Fn(&Node) -> bool) -> bool {
        let Some(&page) = self.idle.values().next().filter(|&&page| self.node(page).is_some_and(&test)) else {
            return false;
        };
        self.idle.pop_first();
        self.take_snapshot(page).into_iter().for_each(|slot| self.slots.release(slot));
        if let Some(node) = self.nodes[page as usize].take() {
            self.index.remove(&node.key);
            self.news.extend((!self.limits.recurrent).then_some((node.hash, false)));
        }
        self.free.insert(page)
    }

    /// Changes how many pages have memory. Those that lose it must be free.
    fn back(&mut self, pages: usize, lender: Lender<'_>) -> Result<()> {
        lender(pages - self.limits.backend_config.fixed_pages())?;
        self.free.split_off(&(pages as u32));
        self.free.extend(self.backed as u32..pages as u32);
        self.backed = pages;
        Ok(())
    }

    #[cfg(test)]
    pub fn spare_slots(&self) -> usize {
        self.slots.free() + self.snapshots.len()
    }
}
