//! The scheduler's account of one serving worker: what it runs, and how much room it has left.

use std::collections::{BTreeMap, VecDeque};

use super::{Change, Command, RequestId, Serving, WorkerId, request::Request};

/// In routing, a running request weighs as much as this many tokens to prefill.
const REQUEST_WEIGHT: u64 = 512;
/// The room for growth that an evicted request asks for is four times larger each time, for this many times.
const MAX_ESCALATIONS: u32 = 3;

/// What a running request costs its worker, or all of them together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Seat {
    /// Its next page, if it may need one, so that an admission is not undone by the very next step.
    growth: u64,
    /// The pages that it would hold at `max_tokens`.
    most_pages: u64,
    unread: u64,
    suspects: u64,
}

impl Seat {
    fn replace(&mut self, old: Self, new: Self) {
        self.growth = self.growth + new.growth - old.growth;
        self.most_pages = self.most_pages + new.most_pages - old.most_pages;
        self.unread = self.unread + new.unread - old.unread;
        self.suspects = self.suspects + new.suspects - old.suspects;
    }
}

/// Orders workers from the best to the worst for a request that none has cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    pub degraded: bool,
    /// In tokens.
    pub load: u64,
    /// Equals take turns, which spreads conversations over their caches.
    last_turn: u64,
    pub worker: WorkerId,
}

#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    pub serving: Serving,
    /// A later stage of its group drains.
    pub held: bool,
    seats: BTreeMap<RequestId, Seat>,
    total: Seat,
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
            seats: BTreeMap::new(),
            total: Seat::default(),
            last_change,
            last_turn: 0,
            free_pages: serving.capacity.pages,
            unconfirmed: VecDeque::new(),
        }
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.seats.keys().copied()
    }

    pub fn is_closed(&self) -> bool {
        self.serving.draining || self.held
    }

    /// The longest request that it takes.
    pub fn limit(&self) -> u64 {
        if self.is_closed() { 0 } else { self.serving.capacity.max_model_len }
    }

    /// `None` unless it has a seat for one more request.
    pub fn vacancy(&self) -> Option<Merit> {
        let Serving { capacity, degraded, .. } = self.serving;
        let load = self.seats.len() as u64 * REQUEST_WEIGHT + self.total.unread;
        (!self.is_closed() && self.seats.len() < capacity.max_running && self.total.suspects == 0).then_some(Merit {
            degraded,
            load,
            last_turn: self.last_turn,
            worker: self.id,
        })
    }

    pub fn has_room(&self, request: &Request) -> bool {
        if self.vacancy().is_none() || request.lengths.longest() > self.limit() {
            return false;
        }
        if self.seats.is_empty() || request.is_suspect() {
            return self.seats.is_empty();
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
        self.pages(request.lengths.known()) + self.seat(request).growth
    }

    /// The free pages that a waiting request asks for.
    pub fn pages_wanted(&self, request: &Request) -> u64 {
        let seat = self.seat(request);
        // One that was evicted comes back only when the whole batch can grow for a while, or else it would be again.
        let may_run_out = self.total.most_pages + seat.most_pages > self.serving.capacity.pages;
        let spare = match request.evictions.min(MAX_ESCALATIONS) {
            escalations @ 1.. if may_run_out => (self.seats.len() as u64 + 1) * 4u64.pow(escalations),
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
        let seat = self.seat(request);
        self.total.replace(self.seats.insert(request.id, seat).unwrap_or_default(), seat);
    }

    pub fn release(&mut self, id: RequestId) {
        self.total.replace(self.seats.remove(&id).unwrap_or_default(), Seat::default());
    }

    pub fn confirm(&mut self, last_change: u64, free_pages: u64) {
        self.unconfirmed.retain(|&(number, _)| number > last_change);
        self.free_pages = free_pages;
    }

    fn pages(&self, tokens: u64) -> u64 {
        tokens.div_ceil(self.serving.capacity.page_tokens)
    }

    fn seat(&self, request: &Request) -> Seat {
        let most_pages = self.pages(request.lengths.longest());
        let growth = u64::from(self.pages(request.lengths.known()) < most_pages);
        Seat { growth, most_pages, unread: request.unread, suspects: u64::from(request.is_suspect()) }
    }

    /// Whether every page is free, and nothing is promised.
    #[cfg(test)]
    pub fn is_clean(&self) -> bool {
        let idle = self.seats.is_empty() && self.unconfirmed.is_empty() && self.total == Seat::default();
        idle && self.free_pages == self.serving.capacity.pages
    }
}
