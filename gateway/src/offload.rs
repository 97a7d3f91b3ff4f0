//! Keeps long computations off the threads that carry other requests' tokens, and ends them with their callers.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use crate::error::{ApiError, Result};

thread_local! {
    /// The cancellation token of the work on this thread. The future that waits for the work owns what it points to.
    static CALLER: RefCell<Option<Weak<()>>> = const { RefCell::new(None) };
}

/// Runs `work` in place if it is small, or else on another thread.
pub async fn offload<T: Send + 'static>(large: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if !large {
        return Ok(work());
    }
    let waiting = Arc::new(());
    let caller = Arc::downgrade(&waiting);
    let task = tokio::task::spawn_blocking(move || {
        CALLER.set(Some(caller));
        let outcome = work();
        CALLER.set(None);
        outcome
    });
    task.await.map_err(|_| ApiError::Internal("the gateway failed while processing text".into()))
}

/// Fails once nobody waits for the work on this thread. Long loops call it.
pub fn check_cancelled() -> Result<()> {
    let cancelled = CALLER.with_borrow(|caller| caller.as_ref().is_some_and(|caller| caller.strong_count() == 0));
    if cancelled { Err(ApiError::Internal("the client hung up".into())) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn work_is_cancelled_when_its_caller_is_dropped() {
        let ((started, has_started), (ended, has_ended)) = (oneshot::channel(), oneshot::channel());
        let caller = tokio::spawn(offload(true, || {
            started.send(check_cancelled().is_ok()).unwrap();
            while check_cancelled().is_ok() {
                std::thread::yield_now();
            }
            ended.send(()).unwrap();
        }));
        assert!(has_started.await.unwrap());
        caller.abort();
        has_ended.await.unwrap();
    }
}
