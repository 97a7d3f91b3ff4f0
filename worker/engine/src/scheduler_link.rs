//! Keeps one stream to the scheduler, dialling again whenever it ends.

use std::time::{Duration, Instant};

use spillway_proto::worker_link_client::WorkerLinkClient;
use spillway_proto::worker_message::Kind;
use spillway_proto::{
    Change, GroupError, Health, IF_VACANT, MAX_MESSAGE_BYTES, Refusal, SecureChannel, WorkerMessage, WorkerStatus,
    change,
};
use tokio::sync::mpsc::{self, Sender};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, metadata::MetadataValue};

use crate::pipeline::{Address, Addresses};
use crate::serve::Session;
use crate::status::Status;

/// Messages that may wait in each direction. A scheduler that falls further behind stalls the step loop.
const QUEUE: usize = 256;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const MAX_RETRY: Duration = Duration::from_millis(500);
/// How long the scheduler gets to read the last reports of a stream.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

type LinkError = Box<dyn std::error::Error + Send + Sync>;
type ViewSender = tokio::sync::watch::Sender<SchedulerView>;
type Peers = tokio::sync::watch::Sender<Addresses>;

/// What keeps the worker from serving, by the scheduler's word.
#[derive(Default)]
pub struct SchedulerView {
    /// Set from when it refuses this worker's credentials, or gives its id to another, until it takes it back.
    pub refusal: Option<Refusal>,
    pub group_error: Option<GroupError>,
    /// No first stage will call this one: its group has none, or it cannot have its place.
    pub lacks_first_stage: bool,
}

/// Returns once the worker is draining and has no request left.
pub async fn run(
    channel: SecureChannel,
    status: Status,
    sessions: Sender<Session>,
    view_sender: ViewSender,
    peers: Peers,
) {
    let mut client = WorkerLinkClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let (mut watch, mut pause) = (status.watch(), FIRST_RETRY);
    let mut first_served = None;
    while !watch.borrow().draining {
        let mut attached = false;
        let outcome =
            attach(&mut client, &status, &sessions, &view_sender, &peers, &mut attached, &mut first_served).await;
        if let Err(error) = outcome
            && !watch.borrow().draining
        {
            if let Some(refusal) = error.downcast_ref().and_then(spillway_proto::refusal) {
                let before = view_sender
                    .send_replace(SchedulerView { refusal: Some(refusal.clone()), ..SchedulerView::default() });
                if before.refusal.as_ref() != Some(&refusal) {
                    tracing::error!("{refusal}");
                }
            } else if attached {
                tokio::spawn(report_loss(status.clone(), error));
            } else if pause < MAX_RETRY && 2 * pause >= MAX_RETRY {
                tracing::warn!("cannot reach the scheduler, and still trying: {}", cause(&error));
            }
        }
        pause = if attached { FIRST_RETRY } else { MAX_RETRY.min(2 * pause) };
        tokio::select! {
            () = sleep(pause) => {}
            _ = watch.wait_for(|status| status.draining) => {}
        }
    }
}

/// Ctrl-C reaches every role at once, and the scheduler may be the first to hear it.
async fn report_loss(status: Status, error: LinkError) {
    if timeout(spillway_proto::STOP_SPREAD, status.watch().wait_for(|status| status.draining)).await.is_err() {
        tracing::warn!("lost the scheduler, and dialling again: {}", cause(&error));
    }
}

fn cause(error: &LinkError) -> String {
    error.downcast_ref().map_or_else(|| error.to_string(), spillway_proto::cause)
}

fn update_peers(
    spillway_proto::Peers { stages, group_error }: spillway_proto::Peers,
    view_sender: &ViewSender,
    peers: &Peers,
) {
    if let Some(GroupError { reason, remedy }) = group_error.as_ref().filter(|_| stages.is_empty()) {
        tracing::error!("unavailable: {reason}; {remedy}");
    }
    let lacks_first_stage = stages.iter().all(|stage| stage.index > 0);
    view_sender.send_modify(|view| (view.group_error, view.lacks_first_stage) = (group_error, lacks_first_stage));
    // A stage that is not listed may only have yet to find a new scheduler, so its address is kept.
    peers.send_modify(|known| {
        known.values_mut().for_each(|address| address.is_listed = false);
        known.extend(stages.into_iter().map(|it| (it.index, Address { at: it.address, is_listed: true })));
    });
}

async fn attach(
    client: &mut WorkerLinkClient<SecureChannel>,
    status: &Status,
    sessions: &Sender<Session>,
    view_sender: &ViewSender,
    peers: &Peers,
    attached: &mut bool,
    first_served: &mut Option<Instant>,
) -> Result<(), LinkError> {
    let (outbound, queued) = mpsc::channel(QUEUE);
    let send = async |kind| outbound.send(WorkerMessage { kind: Some(kind) }).await;
    let mut watch = status.watch();
    // The scheduler must have the model's metadata before it hears that the worker serves.
    let mut hello: WorkerStatus = watch.borrow().clone();
    if hello.health().serves() {
        hello.set_health(Health::Loading);
    }
    send(Kind::Status(hello)).await?;
    let mut call = Request::new(ReceiverStream::new(queued));
    if let Some(since) = first_served {
        spillway_proto::write_served_for(since.elapsed(), call.metadata_mut());
    }
    // Otherwise two workers with one id would take it from each other without end.
    if view_sender.borrow().refusal == Some(Refusal::DuplicateWorkerId) {
        call.metadata_mut().insert(IF_VACANT, MetadataValue::from_static("1"));
    }
    let mut inbound = tokio::select! {
        response = client.attach(call) => response?.into_inner(),
        _ = watch.wait_for(|status| status.draining) => return Ok(()),
    };
    *attached = true;
    view_sender.send_replace(SchedulerView::default());

    let (changes, receiver) = mpsc::channel(QUEUE);
    let mut unopened = Some(receiver);
    watch.mark_changed();
    loop {
        tokio::select! {
            // The status that explains why the step loop let go comes before the stream's end.
            biased;
            _ = watch.changed() => {
                let now = watch.borrow_and_update().clone();
                let (serves, draining) = (now.health().serves(), now.draining);
                let new_session = unopened.take_if(|_| serves);
                let metadata = status.metadata();
                for chunk in metadata.iter().filter(|_| new_session.is_some()) {
                    send(Kind::MetadataChunk(chunk.clone())).await?;
                }
                send(Kind::Status(now)).await?;
                if let Some(changes) = new_session {
                    first_served.get_or_insert_with(Instant::now);
                    sessions.send(Session { changes, reports: outbound.clone(), metadata }).await?;
                } else if !serves && (draining || unopened.is_none()) {
                    break;
                }
            }
            () = changes.closed() => break,
            change = inbound.message() => match change?.ok_or("it closed the stream")? {
                Change { kind: Some(change::Kind::Peers(listed)), .. } => update_peers(listed, view_sender, peers),
                // If the step loop has let go, the next turn sees that.
                change => drop(changes.send(change).await),
            },
        }
    }
    drop((outbound, changes));
    let _ = timeout(CLOSE_TIMEOUT, async { while let Ok(Some(_)) = inbound.message().await {} }).await;
    Ok(())
}
