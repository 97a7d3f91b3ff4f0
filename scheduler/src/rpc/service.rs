//! The gRPC services.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use spillway_proto::{
    self as proto, scheduler_server::Scheduler, supervision_server::Supervision, worker_link_server::WorkerLink,
    worker_message::Kind,
};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::{
    Stream, StreamExt,
    wrappers::{ReceiverStream, WatchStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::{
    client::Reader,
    metadata::{Metadata, MetadataReader},
    registry::{Changes, Disconnect, Link, id_taken},
    state::{Phase, State},
};
use crate::{Config, core::RequestId};

/// A worker that leaves this many changes unread is treated as lost.
const MAX_UNREAD_CHANGES: usize = 16_384;

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Service(Arc<Mutex<State>>);

impl Service {
    pub fn new(config: Config) -> Self {
        Self(Arc::new(Mutex::new(State::new(config))))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, for a caller that wants to start something.
    fn open(&self) -> Result<MutexGuard<'_, State>, Status> {
        let state = Some(self.state()).filter(|state| state.phase != Phase::Closed);
        state.ok_or_else(|| Status::unavailable("the scheduler is stopping"))
    }

    /// Reads a worker's first message, and gives it its id.
    async fn register(
        &self,
        messages: &mut Streaming<proto::WorkerMessage>,
        changes: Changes,
        if_vacant: bool,
        served_for: Duration,
    ) -> Result<(Link, proto::WorkerStatus), Status> {
        let Ok(Some(proto::WorkerMessage { kind: Some(Kind::Status(status)) })) = messages.message().await else {
            return Err(Status::invalid_argument("a worker's first message must be its status"));
        };
        let mut state = self.open()?;
        if if_vacant && state.is_taken(&status.id) {
            return Err(id_taken());
        }
        let link = state.attach(&status, changes, served_for);
        let link =
            link.ok_or_else(|| Status::invalid_argument("a stage needs a group, and a place among 2 to 1024"))?;
        state.status(link, status.clone(), None);
        Ok((link, status))
    }

    /// Reads the rest of a worker's stream.
    async fn listen(self, link: Link, status: proto::WorkerStatus, messages: Streaming<proto::WorkerMessage>) {
        let why = self.follow(link, status, messages).await.err().unwrap_or(Disconnect::Closed);
        self.state().detach(link, why);
    }

    async fn follow(
        &self,
        link: Link,
        mut status: proto::WorkerStatus,
        mut messages: Streaming<proto::WorkerMessage>,
    ) -> Result<(), Disconnect> {
        let (mut reader, mut metadata) = (MetadataReader::default(), None::<Metadata>);
        while let Some(message) = messages.message().await.map_err(|_| Disconnect::Broken)? {
            match message.kind {
                Some(Kind::Status(newer)) => status = newer,
                Some(Kind::MetadataChunk(chunk))
                    if metadata.as_ref().is_none_or(|metadata| metadata.digest != chunk.digest) =>
                {
                    let Some(whole) = self.read_metadata(&mut reader, chunk).await.map_err(Disconnect::BadMetadata)?
                    else {
                        continue;
                    };
                    metadata = Some(whole);
                }
                Some(Kind::Report(report)) => match self.state().report(link, report) {
                    true => continue,
                    false => break,
                },
                _ => continue,
            }
            self.state().status(link, status.clone(), metadata.as_ref());
        }
        Ok(())
    }

    /// Metadata that another worker has sent need not be read again, which saves much when all of them register at
    /// once.
    async fn read_metadata(
        &self,
        reader: &mut MetadataReader,
        chunk: proto::MetadataChunk,
    ) -> Result<Option<Metadata>, String> {
        let (mut taken, known) = (std::mem::take(reader), self.state().metadata(&chunk.digest));
        if known.is_some() {
            return Ok(known);
        }
        let metadata;
        (metadata, *reader) =
            spawn_blocking(move || (taken.push(chunk), taken)).await.map_err(|error| error.to_string())?;
        metadata.map_err(|error| error.to_string())
    }
}

/// A request's events. Dropping them cancels it.
pub struct Events {
    service: Service,
    id: RequestId,
    reader: Reader,
}

impl Stream for Events {
    type Item = Result<proto::Event, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.reader.poll(context).map(|event| event.map(Ok))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.service.state().cancel(self.id);
    }
}

#[tonic::async_trait]
impl Scheduler for Service {
    type GenerateStream = Events;
    type WatchClusterStream = Replies<proto::ClusterState>;
    type GetModelCardStream = Replies<proto::MetadataChunk>;

    async fn generate(&self, call: Request<proto::GenerateRequest>) -> Result<Response<Events>, Status> {
        let (id, reader) = self.open()?.submit(call.into_inner());
        Ok(Response::new(Events { service: self.clone(), id, reader }))
    }

    async fn watch_cluster(
        &self,
        call: Request<proto::WatchClusterRequest>,
    ) -> Result<Response<Self::WatchClusterStream>, Status> {
        let states = WatchStream::new(self.open()?.watch(proto::ModelOrder::read(call.metadata())));
        Ok(Response::new(Box::pin(states.map(|state| Ok(Arc::unwrap_or_clone(state))))))
    }

    async fn get_model_card(
        &self,
        call: Request<proto::GetMetadataRequest>,
    ) -> Result<Response<Self::GetModelCardStream>, Status> {
        let metadata = self.open()?.metadata(&call.get_ref().digest);
        let Metadata { chunks, .. } = metadata.ok_or_else(|| Status::not_found("no model card has that digest"))?;
        Ok(Response::new(Box::pin(tokio_stream::iter((0..chunks.len()).map(move |index| Ok(chunks[index].clone()))))))
    }
}

#[tonic::async_trait]
impl Supervision for Service {
    async fn expect_workers(
        &self,
        mut call: Request<Streaming<proto::ExpectedWorkers>>,
    ) -> Result<Response<proto::ExpectWorkersReply>, Status> {
        while let Some(expected) = call.get_mut().message().await? {
            self.open()?.expect_only(&expected.ids);
        }
        Ok(Response::new(proto::ExpectWorkersReply {}))
    }
}

#[tonic::async_trait]
impl WorkerLink for Service {
    type AttachStream = ReceiverStream<Result<proto::Change, Status>>;

    async fn attach(
        &self,
        call: Request<Streaming<proto::WorkerMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let (changes, receiver) = mpsc::channel(MAX_UNREAD_CHANGES);
        let if_vacant = call.metadata().contains_key(proto::IF_VACANT);
        let served_for = proto::read_served_for(call.metadata());
        let (service, mut messages) = (self.clone(), call.into_inner());
        if if_vacant {
            // The response is what tells this worker that the id is its own again.
            let (link, status) = service.register(&mut messages, changes, true, served_for).await?;
            tokio::spawn(service.listen(link, status, messages));
        } else {
            tokio::spawn(async move {
                match service.register(&mut messages, changes.clone(), false, served_for).await {
                    Ok((link, status)) => {
                        drop(changes);
                        service.listen(link, status, messages).await;
                    }
                    Err(refusal) => _ = changes.try_send(Err(refusal)),
                }
            });
        }
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}
