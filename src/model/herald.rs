//! Stands in for a worker whose model is still downloading, so that `/health` shows how far that has got.

use std::time::Duration;

use spillway_proto::{
    Health, LoadProgress, WorkerMessage, WorkerStatus, worker_link_client::WorkerLinkClient, worker_message::Kind,
};
use tokio::{sync::watch, time::sleep};
use tokio_stream::{StreamExt, wrappers::WatchStream};

use super::Waiting;

const RETRY: Duration = Duration::from_millis(500);

/// Tells the scheduler all that is sent. Each stream lasts until the worker itself attaches and so replaces it.
pub fn start(waiting: Vec<Waiting>, stage: String) -> watch::Sender<LoadProgress> {
    let progress = watch::Sender::new(LoadProgress { stage, ..Default::default() });
    for worker in waiting {
        tokio::spawn(stand_in(worker, progress.subscribe()));
    }
    progress
}

async fn stand_in((channel, status): Waiting, progress: watch::Receiver<LoadProgress>) {
    let mut client = WorkerLinkClient::new(channel);
    while progress.has_changed().is_ok() {
        let status = status.clone();
        let message = move |progress: LoadProgress| {
            let (health, reason) = (Health::Loading.into(), progress.stage.clone());
            let status = WorkerStatus { health, reason, progress: Some(progress), ..status.clone() };
            WorkerMessage { kind: Some(Kind::Status(status)) }
        };
        let messages = WatchStream::new(progress.clone()).map(message).chain(tokio_stream::pending());
        if let Ok(mut changes) = client.attach(messages).await {
            while let Ok(Some(_)) = changes.get_mut().message().await {}
        }
        sleep(RETRY).await;
    }
}
