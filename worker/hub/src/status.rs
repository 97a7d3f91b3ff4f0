//! Download status reporter: how far the search for a model has got, or why it is stuck.

use tokio::sync::watch;

use crate::Unavailable;

#[derive(Debug, Clone, Default)]
pub struct Status {
    /// `None` before the first step, and during a failure.
    pub step: Option<Step>,
    /// What holds the step up, such as a retry or another process's lock.
    pub delay: Option<String>,
    /// Why the last try failed. It stays set until bytes arrive again, so that the status does not flap.
    pub failure: Option<Unavailable>,
}

#[derive(Debug, Clone)]
pub struct Step {
    /// Such as "downloading OWNER/NAME".
    pub name: String,
    /// In bytes. `total` is 0 if the step's size is unknown.
    pub done: u64,
    pub total: u64,
}

/// Publishes nothing for a model that is ready at once.
#[derive(Default)]
pub struct StatusReporter(watch::Sender<Status>);

impl StatusReporter {
    pub fn subscribe(&self) -> watch::Receiver<Status> {
        self.0.subscribe()
    }

    /// Starts a step of unknown size, unless a failure is on show.
    pub(crate) fn begin(&self, name: String) {
        if !self.has_failed() {
            self.progress(Step { name, done: 0, total: 0 });
        }
    }

    /// Also clears any delay or failure.
    pub(crate) fn progress(&self, step: Step) {
        self.0.send_replace(Status { step: Some(step), ..Status::default() });
    }

    #[cfg(feature = "download")]
    pub(crate) fn delay(&self, reason: String) {
        if !self.has_failed() {
            self.0.send_modify(|status| status.delay = Some(reason));
        }
    }

    /// Whether a delay or a failure is on show.
    pub(crate) fn is_stalled(&self) -> bool {
        let status = self.0.borrow();
        status.step.is_none() || status.delay.is_some()
    }

    /// Also logs the failure, unless it repeats the last.
    pub(crate) fn fail(&self, failure: Unavailable) {
        if self.0.borrow().failure.as_ref().is_none_or(|last| last.reason != failure.reason) {
            tracing::error!("{}; {}", failure.reason, failure.remedy);
        }
        self.0.send_replace(Status { failure: Some(failure), ..Status::default() });
    }

    /// Clears a failure, as the worker is about to start.
    pub(crate) fn succeed(&self) {
        if self.has_failed() {
            self.progress(Step { name: "starting".into(), done: 0, total: 0 });
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.borrow().failure.is_some()
    }
}
