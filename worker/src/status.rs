//! What the worker says of itself. The device thread writes it, and the link and the health service read it.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use spillway_backend::Error;
use spillway_kernels::Selection;
use spillway_proto::{CardChunk, Discord, Health, Kernel, LoadProgress, ModelCard, RejectedKernel, WorkerStatus};
use spillway_telemetry::metric;
use tokio::sync::watch;

use crate::meter;

#[derive(Clone)]
pub struct Status {
    status: watch::Sender<WorkerStatus>,
    card: Arc<OnceLock<Vec<CardChunk>>>,
    /// How the stages of its group last differed.
    discord: Arc<Mutex<Option<String>>>,
}

impl Status {
    pub fn new(id: String, device: String) -> Self {
        let status = WorkerStatus { id, pid: std::process::id(), device, ..Default::default() };
        let this = Self { status: watch::Sender::new(status), card: Arc::default(), discord: Arc::default() };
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
            meter::health(status.health());
            *status != before
        });
    }

    /// Adds and logs those that are new.
    pub fn warn(&self, warnings: &[String]) {
        for warning in warnings {
            if !self.status.borrow().warnings.contains(warning) {
                tracing::warn!("{warning}");
                self.edit(|status| status.warnings.push(warning.clone()));
            }
        }
    }

    pub fn set_card(&self, card: &ModelCard) {
        self.card.get_or_init(|| card.chunks());
    }

    /// Empty until the checkpoint has been read.
    pub fn card(&self) -> &[CardChunk] {
        self.card.get().map_or(&[], Vec::as_slice)
    }

    pub fn loading(&self, stage: &str, done: u64, total: u64) {
        self.edit(|status| {
            status.set_health(Health::Loading);
            status.progress = Some(LoadProgress { stage: stage.into(), done, total });
            (status.reason, status.remedy) = Default::default();
        });
    }

    /// Loading, and held up for a reason.
    pub fn waiting(&self, stage: &str, reason: &str, remedy: &str) {
        self.edit(|status| {
            status.set_health(Health::Loading);
            status.progress = Some(LoadProgress { stage: stage.into(), done: 0, total: 0 });
            (status.reason, status.remedy) = (reason.into(), remedy.into());
        });
    }

    pub fn kernels(&self, selection: &Selection) {
        let kernels = selection.kernels.iter().map(|kernel| {
            let rejected =
                kernel.rejected.iter().map(|r| RejectedKernel { name: r.name.clone(), reason: r.reason.clone() });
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
        self.settle(
            if degraded.is_empty() { Health::Ok } else { Health::Degraded },
            degraded.join("; "),
            String::new(),
        );
    }

    pub fn unavailable(&self, error: Error) {
        let (reason, remedy) = match error {
            Error::Unavailable { reason, remedy } => (reason, remedy),
            other => (other.to_string(), "restart the worker, or choose another --device".into()),
        };
        let is_known = |now: &WorkerStatus| now.health() == Health::Unavailable && now.reason == reason;
        if !is_known(&self.status.borrow()) {
            tracing::error!("unavailable: {reason}; {remedy}");
        }
        self.settle(Health::Unavailable, reason, remedy);
    }

    /// Unavailable until a stage of its group is replaced.
    pub fn differs(&self, Discord { reason, remedy }: Discord) {
        *self.discord.lock().unwrap_or_else(PoisonError::into_inner) = Some(reason.clone());
        self.unavailable(Error::Unavailable { reason, remedy });
    }

    /// Whether a reason is that of [`Self::differs`].
    pub fn is_discord(&self, reason: &str) -> bool {
        self.discord.lock().unwrap_or_else(PoisonError::into_inner).as_deref() == Some(reason)
    }

    fn settle(&self, health: Health, reason: String, remedy: String) {
        self.edit(|status| {
            status.set_health(health);
            (status.reason, status.remedy, status.progress) = (reason, remedy, None);
        });
    }
}
