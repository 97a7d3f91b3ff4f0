//! What the worker says of itself. The device thread writes it, and the link and the health service read it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use regex::Regex;
use spillway_ir::Error;
use spillway_kernels::Selection;
use spillway_proto::{
    ConfigMismatch, Health, Kernel, LoadProgress, MetadataChunk, ModelMetadata, RejectedKernel, WorkerStatus,
};
use spillway_telemetry::metric;
use tokio::sync::watch;

use crate::worker_metrics;

/// How long a failure that recurs keeps its first figures, such as the memory that was free.
const REASON_REFRESH: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Status {
    status: watch::Sender<WorkerStatus>,
    metadata: Arc<Mutex<Arc<[MetadataChunk]>>>,
    attempts: Arc<Mutex<Attempts>>,
    /// The latest warning of each kind.
    recurring: Arc<Mutex<HashMap<Recurring, String>>>,
}

/// Kinds of warning of which only the latest is shown.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Recurring {
    Reload,
    NotFinite,
    PrefixDisk,
}

/// What the starts since the worker last served have done. A retry shows only once it does something new, so that
/// health does not flap and the log does not repeat itself.
#[derive(Default)]
struct Attempts {
    phases: HashSet<String>,
    warnings: HashSet<String>,
    /// When the failure was published that still stands.
    failed_at: Option<Instant>,
}

/// A message without the sizes in it, which differ each time that one cause recurs.
pub fn without_sizes(message: &str) -> String {
    static SIZE: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9.]+ (bytes|[KMG]iB)").expect("it is valid"));
    SIZE.replace_all(message, "").into()
}

impl Status {
    pub fn new(id: String, device: String) -> Self {
        let status = WorkerStatus { id, pid: std::process::id(), device, ..Default::default() };
        let this = Self {
            status: watch::Sender::new(status),
            metadata: Arc::default(),
            attempts: Arc::default(),
            recurring: Arc::default(),
        };
        this.loading("starting", 0, 0);
        this
    }

    pub fn watch(&self) -> watch::Receiver<WorkerStatus> {
        self.status.subscribe()
    }

    /// Wakes readers only if something changed.
    pub fn edit(&self, edit: impl FnOnce(&mut WorkerStatus)) {
        self.status.send_if_modified(|status| {
            let before = status.clone();
            edit(status);
            worker_metrics::health(status.health());
            *status != before
        });
    }

    /// Adds and logs those that are new.
    pub fn warn(&self, warnings: &[String]) {
        for warning in warnings {
            if !self.status.borrow().warnings.contains(warning) {
                if self.attempts().warnings.insert(without_sizes(warning)) {
                    tracing::warn!("{warning}");
                }
                self.edit(|status| status.warnings.push(warning.clone()));
            }
        }
    }

    /// Adds a warning, in place of the last of its kind.
    pub fn warn_again(&self, kind: Recurring, warning: String) {
        let last = self.recurring.lock().unwrap_or_else(PoisonError::into_inner).insert(kind, warning.clone());
        self.edit(|status| {
            status.warnings.retain(|shown| Some(shown) != last.as_ref());
            status.warnings.push(warning);
        });
    }

    /// The worker must not be serving, as a stream to the scheduler carries one model's metadata.
    pub fn set_metadata(&self, metadata: &ModelMetadata) {
        let chunks = metadata.chunks().into();
        *self.metadata.lock().unwrap_or_else(PoisonError::into_inner) = chunks;
    }

