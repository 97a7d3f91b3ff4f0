use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Config {
    /// The most requests that wait for a worker. One more is refused.
    pub max_queued_requests: usize,
    /// The most prompt tokens in a step of any worker. With `None`, each takes as many as it can.
    pub max_prefill_tokens: Option<u32>,
    /// How long an accepted request waits while no worker could serve it, and how long a lost worker is expected back.
    pub worker_wait: Duration,
    /// A request fails once this many workers were lost while they ran it, as it may be what kills them.
    pub max_lost_workers: u32,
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
            expected_workers: Vec::new(),
            security: Default::default(),
        }
    }
}
