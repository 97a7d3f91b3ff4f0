//! One model's requests: those that hold a lease on it, and those that wait for one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::policy::{Phase, Standing, Time};
use crate::error::{ApiError, Result};

/// After a load that failed, requests are refused for this long, doubling, since each try may evict other models.
const FIRST_BACKOFF: Duration = Duration::from_secs(4);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

#[derive(Default)]
struct Usage {
    leases: AtomicUsize,
    last_used_ms: AtomicU64,
}

impl Usage {
    fn touch(&self) {
        self.last_used_ms.store(now().as_millis() as u64, SeqCst);
    }
}

/// Keeps a model loaded.
pub struct Lease(Arc<Usage>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.touch();
        self.0.leases.fetch_sub(1, SeqCst);
    }
}

pub struct Failure {
    pub reason: String,
    pub remedy: String,
    retry_at: Time,
}

#[derive(Default)]
pub struct Slot {
    pub phase: Phase,
    pub load_began: Time,
    pub in_the_way: Vec<String>,
    /// Those who asked for it to be unloaded, and learn that it is as these are dropped.
    pub unloads: Vec<oneshot::Sender<()>>,
    /// Of its last load.
    pub failure: Option<Failure>,
    pub has_served: bool,
    backoff: Duration,
    opened: Time,
    load_time: Duration,
    usage: Arc<Usage>,
    waiters: VecDeque<(Time, oneshot::Sender<Result<Lease>>)>,
}

impl Slot {
    pub fn lease(&self) -> Lease {
        self.usage.leases.fetch_add(1, SeqCst);
        Lease(self.usage.clone())
    }

    /// Queues a request, which dropping the receiver takes back.
    pub fn wait(&mut self, name: &str, max_waiting: usize) -> Result<oneshot::Receiver<Result<Lease>>> {
        if let Some(failure) = self.failure.as_ref().filter(|failure| now() < failure.retry_at) {
            return Err(failure.error(name));
        }
        if self.waiters.len() >= max_waiting {
            return Err(ApiError::QueueFull);
        }
        let (sender, receiver) = oneshot::channel();
        self.waiters.push_back((now(), sender));
        Ok(receiver)
    }

    pub fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub fn running(&self) -> usize {
        self.usage.leases.load(SeqCst)
    }

    pub fn idle_for(&self) -> Duration {
        now().saturating_sub(self.last_used(now()))
    }

    fn last_used(&self, now: Time) -> Time {
        if self.running() > 0 { now } else { Duration::from_millis(self.usage.last_used_ms.load(SeqCst)) }
    }

    /// As it opens, every waiting request gets its lease at once, so that no eviction can come first.
    pub fn enter(&mut self, phase: Phase) {
        match (std::mem::replace(&mut self.phase, phase), phase) {
            (Phase::Loading, Phase::Open) => {
                (self.opened, self.load_time) = (now(), now() - self.load_began);
                (self.failure, self.backoff, self.has_served) = (None, Duration::ZERO, true);
                self.usage.touch();
            }
            (_, Phase::Loading) => self.load_began = now(),
            (_, Phase::Unloaded) => self.unloads.clear(),
            _ => {}
        }
        if phase == Phase::Open {
            for (_, waiter) in std::mem::take(&mut self.waiters) {
                drop(waiter.send(Ok(self.lease())));
            }
        }
    }

    /// Refuses the waiting requests. A try that started no worker has cost nothing, and may be repeated at once.
    pub fn fail(&mut self, name: &str, reason: String, remedy: String) {
        if self.phase == Phase::Loading {
            self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
        }
        let pause = if self.phase == Phase::Loading { self.backoff } else { Duration::ZERO };
        let failure = self.failure.insert(Failure { reason, remedy, retry_at: now() + pause });
        for (_, waiter) in self.waiters.drain(..) {
            drop(waiter.send(Err(failure.error(name))));
        }
    }

    /// Also forgets the requests that have hung up. The caller fills in what depends on the offer.
    pub fn standing(&mut self, now: Time) -> Standing {
        self.waiters.retain(|(_, waiter)| !waiter.is_closed());
        Standing {
            phase: self.phase,
            running: self.running(),
            wanted_since: self.waiters.front().map(|&(since, _)| since),
            last_used: self.last_used(now),
            opened: self.opened,
            load_time: self.load_time,
            is_asked_to_unload: !self.unloads.is_empty(),
            ..Standing::default()
        }
    }
}

impl Failure {
    fn error(&self, name: &str) -> ApiError {
        ApiError::unavailable(format!("`{name}` cannot be loaded: {}", self.reason), &self.remedy)
    }
}
