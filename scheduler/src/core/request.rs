//! What the core knows of a request, and how it judges one that was running when its worker was lost.
//!
//! Any request in a lost worker's batch may be the cause. One that is there for two losses in a row becomes a suspect,
//! and runs alone. Drawing some tokens clears it; losing more workers, alone, convicts it.

use std::time::Duration;

use super::{
    Lengths, Prefixes, RequestId, Submission, TenantId, WorkerId,
    queue::{Standing, Ticket},
};

const LOSSES_TO_SUSPECT: u32 = 2;
/// A single one could be bad luck.
const LONE_LOSSES_TO_CONVICT: u32 = 2;
/// More than one, since a request that crashes every decode step still gets a token from each prefill.
const TOKENS_TO_CLEAR: u64 = 16;
/// A request takes one more place in the queue for each this many bytes, so the queue's limit bounds its memory too.
const PLACE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Request {
    pub id: RequestId,
    pub tenant: TenantId,
    pub lengths: Lengths,
    pub prefixes: Prefixes,
    resumed: bool,
    places: usize,
    pub attempt: u32,
    /// Given at the first admission, so that the request which has run longest is evicted last.
    pub rank: u64,
    /// `None` while it waits.
    pub worker: Option<WorkerId>,
    pub waiting_since: Duration,
    /// Since when it has had a slot in reach, but not the pages.
    pub blocked_since: Option<Duration>,
    /// Of its last attempt.
    pub started_at: Duration,
    pub first_token_at: Option<Duration>,
    /// How often it was preempted for another tenant's pages, or another for its own.
    pub turns: u32,
    /// Tokens that its worker has yet to prefill, as far as is known.
    pub unread: u64,
    /// How often a worker ran out of pages for it.
    pub evictions: u32,
    /// Workers lost since it was last cleared, and how many of the last ones ran nothing else.
    pub losses: u32,
    lone_losses: u32,
    drawn_since_loss: u64,
}

impl Request {
    pub fn new(submission: Submission, now: Duration) -> Self {
        let Submission { id, tenant, lengths, prefixes, bytes, resumed, .. } = submission;
        Self {
            id,
            tenant,
            lengths,
            prefixes,
            resumed,
            places: 1 + bytes / PLACE_BYTES,
            attempt: 0,
            rank: 0,
            worker: None,
            waiting_since: now,
            blocked_since: None,
            started_at: now,
            first_token_at: None,
            turns: 0,
            unread: 0,
            evictions: 0,
            losses: 0,
            lone_losses: 0,
            drawn_since_loss: 0,
        }
    }

    /// It stays the same for as long as the request waits.
    pub fn ticket(&self) -> Ticket {
        let standing = match () {
            () if self.is_suspect() && self.lone_losses > 0 => Standing::PrimeSuspect,
            () if self.is_suspect() => Standing::Suspect,
            () if self.attempt > 0 || (self.resumed && self.lengths.generated > 0) => Standing::Started,
            () if self.resumed => Standing::Resumed,
            () => Standing::New,
        };
        Ticket {
            standing,
            id: self.id,
            tenant: self.tenant,
            places: if standing == Standing::New { self.places } else { 0 },
        }
    }

    /// Counts tokens, unless their indices are not the next ones.
    pub fn advance(&mut self, drawn: &[u32], now: Duration) -> bool {
        let expected = (self.lengths.generated..self.lengths.max_tokens).take(drawn.len());
        if !drawn.iter().map(|&index| u64::from(index)).eq(expected) {
            return false;
        }
        if !drawn.is_empty() {
            self.unread = 0;
            self.first_token_at.get_or_insert(now);
        }
        self.lengths.generated += drawn.len() as u64;
        self.drawn_since_loss += drawn.len() as u64;
        if self.drawn_since_loss >= TOKENS_TO_CLEAR {
            (self.losses, self.lone_losses) = (0, 0);
        }
        true
    }

    /// Whether this attempt has decoded for `turn`, and for as long as its prefill took.
    pub fn has_had(&self, turn: Duration, now: Duration) -> bool {
        self.first_token_at.is_some_and(|first| now >= first + turn.max(first.saturating_sub(self.started_at)))
    }

    pub fn lose_worker(&mut self, alone: bool) {
        self.losses += 1;
        self.lone_losses = if alone { self.lone_losses + 1 } else { 0 };
        self.drawn_since_loss = 0;
    }

    pub fn is_suspect(&self) -> bool {
        self.losses >= LOSSES_TO_SUSPECT
    }

    pub fn is_convicted(&self, max_losses: u32) -> bool {
        self.losses >= max_losses && self.lone_losses >= LONE_LOSSES_TO_CONVICT.min(max_losses)
    }
}
