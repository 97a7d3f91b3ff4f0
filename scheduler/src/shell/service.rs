//! The two gRPC services.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
};

use spillway_proto::{
    self as proto, CardAssembler, scheduler_server::Scheduler, worker_link_server::WorkerLink, worker_message::Kind,
};
use tokio::sync::mpsc;
use tokio_stream::{
    Stream, StreamExt,
    wrappers::{ReceiverStream, WatchStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::{
    roster::{Card, Changes, Link},
    state::State,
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

    /// Reads one worker's stream to its end.
    async fn listen(self, mut messages: Streaming<proto::WorkerMessage>, changes: Changes) {
        let Ok(Some(proto::WorkerMessage { kind: Some(Kind::Status(status)) })) = messages.message().await else {
            let _ = changes.try_send(Err(Status::invalid_argument("a worker's first message must be its status")));
            return;
        };
        let link = self.state().attach(&status.id, changes);
        let why = self.follow(link, status, messages).await.err().unwrap_or_else(|| "it closed its stream".into());
        self.state().detach(link, &why);
    }

    async fn follow(
        &self,
        link: Link,
        mut status: proto::WorkerStatus,
        mut messages: Streaming<proto::WorkerMessage>,
    ) -> Result<(), String> {
        let (mut assembler, mut chunks, mut card) = (CardAssembler::default(), Vec::new(), None);
        self.state().status(link, status.clone(), None);
        while let Some(message) = messages.message().await.map_err(|_| "its connection broke")? {
            match message.kind {
                Some(Kind::Status(newer)) => {
                    status = newer;
                    self.state().status(link, status.clone(), card.as_ref());
                }
                Some(Kind::CardChunk(chunk)) => {
                    let whole = assembler.push(&chunk).map_err(|error| error.to_string())?;
                    chunks.push(chunk);
                    if let Some(whole) = whole {
                        card = Some(Card { name: whole.name, chunks: std::mem::take(&mut chunks).into() });
                        self.state().status(link, status.clone(), card.as_ref());
                    }
                }
                Some(Kind::Report(report)) => self.state().report(link, report),
                None => {}
            }
        }
        Ok(())
    }
}

/// A request's events. Dropping them cancels it.
pub struct Events {
    service: Service,
    id: RequestId,
    receiver: mpsc::UnboundedReceiver<proto::Event>,
}

impl Stream for Events {
    type Item = Result<proto::Event, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.receiver.poll_recv(context).map(|event| event.map(Ok))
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
    type GetModelCardStream = Replies<proto::CardChunk>;

    async fn generate(&self, call: Request<proto::GenerateRequest>) -> Result<Response<Events>, Status> {
        let proto::GenerateRequest { request, resumed, .. } = call.into_inner();
        let (id, receiver) = self.state().submit(request.unwrap_or_default(), resumed);
        Ok(Response::new(Events { service: self.clone(), id, receiver }))
    }

    async fn watch_cluster(
        &self,
        _: Request<proto::WatchClusterRequest>,
    ) -> Result<Response<Self::WatchClusterStream>, Status> {
        let service = self.clone();
        let changes = WatchStream::new(self.state().watch());
        Ok(Response::new(Box::pin(changes.map(move |()| Ok(service.state().cluster())))))
    }

    async fn get_model_card(
        &self,
        call: Request<proto::GetModelCardRequest>,
    ) -> Result<Response<Self::GetModelCardStream>, Status> {
        let card = self.state().card().filter(|card| card.digest() == call.get_ref().digest).cloned();
        let Card { chunks, .. } = card.ok_or_else(|| Status::not_found("no model card has that digest"))?;
        Ok(Response::new(Box::pin(tokio_stream::iter((0..chunks.len()).map(move |index| Ok(chunks[index].clone()))))))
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
        tokio::spawn(self.clone().listen(call.into_inner(), changes));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}
