//! What goes into the core and what comes out. `P` is an update's content, which the core passes on unread.

use std::time::Duration;

/// Rises with time of arrival, and so doubles as the rank: the oldest request is admitted first and evicted last.
pub type RequestId = u64;
pub type WorkerId = u64;

/// A request's size, in tokens.
#[derive(Debug, Clone, Copy)]
pub struct Lengths {
    pub prompt: u64,
    pub generated: u64,
    pub max_tokens: u64,
}

impl Lengths {
    pub fn longest(&self) -> u64 {
        self.prompt + self.max_tokens
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub pages: u64,
    /// At least 1.
    pub page_tokens: u64,
    pub max_running: usize,
    pub max_prefill_tokens: u32,
    pub max_model_len: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    /// Not attached, but expected.
    Absent,
    Loading,
    Serving {
        capacity: Capacity,
        degraded: bool,
        draining: bool,
    },
    Unavailable,
}

#[derive(Debug)]
pub enum Event<P> {
    /// `resumed` says that an earlier scheduler accepted the request.
    Submit {
        id: RequestId,
        lengths: Lengths,
        resumed: bool,
    },
    Cancel(RequestId),
    Worker(WorkerId, Condition),
    /// An absent worker is no longer expected.
    Forget(WorkerId),
    Report {
        worker: WorkerId,
        last_change: u64,
        free_pages: u64,
        updates: Vec<Update<P>>,
    },
    /// The time since any fixed moment.
    Tick(Duration),
}

#[derive(Debug)]
pub struct Update<P> {
    pub id: RequestId,
    pub attempt: u32,
    /// The indices of the tokens drawn.
    pub drawn: Vec<u32>,
    pub outcome: Outcome,
    pub content: P,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Running,
    Preempted,
    Ended,
}

#[derive(Debug, PartialEq)]
pub enum Command<P> {
    /// Tells the gateway that its request is queued.
    Accept(RequestId),
    /// Passes an update to the gateway. If `last`, it ends the request.
    Deliver {
        id: RequestId,
        content: P,
        last: bool,
    },
    Fail(RequestId, Failure),
    Change {
        worker: WorkerId,
        number: u64,
        change: Change,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Admit { id: RequestId, attempt: u32 },
    Cancel(RequestId),
    Budget(u32),
    Drain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    QueueFull,
    TooLong {
        limit: u64,
    },
    /// No worker serves now.
    Unavailable,
    /// No worker came back within the wait.
    TimedOut,
    LostWorkers(u32),
    /// A worker skipped or repeated a token, or drew too many.
    OutOfOrder,
}
