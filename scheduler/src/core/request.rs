//! A request's state in the core, and poison request detection.
//!
//! Any request in a lost worker's batch may have crashed it. One that is there for two losses in a row becomes a
//! suspect, and runs alone. Generating some tokens clears it. If it loses more workers while alone, it is poison, and
//! fails.

use std::time::Duration;

use super::{
    Lengths, Prefixes, RequestId, Submission, TenantId, WorkerId,
    queue::{Priority, QueueEntry},
};

const LOSSES_TO_SUSPECT: u32 = 2;
/// A single one could be bad luck.
const LONE_LOSSES_TO_FAIL: u32 = 2;
/// More than one, since a request that crashes every decode step still gets a token from each prefill.
const TOKENS_TO_CLEAR: u64 = 16;
/// A request counts once more towards the queue's limit for each this many bytes, so that the limit bounds memory too.
const BYTES_PER_WEIGHT: usize = 1 << 20;

#[derive(Debug)]
pub struct Request {
    pub id: RequestId,
    pub tenant: TenantId,
    pub lengths: Lengths,
    pub prefixes: Prefixes,
    resumed: bool,
    weight: usize,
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
    pub time_slices: u32,
    /// Tokens that its worker has yet to prefill, as far as is known.
    pub pending_prefill: u64,
    /// How often a worker ran out of pages for it.
    pub evictions: u32,
    /// Workers lost since it was last cleared, and how many of the last ones ran nothing else.
    pub losses: u32,
    lone_losses: u32,
    generated_since_loss: u64,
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
            weight: 1 + bytes / BYTES_PER_WEIGHT,
            attempt: 0,
            rank: 0,
            worker: None,
            waiting_since: now,
            blocked_since: None,
            started_at: now,
            first_token_at: None,
            time_slices: 0,
            pending_prefill: 0,
            evictions: 0,
            losses: 0,
            lone_losses: 0,
            generated_since_loss: 0,
        }
    }

    /// It stays the same for as long as the request waits.
    pub fn queue_entry(&self) -> QueueEntry {
        let priority = match () {
            () if self.is_suspect() && self.lone_losses > 0 => Priority::LoneSuspect,
            () if self.is_suspect() => Priority::Suspect,
            () if self.attempt > 0 || (self.resumed && self.lengths.generated > 0) => Priority::Started,
            () if self.resumed => Priority::Resumed,
            () => Priority::New,
        };
        QueueEntry {
            priority,
            id: self.id,
            tenant: self.tenant,
            weight: if priority == Priority::New { self.weight } else { 0 },
        }
    }

    /// Counts tokens, unless their indices are not the next ones.
    pub fn advance(&mut self, generated: &[u32], now: Duration) -> bool {
        let expected = (self.lengths.generated..self.lengths.max_tokens).take(generated.len());
        if !generated.iter().map(|&index| u64::from(index)).eq(expected) {
            return false;
        }
        if !generated.is_empty() {
            self.pending_prefill = 0;
            self.first_token_at.get_or_insert(now);
        }
        self.lengths.generated += generated.len() as u64;
        self.generated_since_loss += generated.len() as u64;
        if self.generated_since_loss >= TOKENS_TO_CLEAR {
            (self.losses, self.lone_losses) = (0, 0);
        }
        true
    }

    /// Whether this attempt has decoded for `slice`, and for as long as its prefill took.
    pub fn has_decoded_for(&self, slice: Duration, now: Duration) -> bool {
        self.first_token_at.is_some_and(|first| now >= first + slice.max(first.saturating_sub(self.started_at)))
    }

    pub fn lose_worker(&mut self, alone: bool) {
        self.losses += 1;
        self.lone_losses = if alone { self.lone_losses + 1 } else { 0 };
        self.generated_since_loss = 0;
    }

    pub fn is_suspect(&self) -> bool {
        self.losses >= LOSSES_TO_SUSPECT
    }

    pub fn is_poison(&self, max_losses: u32) -> bool {
        self.losses >= max_losses && self.lone_losses >= LONE_LOSSES_TO_FAIL.min(max_losses)
    }
}
