//! Keeps long computations off the threads that carry other requests' tokens.

use std::num::NonZero;
use std::sync::LazyLock;

use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};

static CORES: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get)));

/// Runs `work` in place if it is small, or else on another thread, with no more at once than there are cores.
pub async fn offload<T: Send + 'static>(large: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if !large {
        return Ok(work());
    }
    let core = CORES.acquire().await;
    let task = tokio::task::spawn_blocking(move || {
        // The thread works on after a client hangs up, so it is the one to hold the core.
        let _core = core;
        work()
    });
    task.await.map_err(|_| ApiError::Internal("the gateway failed while processing text".into()))
}
