//! The scheduler's view of one serving worker: its running batch, its free slots and its free KV pages.

use std::collections::{BTreeMap, VecDeque};

use super::{Change, Command, RequestId, Serving, WorkerId, request::Request};

/// In routing, a running request weighs as much as this many tokens to prefill.
const REQUEST_WEIGHT: u64 = 512;
/// The room for growth that an evicted request asks for is four times larger each time, for this many times.
const MAX_ESCALATIONS: u32 = 3;

/// What a running request costs its worker, or all of them together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Slot {
    /// Its next page, if it may need one, so that an admission is not undone by the very next step.
    growth: u64,
    /// The pages that it would hold at `max_tokens`.
    max_pages: u64,
    pending_prefill: u64,
    suspects: u64,
}

impl Slot {
    fn replace(&mut self, old: Self, new: Self) {
        self.growth = self.growth + new.growth - old.growth;
        self.max_pages = self.max_pages + new.max_pages - old.max_pages;
        self.pending_prefill = self.pending_prefill + new.pending_prefill - old.pending_prefill;
        self.suspects = self.suspects + new.suspects - old.suspects;
    }
}

/// Orders workers from the best to the worst for a request that none has cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoutingScore {
    pub degraded: bool,
    /// In tokens.
    pub load: u64,
    /// Equals go round-robin, which spreads conversations over their caches.
    last_turn: u64,
    pub worker: WorkerId,
}

#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    pub serving: Serving,
    /// A later stage of its group drains.
    pub held: bool,
    slots: BTreeMap<RequestId, Slot>,
    total: Slot,
    pub last_change: u64,
    last_turn: u64,
    /// As last reported.
    pub free_pages: u64,
    /// The number and the pages of each admission that `free_pages` does not yet reflect.
    unconfirmed: VecDeque<(u64, u64)>,
}

impl Worker {
    pub fn new(id: WorkerId, serving: Serving, last_change: u64) -> Self {
        Self {
            id,
            serving,
            held: false,
            slots: BTreeMap::new(),
            total: Slot::default(),
            last_change,
            last_turn: 0,
            free_pages: serving.capacity.pages,
            unconfirmed: VecDeque::new(),
        }
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.slots.keys().copied()
    }

    pub fn is_closed(&self) -> bool {
        self.serving.draining || self.held
    }

    /// The longest request that it takes.
    pub fn limit(&self) -> u64 {
        if self.is_closed() { 0 } else { self.serving.capacity.max_model_len }
    }

    /// `None` unless it has a free slot for one more request.
    pub fn score_if_free(&self) -> Option<RoutingScore> {
        let Serving { capacity, degraded, .. } = self.serving;
        let load = self.slots.len() as u64 * REQUEST_WEIGHT + self.total.pending_prefill;
        (!self.is_closed() && self.slots.len() < capacity.max_running && self.total.suspects == 0)
            .then_some(RoutingScore { degraded, load, last_turn: self.last_turn, worker: self.id })
    }

    pub fn has_room(&self, request: &Request) -> bool {
        if self.score_if_free().is_none() || request.lengths.longest() > self.limit() {
            return false;
        }
        if self.slots.is_empty() || request.is_suspect() {
            return self.slots.is_empty();
        }
        self.shortfall(request) == 0
    }

    /// How many more pages would have to be free for a waiting request to join the others.
    pub fn shortfall(&self, request: &Request) -> u64 {
        let promised = self.unconfirmed.iter().map(|(_, pages)| pages).sum::<u64>() + self.total.growth;
        (promised + self.pages_wanted(request)).saturating_sub(self.free_pages)
    }

    /// The pages for a request's tokens, and for its next ones.
    pub fn pages_held(&self, request: &Request) -> u64 {
        self.pages(request.lengths.known()) + self.slot(request).growth
    }

    /// The free pages that a waiting request asks for.
    pub fn pages_wanted(&self, request: &Request) -> u64 {
        let slot = self.slot(request);
        // One that was evicted comes back only when the whole batch can grow for a while, or else it would be again.
        let may_run_out = self.total.max_pages + slot.max_pages > self.serving.capacity.pages;
        let spare = match request.evictions.min(MAX_ESCALATIONS) {
            escalations @ 1.. if may_run_out => (self.slots.len() as u64 + 1) * 4u64.pow(escalations),
            _ => 0,
        };
        self.pages_held(request) + spare
    }

    pub fn change<P>(&mut self, change: Change) -> Command<P> {
        self.last_change += 1;
        Command::Change { worker: self.id, number: self.last_change, change }
    }

    pub fn admit<P>(&mut self, request: &Request, turn: u64) -> Command<P> {
        let &Request { id, attempt, rank, .. } = request;
        let command = self.change(Change::Admit { id, attempt, rank });
        self.unconfirmed.push_back((self.last_change, self.pages(request.lengths.known())));
        self.last_turn = turn;
        self.track(request);
        command
    }

    pub fn track(&mut self, request: &Request) {
        let slot = self.slot(request);
        self.total.replace(self.slots.insert(request.id, slot).unwrap_or_default(), slot);
    }

    pub fn release(&mut self, id: RequestId) {
        self.total.replace(self.slots.remove(&id).unwrap_or_default(), Slot::default());
    }

    pub fn confirm(&mut self, last_change: u64, free_pages: u64) {
        self.unconfirmed.retain(|&(number, _)| number > last_change);
        self.free_pages = free_pages;
    }

    fn pages(&self, tokens: u64) -> u64 {
        tokens.div_ceil(self.serving.capacity.page_tokens)
    }

    fn slot(&self, request: &Request) -> Slot {
        let max_pages = self.pages(request.lengths.longest());
        let growth = u64::from(self.pages(request.lengths.known()) < max_pages);
        Slot { growth, max_pages, pending_prefill: request.pending_prefill, suspects: u64::from(request.is_suspect()) }
    }

    /// Whether every page is free, and nothing is promised.
    #[cfg(test)]
    pub fn is_clean(&self) -> bool {
        let idle = self.slots.is_empty() && self.unconfirmed.is_empty() && self.total == Slot::default();
        idle && self.free_pages == self.serving.capacity.pages
    }
}
