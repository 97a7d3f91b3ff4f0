//! The scheduler's account of one worker: what it runs, and how much room it has left.

use std::collections::{BTreeMap, VecDeque};

use super::{Capacity, Change, Command, Condition, Lengths, RequestId, WorkerId};

#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    pub condition: Condition,
    /// The pages that each admitted request claims.
    running: BTreeMap<RequestId, u64>,
    claimed: u64,
    last_change: u64,
    /// As last reported.
    pub free_pages: u64,
    /// The number and the claim of each admission that `free_pages` does not yet reflect.
    unconfirmed: VecDeque<(u64, u64)>,
}

impl Worker {
    pub fn new(id: WorkerId) -> Self {
        Self {
            id,
            condition: Condition::Absent,
            running: BTreeMap::new(),
            claimed: 0,
            last_change: 0,
            free_pages: 0,
            unconfirmed: VecDeque::new(),
        }
    }

    pub fn active_requests(&self) -> usize {
        self.running.len()
    }

    pub fn degraded(&self) -> bool {
        matches!(self.condition, Condition::Serving { degraded: true, .. })
    }

    /// The capacity of a worker that takes new requests.
    pub fn open(&self) -> Option<Capacity> {
        match self.condition {
            Condition::Serving { capacity, draining: false, .. } => Some(capacity),
            _ => None,
        }
    }

    /// Pages for the tokens that a request has, and a page's worth of growth, so that an admission is not undone by
    /// the very next step.
    fn claim(&self, lengths: Lengths) -> u64 {
        let Condition::Serving { capacity, .. } = self.condition else { return 0 };
        let tokens = (lengths.prompt + lengths.generated + capacity.page_tokens).min(lengths.longest());
        tokens.div_ceil(capacity.page_tokens)
    }

    pub fn has_room(&self, lengths: Lengths) -> bool {
        let Some(capacity) = self.open() else { return false };
        if lengths.longest() > capacity.max_model_len || self.running.len() >= capacity.max_running {
            return false;
        }
        // The report misses what prompts still in prefill will take; the claims miss pages that are slow to be released.
        let reported = self.free_pages.saturating_sub(self.unconfirmed.iter().map(|(_, claim)| claim).sum());
        let unclaimed = capacity.pages.saturating_sub(self.claimed);
        self.running.is_empty() || self.claim(lengths) <= reported.min(unclaimed)
    }

    pub fn change<P>(&mut self, change: Change) -> Command<P> {
        self.last_change += 1;
        Command::Change { worker: self.id, number: self.last_change, change }
    }

    pub fn admit<P>(&mut self, id: RequestId, attempt: u32, lengths: Lengths) -> Command<P> {
        let command = self.change(Change::Admit { id, attempt });
        self.unconfirmed.push_back((self.last_change, self.claim(lengths)));
        self.track(id, lengths);
        command
    }

    pub fn track(&mut self, id: RequestId, lengths: Lengths) {
        let claim = self.claim(lengths);
        self.claimed = self.claimed + claim - self.running.insert(id, claim).unwrap_or(0);
    }

    pub fn release(&mut self, id: RequestId) {
        self.claimed -= self.running.remove(&id).unwrap_or(0);
    }

    pub fn confirm(&mut self, last_change: u64, free_pages: u64) {
        self.unconfirmed.retain(|&(number, _)| number > last_change);
        self.free_pages = free_pages;
    }

    /// Takes on a new condition, and returns the requests that the worker dropped on the way.
    pub fn enter(&mut self, condition: Condition) -> Vec<RequestId> {
        let served = matches!(self.condition, Condition::Serving { .. });
        self.condition = condition;
        if let Condition::Serving { capacity, .. } = condition {
            if !served {
                self.free_pages = capacity.pages;
            }
            return Vec::new();
        }
        // Changes are numbered for each stream.
        let last_change = if condition == Condition::Absent { 0 } else { self.last_change };
        let old = std::mem::replace(self, Self { condition, last_change, ..Self::new(self.id) });
        old.running.into_keys().collect()
    }
}
