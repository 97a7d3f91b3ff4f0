//! A real gateway on loopback, with the test playing both its client and its scheduler.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use serde_json::Value;
use spillway_proto::scheduler_server::{Scheduler, SchedulerServer};
use spillway_proto::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::{TcpListenerStream, UnboundedReceiverStream, WatchStream};
use tonic::{Response, Status};

use crate::config::Config;

pub const END: u32 = 256;
pub const CONTEXT: u32 = 64;

/// Turns a hang into a failure.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("nothing happened")
}

pub fn metadata() -> ModelMetadata {
    ModelMetadata {
        image_preprocessor: String::new(),
        weights_digest: String::new(),
        name: "bytes".into(),
        tokenizer_json: crate::testing::byte_level_tokenizer().to_string().into_bytes(),
        chat_template: Some("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ tail }}".into()),
        special_tokens: [("eos_token".into(), "<end>".into())].into(),
        stop_token_ids: vec![END],
        defaults: Some(SamplingDefaults { temperature: Some(0.5), top_k: Some(20), ..Default::default() }),
        vocab_size: END + 1,
    }
}

/// One call of `Generate`. Dropping it looks like a lost scheduler.
pub struct Call {
    pub request: Request,
    pub resumed: bool,
    pub metadata_digest: String,
    pub events: mpsc::UnboundedSender<Event>,
}

impl Call {
    pub fn send(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    pub fn end(&self, reason: FinishReason) {
        self.send(Event { finish: Some(Finish::new(reason, "scripted")), ..Event::default() });
    }
}

/// The event that generates `bytes`, from token `first` on.
pub fn tokens(first: u32, bytes: impl AsRef<[u8]>) -> Event {
    let token = |(&byte, index)| Token { index, id: u32::from(byte), logprob: -(index as f32), top: Vec::new() };
    Event { tokens: bytes.as_ref().iter().zip(first..).map(token).collect(), ..Event::default() }
}

struct FakeScheduler {
    calls: mpsc::UnboundedSender<Call>,
    /// With none, the scheduler is as good as gone.
    state: watch::Receiver<Option<(ClusterState, ModelMetadata)>>,
}

type Streamed<T> = BoxStream<'static, Result<T, Status>>;
type Answered<T> = Result<Response<Streamed<T>>, Status>;

#[tonic::async_trait]
impl Scheduler for FakeScheduler {
    type GenerateStream = Streamed<Event>;
    type WatchClusterStream = Streamed<ClusterState>;
    type GetModelCardStream = Streamed<MetadataChunk>;

    async fn generate(&self, request: tonic::Request<GenerateRequest>) -> Answered<Event> {
        self.state.borrow().as_ref().ok_or(Status::unavailable("gone"))?;
        let GenerateRequest { request, resumed, metadata_digest, .. } = request.into_inner();
        let (events, stream) = mpsc::unbounded_channel();
        self.calls.send(Call { request: request.unwrap(), resumed, metadata_digest, events }).ok();
        Ok(Response::new(UnboundedReceiverStream::new(stream).map(Ok).boxed()))
    }

    async fn watch_cluster(&self, _: tonic::Request<WatchClusterRequest>) -> Answered<ClusterState> {
        let states = WatchStream::new(self.state.clone());
        Ok(Response::new(states.map(|state| Ok(state.ok_or(Status::unavailable("gone"))?.0)).boxed()))
    }

    async fn get_model_card(&self, _: tonic::Request<GetMetadataRequest>) -> Answered<MetadataChunk> {
        let chunks = self.state.borrow().as_ref().ok_or(Status::unavailable("gone"))?.1.chunks();
        Ok(Response::new(stream::iter(chunks).map(Ok).boxed()))
    }
}

pub struct TestGateway {
    address: SocketAddr,
    calls: mpsc::UnboundedReceiver<Call>,
    pub state: watch::Sender<Option<(ClusterState, ModelMetadata)>>,
}

impl TestGateway {
    /// With no scheduler yet.
    pub async fn empty(config: Config) -> Self {
        let (state, (caller, calls)) = (watch::Sender::new(None), mpsc::unbounded_channel());
        let grpc = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = Config { scheduler: grpc.local_addr().unwrap().to_string(), ..config };
        let service = SchedulerServer::new(FakeScheduler { calls: caller, state: state.subscribe() });
        tokio::spawn(server().add_service(service).serve_with_incoming(TcpListenerStream::new(grpc)));
        let http = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = http.local_addr().unwrap();
        tokio::spawn(crate::run(config, http, future::pending()));
        Self { address, calls, state }
    }

    pub async fn serving(config: Config) -> Self {
        let gateway = Self::empty(config).await;
        gateway.publish(Health::Ok, metadata());
        gateway.await_status("ok").await;
        gateway
    }

    pub fn publish(&self, health: Health, metadata: ModelMetadata) {
        let (reason, remedy) = if health == Health::Unavailable { ("no kernel", "enable one") } else { ("", "") };
        let model = ModelState {
            name: metadata.name.clone(),
            health: health.into(),
            reason: reason.into(),
            remedy: remedy.into(),
            metadata_digest: metadata.chunks().remove(0).digest,
            max_model_len: CONTEXT,
        };
        let (health, reason, remedy) = (health.into(), reason.into(), remedy.into());
        let state = ClusterState { health, reason, remedy, models: vec![model], ..ClusterState::default() };
        self.state.send_replace(Some((state, metadata)));
    }

    pub async fn await_status(&self, status: &str) {
        soon(async {
            while self.get("/health").await.json()["status"] != status {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        })
        .await;
    }

    pub async fn call(&mut self) -> Call {
        soon(self.calls.recv()).await.unwrap()
    }

    /// Sends a request and leaves its answer unread. HTTP/1.0 has no chunk framing to undo.
    pub async fn send(&self, method: &str, path: &str, body: impl ToString) -> Client {
        let (mut socket, body) = (TcpStream::connect(self.address).await.unwrap(), body.to_string());
        let request = format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(request.as_bytes()).await.unwrap();
        Client(socket)
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "").await.answer().await
    }

    /// Sends a completion request, and takes the call that comes of it.
    pub async fn complete(&mut self, body: Value) -> (Client, Call) {
        let path = if body["messages"].is_null() { "/v1/completions" } else { "/v1/chat/completions" };
        (self.send("POST", path, body).await, self.call().await)
    }
}

pub struct Client(TcpStream);

impl Client {
    pub async fn answer(mut self) -> Answer {
        let mut text = String::new();
        soon(self.0.read_to_string(&mut text)).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Answer { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
    }
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        self.body.parse().unwrap()
    }

    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().lines();
        events.filter_map(|line| line.strip_prefix("data: ")).map(|data| data.parse().unwrap()).collect()
    }

    /// Each chunk's text, or the whole reply's, and the one finish reason.
    pub fn texts(&self) -> (Vec<String>, String) {
        let bodies = if self.body.starts_with('{') { vec![self.json()] } else { self.chunks() };
        let field = |name| bodies.iter().filter_map(move |body| Some(body["choices"][0][name].as_str()?.to_owned()));
        (field("text").collect(), field("finish_reason").collect())
    }
}
