//! Stands in for a worker whose model is not here yet, so that `/health` shows how far that has got, or why not.

use std::{cell::RefCell, time::Duration};

use spillway_proto::{
    Health, LoadProgress, WorkerMessage, WorkerStatus, worker_link_client::WorkerLinkClient, worker_message::Kind,
};
use tokio::{sync::watch, time::sleep};
use tokio_stream::{StreamExt, wrappers::WatchStream};

use super::{Unavailable, Waiting};

const RETRY: Duration = Duration::from_millis(500);

/// Says nothing until it has news. Each stream then lasts until the worker itself attaches and so replaces it.
#[derive(Default)]
pub struct Herald {
    unattached: RefCell<Vec<Waiting>>,
    status: watch::Sender<WorkerStatus>,
}

impl Herald {
    pub fn new(waiting: Vec<Waiting>) -> Self {
        Self { unattached: waiting.into(), ..Self::default() }
    }

    /// Says what is being done. A failure stays on show instead, so that the status does not flap with each new try.
    pub fn stage(&self, stage: String) {
        if self.status.borrow().health() != Health::Unavailable {
            self.progress(LoadProgress { stage, ..Default::default() });
        }
    }

    pub fn progress(&self, progress: LoadProgress) {
        let (health, reason) = (Health::Loading.into(), progress.stage.clone());
        self.send(WorkerStatus { health, reason, progress: Some(progress), ..Default::default() });
    }

    /// Says what holds the stage up, until it next advances.
    #[cfg(feature = "download")]
    pub fn delay(&self, reason: String) {
        let status = self.status.borrow().clone();
        if status.health() != Health::Unavailable {
            self.send(WorkerStatus { health: Health::Loading.into(), reason, ..status });
        }
    }

    /// Whether a delay or a failure is on show.
    #[cfg(feature = "download")]
    pub fn is_held_up(&self) -> bool {
        let status = self.status.borrow();
        status.progress.as_ref().is_none_or(|progress| progress.stage != status.reason)
    }

    /// Also logs a reason that is new.
    pub fn fail(&self, Unavailable { reason, remedy, .. }: Unavailable) {
        if self.status.borrow().reason != reason {
            tracing::error!("{reason}; {remedy}");
        }
        self.send(WorkerStatus { health: Health::Unavailable.into(), reason, remedy, ..Default::default() });
    }

    /// Takes back a failure, as the worker is about to start.
    pub fn succeed(&self) {
        if self.status.borrow().health() == Health::Unavailable {
            self.progress(LoadProgress { stage: "starting".into(), ..Default::default() });
        }
    }

    fn send(&self, status: WorkerStatus) {
        self.status.send_replace(status);
        for worker in self.unattached.take() {
            tokio::spawn(stand_in(worker, self.status.subscribe()));
        }
    }
}

async fn stand_in((channel, worker): Waiting, status: watch::Receiver<WorkerStatus>) {
    let mut client = WorkerLinkClient::new(channel);
    while status.has_changed().is_ok() {
        let worker = worker.clone();
        let message = move |WorkerStatus { health, reason, remedy, progress, .. }| WorkerMessage {
            kind: Some(Kind::Status(WorkerStatus { health, reason, remedy, progress, ..worker.clone() })),
        };
        let messages = WatchStream::new(status.clone()).map(message).chain(tokio_stream::pending());
        if let Ok(mut changes) = client.attach(messages).await {
            while let Ok(Some(_)) = changes.get_mut().message().await {}
        }
        sleep(RETRY).await;
    }
}
