//! What goes into the core and what comes out. `P` is an update's content, which the core passes on unread.

use std::time::Duration;

/// Rises with time of arrival.
pub type RequestId = u64;
pub type WorkerId = u64;
/// Stands for one digest of model metadata. Workers with different metadata share nothing.
pub type ModelId = u64;
pub type TenantId = u64;

/// A request's size, in tokens.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lengths {
    pub prompt: u64,
    pub generated: u64,
    pub max_tokens: u64,
}

impl Lengths {
    pub fn known(&self) -> u64 {
        self.prompt + self.generated
    }

    pub fn longest(&self) -> u64 {
        self.prompt + self.max_tokens
    }
}

/// The hashes of a request's first page, of its first two, and so on.
#[derive(Debug, Clone, Default)]
pub struct Prefixes {
    pub page_tokens: u64,
    pub hashes: Vec<u64>,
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Condition {
    /// Not attached, but expected.
    #[default]
    Absent,
    Loading,
    Serving(Serving),
    /// A later stage of a group, which is ready for what the first passes on.
    LaterStage {
        degraded: bool,
        draining: bool,
    },
    Unavailable,
}

/// A worker's place among those that split a model by layers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StagePosition {
    pub group: String,
    /// Below `count`.
    pub index: usize,
    pub count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Serving {
    pub model: ModelId,
    pub capacity: Capacity,
    pub degraded: bool,
    pub draining: bool,
}

#[derive(Debug)]
pub enum Event<P> {
    Submit(Submission),
    Cancel(ModelId, RequestId),
    Worker(WorkerId, Condition),
    /// The place that a worker claims until it is next absent. It comes before its condition.
    ClaimStage(WorkerId, StagePosition),
    /// An absent worker is no longer expected.
    ForgetWorker(WorkerId),
    /// Whether other metadata has taken the model's name, so that no worker with this model's is expected.
    Replaced(ModelId, bool),
    /// The model has no workers and no requests.
    ForgetModel(ModelId),
    Report(Report<P>),
    /// The time since any fixed moment.
    Tick(Duration),
}

#[derive(Debug, Clone, Default)]
pub struct Submission {
    pub id: RequestId,
    pub model: ModelId,
    pub tenant: TenantId,
    pub lengths: Lengths,
    pub prefixes: Prefixes,
    /// The memory that it takes while it waits.
    pub bytes: usize,
    /// A scheduler has accepted it before.
    pub resumed: bool,
}

#[derive(Debug, Default)]
pub struct Report<P> {
    pub worker: WorkerId,
    pub last_change: u64,
    pub free_pages: u64,
    pub prefixes_added: Vec<u64>,
    pub prefixes_dropped: Vec<u64>,
    pub updates: Vec<Update<P>>,
}

#[derive(Debug)]
pub struct Update<P> {
    pub id: RequestId,
    pub attempt: u32,
    /// The indices of the tokens generated.
    pub generated: Vec<u32>,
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
    /// The request has left its worker, and waits again.
    Requeued(RequestId, Cause),
    Fail(RequestId, Failure),
    Change {
        worker: WorkerId,
        number: u64,
        change: Change,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Preempted,
    Lost,
    Drained,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Admit {
        id: RequestId,
        attempt: u32,
        rank: u64,
    },
    Cancel(RequestId),
    Preempt(RequestId),
    /// The token budget of chunked prefill.
    Budget(u32),
    Drain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    QueueFull,
    TooLong {
        limit: u64,
    },
    /// Every worker says that it cannot serve.
    Unavailable,
    /// The metadata that the request was made for has no worker left, and other metadata has its name.
    Replaced,
    /// No worker came back within the wait.
    TimedOut,
    LostWorkers(u32),
    /// A worker skipped or repeated a token, or generated too many.
    OutOfOrder,
}

/// A model's queue and batch sizes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub queued: usize,
    pub running: usize,
    /// The longest request that a worker takes, or the last such length while none takes any.
    pub max_model_len: u64,
}
