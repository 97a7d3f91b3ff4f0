//! Per-key quotas for preparing requests, which share tokenizing fairly.
//!
//! Keys never queue behind each other: each has its own permits and threads, and the operating system shares the cores
//! among those threads.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use crate::error::{ApiError, Result};
use crate::offload::offload;

/// Requests that wait to be tokenized.
const MAX_PREPARING: usize = 1024;
const MAX_THREADS: usize = 16;
/// Larger bodies are prepared one at a time, as each takes tens of times its size in memory.
const LARGE_BODY_BYTES: usize = 1 << 20;
/// Bytes of all the bodies that are being received or prepared. One key may take half.
pub const MAX_UPLOAD_BYTES: usize = 256 << 20;

pub struct Quota {
    permits: Semaphore,
    threads: Semaphore,
    large_bodies: Semaphore,
    pub upload_bytes: Semaphore,
}

/// A request's slot among those of its key that are being prepared.
pub struct Permit {
    quota: &'static Quota,
    _permit: SemaphorePermit<'static>,
    large_body: Option<Arc<SemaphorePermit<'static>>>,
    /// Kept from one piece of work to the next, so that bodies queue as bytes and not in their larger, parsed form.
    thread: OnceCell<Arc<Option<SemaphorePermit<'static>>>>,
}

impl Quota {
    /// There are no more tenants than configured keys, so a quota is never freed.
    pub fn of(tenant: &str) -> &'static Self {
        static QUOTAS: Mutex<BTreeMap<String, &'static Quota>> = Mutex::new(BTreeMap::new());
        let mut quotas = QUOTAS.lock().unwrap_or_else(PoisonError::into_inner);
        quotas.entry(tenant.into()).or_insert_with(|| {
            let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
            Box::leak(Box::new(Self {
                permits: Semaphore::new(MAX_PREPARING),
                // At least two, so that a large body leaves one to the others.
                threads: Semaphore::new(cores.clamp(2, MAX_THREADS)),
                large_bodies: Semaphore::new(1),
                upload_bytes: Semaphore::new(MAX_UPLOAD_BYTES / if tenant.is_empty() { 1 } else { 2 }),
            }))
        })
    }

    pub async fn admit(&'static self, body_bytes: usize) -> Result<Permit> {
        let permit = self.permits.try_acquire().map_err(|_| ApiError::QueueFull)?;
        let large_body = if body_bytes > LARGE_BODY_BYTES { self.large_bodies.acquire().await.ok() } else { None };
        Ok(Permit { quota: self, _permit: permit, large_body: large_body.map(Arc::new), thread: OnceCell::new() })
    }
}

impl Permit {
    /// Runs `work` on one of the key's threads if it is `slow`, or else in place.
    pub async fn run<T: Send + 'static>(&self, slow: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let acquire = || async { Arc::new(self.quota.threads.acquire().await.ok()) };
        let thread = if slow { Some(self.thread.get_or_init(acquire).await.clone()) } else { None };
        // The thread takes a moment to see that a client has hung up, so it is the one to hold these.
        let permits = (thread, self.large_body.clone());
        offload(slow, move || {
            let _permits = permits;
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_that_has_taken_all_it_may_holds_up_no_other() {
        let (greedy, other) = (Quota::of("greedy"), Quota::of("other"));
        let mut permits = vec![greedy.admit(usize::MAX).await.unwrap()];
        assert!(greedy.admit(usize::MAX).now_or_never().is_none());
        while let Ok(permit) = greedy.admit(0).await {
            permits.push(permit);
        }
        assert_eq!(permits.len(), MAX_PREPARING);
        let _threads = greedy.threads.try_acquire_many(greedy.threads.available_permits() as u32).unwrap();
        assert_eq!(other.admit(usize::MAX).await.unwrap().run(true, || 7).await.unwrap(), 7);
    }
}
