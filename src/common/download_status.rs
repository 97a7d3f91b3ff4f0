//! Attaches a placeholder for each worker whose model is not here yet, so that `/health` shows the download.

use std::time::Duration;

use spillway_hub::{Status, StatusReporter, Step, Unavailable};
use spillway_proto::{
    Health, LoadProgress, SecureChannel, WorkerMessage, WorkerStatus, worker_link_client::WorkerLinkClient,
    worker_message::Kind,
};
use spillway_worker::DeviceSpec;
use tokio::{sync::watch, time::sleep};
use tokio_stream::{StreamExt, wrappers::WatchStream};

use crate::args;

const RETRY: Duration = Duration::from_millis(500);

/// The channel to a worker's scheduler, and its [`placeholder`].
pub type WaitingWorker = (SecureChannel, WorkerStatus);

/// What the scheduler hears of a worker until it runs.
pub fn placeholder(id: &str, device: DeviceSpec, place: Option<&args::StagePosition>, stages: usize) -> WorkerStatus {
    let stage = place.cloned().map(|(group, index)| spillway_proto::Stage {
        group,
        index: index as u32,
        count: stages as u32,
        ..Default::default()
    });
    WorkerStatus { id: id.into(), device: device.to_string(), stage, ..Default::default() }
}

/// Nothing attaches before the first report. Each stream then lasts until the worker itself attaches and replaces it.
pub fn report_for(workers: Vec<WaitingWorker>) -> StatusReporter {
    let reporter = StatusReporter::default();
    for worker in workers {
        tokio::spawn(forward(worker, reporter.subscribe()));
    }
    reporter
}

async fn forward((channel, worker): WaitingWorker, mut status: watch::Receiver<Status>) {
    let _ = status.changed().await;
    let mut client = WorkerLinkClient::new(channel);
    while status.has_changed().is_ok() {
        let worker = worker.clone();
        let message = move |status| WorkerMessage { kind: Some(Kind::Status(worker_status(worker.clone(), status))) };
        let messages = WatchStream::new(status.clone()).map(message).chain(tokio_stream::pending());
        if let Ok(mut changes) = client.attach(messages).await {
            while let Ok(Some(_)) = changes.get_mut().message().await {}
        }
        sleep(RETRY).await;
    }
}

fn worker_status(worker: WorkerStatus, Status { step, delay, failure }: Status) -> WorkerStatus {
    if let Some(Unavailable { reason, remedy, .. }) = failure {
        return WorkerStatus { health: Health::Unavailable.into(), reason, remedy, ..worker };
    }
    let reason = delay.or_else(|| Some(step.as_ref()?.name.clone())).unwrap_or_default();
    let progress =
        step.map(|Step { name, done, total }| LoadProgress { stage: name, done, total, ..Default::default() });
    WorkerStatus { health: Health::Loading.into(), reason, progress, ..worker }
}