    /// Empty until a model has been loaded.
    pub fn metadata(&self) -> Arc<[MetadataChunk]> {
        self.metadata.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn loading(&self, stage: &str, done: u64, total: u64) {
        self.advance(LoadProgress { stage: stage.into(), done, total, waits_for_group: false }, "", "");
    }

    /// Reports a stage of loading, at most once for each percent.
    pub fn progress<'a>(&'a self, stage: &'a str) -> impl Fn(u64, u64) + Sync + 'a {
        let shown = AtomicU64::new(0);
        move |done, total| {
            let percent = done * 100 / total.max(1);
            if shown.fetch_max(percent + 1, Relaxed) <= percent {
                self.loading(stage, done, total);
            }
        }
    }

    /// Loading, with nothing to do until the other stages are ready. `reason` is empty unless it is known.
    pub fn waiting(&self, stage: &str, reason: &str, remedy: &str) {
        self.advance(LoadProgress { stage: stage.into(), done: 0, total: 0, waits_for_group: true }, reason, remedy);
    }

    fn advance(&self, progress: LoadProgress, reason: &str, remedy: &str) {
        let mut attempts = self.attempts();
        if attempts.phases.insert(progress.stage.clone()) {
            attempts.failed_at = None;
        }
        if attempts.failed_at.is_none() {
            self.set(Health::Loading, Some(progress), reason.into(), remedy.into(), false);
        }
    }

    pub fn kernels(&self, selection: &Selection) {
        let kernels = selection.kernels.iter().map(|kernel| {
            let rejected = kernel.rejected.iter().map(|r| RejectedKernel {
                name: r.name.clone(),
                reason: r.reason.to_string(),
                harmless: !r.degrades,
            });
            Kernel {
                op: kernel.key.op.into(),
                format: kernel.key.format.clone(),
                chosen: kernel.chosen.clone(),
                rejected: rejected.collect(),
            }
        });
        self.edit(|status| status.kernels = kernels.collect());
        let fallbacks = selection.kernels.iter().filter(|kernel| kernel.rejected.iter().any(|loser| loser.degrades));
        metrics::gauge!(metric::KERNEL_FALLBACKS).set(fallbacks.count() as f64);
    }

    /// OK if there are no reasons to be degraded.
    pub fn serving(&self, degraded: &[String]) {
        *self.attempts() = Attempts::default();
        let health = if degraded.is_empty() { Health::Ok } else { Health::Degraded };
        self.set(health, None, degraded.join("; "), String::new(), false);
    }

    pub fn unavailable(&self, error: Error) {
        self.refuse(error, false);
    }

    /// Unavailable until a stage of its group is replaced.
    pub fn differs(&self, ConfigMismatch { reason, remedy }: ConfigMismatch) {
        self.refuse(Error::Unavailable { reason, remedy }, true);
    }

    /// Unavailable until a later start gets further than any so far.
    pub fn failed(&self, error: Error) {
        let is_recent = self.attempts().failed_at.is_some_and(|at| at.elapsed() < REASON_REFRESH);
        let (reason, remedy) = explain(error);
        if !is_recent || without_sizes(&self.status.borrow().reason) != without_sizes(&reason) {
            self.unavailable(Error::Unavailable { reason, remedy });
            self.attempts().failed_at = Some(Instant::now());
        }
    }

    /// Whether this start has only repeated one that [failed](Self::failed).
    pub fn is_retrying(&self) -> bool {
        self.attempts().failed_at.is_some()
    }

    fn refuse(&self, error: Error, differs: bool) {
        let (reason, remedy) = explain(error);
        let is_known = |now: &WorkerStatus| now.health() == Health::Unavailable && now.reason == reason;
        if !is_known(&self.status.borrow()) {
            tracing::error!("unavailable: {reason}; {remedy}");
        }
        self.attempts().failed_at = None;
        self.set(Health::Unavailable, None, reason, remedy, differs);
    }

    fn set(&self, health: Health, progress: Option<LoadProgress>, reason: String, remedy: String, differs: bool) {
        self.edit(|status| {
            status.set_health(health);
            (status.reason, status.remedy, status.progress) = (reason, remedy, progress);
            if let Some(stage) = &mut status.stage {
                stage.differs = differs;
            }
        });
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn explain(error: Error) -> (String, String) {
    match error {
        Error::Unavailable { reason, remedy } => (reason, remedy),
        other => (other.to_string(), "restart the worker, or choose another --device".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_shows_only_once_it_gets_further_or_fails_for_another_cause() {
        let status = Status::new("w".into(), "cpu".into());
        let mut watch = status.watch();
        let mut attempt = |reason: &str| {
            watch.mark_unchanged();
            status.loading("planning", 0, 0);
            status.failed(Error::unavailable(reason, ""));
            watch.has_changed().unwrap()
        };
        let reasons = ["only 1.50 GiB is free", "only 900.0 MiB is free", "shard 1 is missing", "shard 2 is missing"];
        assert_eq!(reasons.map(&mut attempt), [true, false, true, true]);
        status.loading("loading weights", 0, 0);
        assert_eq!(status.watch().borrow().health(), Health::Loading);
    }
}
