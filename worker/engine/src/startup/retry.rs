//! Why a worker is not serving, and when it starts again.

use std::time::{Duration, Instant};

use spillway_ir::Error;

use crate::status::Status;
use crate::weights::FileStamps;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    pub retry: Retry,
}

#[derive(Debug)]
pub enum Retry {
    /// The weights have changed on disk, so the new ones are loaded. The worker counts as loading meanwhile.
    Reload,
    /// The cause may pass, as a missing file, taken memory or an absent device does.
    Backoff,
    /// It took a whole load to find the weights unsound, so only other files are worth another.
    OnceReplaced(FileStamps),
    /// The device loads the model and then keeps failing, so it gets the longest pause at once.
    AfterRest,
}

impl Failure {
    /// Sets the status at once, so that the scheduler hears it before the worker's stream ends.
    pub fn reload(error: Error, status: &Status) -> Self {
        status.loading("reloading", 0, 0);
        Self { error, retry: Retry::Reload }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry: Retry::Backoff }
    }
}

/// Exponential backoff between a worker's starts.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// Publishes the failure and waits for the next attempt. `is_running` is called throughout, and the result is false
    /// as soon as that is.
    pub fn wait(&mut self, failure: Failure, status: &Status, mut is_running: impl FnMut() -> bool) -> bool {
        let Failure { error, retry } = failure;
        self.0 = match retry {
            Retry::Backoff if status.is_retrying() => (2 * self.0).clamp(FIRST_BACKOFF, MAX_BACKOFF),
            Retry::AfterRest => MAX_BACKOFF,
            _ => FIRST_BACKOFF,
        };
        match (&retry, error) {
            (Retry::Reload, Error::Unavailable { reason, .. }) => tracing::warn!("{reason}, so it is loaded again"),
            (_, error) => status.failed(error),
        }
        loop {
            let until = Instant::now() + self.0;
            while Instant::now() < until {
                if !is_running() {
                    return false;
                }
                std::thread::sleep(TICK);
            }
            if !matches!(&retry, Retry::OnceReplaced(snapshot) if snapshot.replaced().is_none()) {
                return true;
            }
        }
    }
}
