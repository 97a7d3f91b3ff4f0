//! The scheduler's limits and timeouts.

use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Config {
    /// The most new requests that wait for a worker of one model. One more is refused, unless its tenant has less than
    /// an equal share of them.
    pub max_queued_requests: usize,
    /// Chunked prefill: the most prompt tokens in a step of any worker. With `None`, each takes as many as it can.
    pub max_prefill_tokens: Option<u32>,
    /// How long an accepted request waits while no worker could serve it, and how long a lost worker is expected back.
    pub worker_wait: Duration,
    /// A request fails as poison once this many workers in a row were lost before it got anywhere, the last two with nothing else
    /// to run.
    pub max_lost_workers: u32,
    /// How long the scheduler goes on after `shutdown` while it has requests. The rest move to the next scheduler.
    pub drain_timeout: Duration,
    /// Ids of workers that count as missing whenever they are not attached.
    pub expected_workers: Vec<String>,
    /// What callers must show, for all but health and reflection.
    pub security: spillway_proto::Security,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_queued_requests: 1024,
            max_prefill_tokens: None,
            worker_wait: Duration::from_secs(120),
            max_lost_workers: 3,
            drain_timeout: Duration::from_secs(5),
            expected_workers: Vec::new(),
            security: Default::default(),
        }
    }
}
