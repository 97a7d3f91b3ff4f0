//! The scheduler over real gRPC, with the test playing gateway and worker.

mod groups;
mod models;
mod reasons;

use spillway_proto::{
    self as proto, Finish, FinishReason, Health, change, scheduler_client::SchedulerClient,
    worker_link_client::WorkerLinkClient, worker_message::Kind,
};
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};
use tonic::{Streaming, metadata::MetadataMap, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

const CONTEXT: u32 = 1 << 20;

fn start() -> Channel {
    start_until(std::future::pending())
}

fn start_until(shutdown: impl Future<Output = ()> + Send + 'static) -> Channel {
    let config =
        spillway_scheduler::Config { drain_timeout: std::time::Duration::from_secs(600), ..Default::default() };
    start_with(config, shutdown)
}

fn start_with(config: spillway_scheduler::Config, shutdown: impl Future<Output = ()> + Send + 'static) -> Channel {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let channel = proto::channel(&listener.local_addr().unwrap().to_string()).unwrap();
    tokio::spawn(spillway_scheduler::run(config, listener, shutdown));
    channel
}

async fn state_when(channel: &Channel, holds: impl Fn(&proto::ClusterState) -> bool) -> proto::ClusterState {
    let states = SchedulerClient::new(channel.clone()).watch_cluster(proto::WatchClusterRequest {}).await.unwrap();
    states.into_inner().map(Result::unwrap).filter(holds).next().await.unwrap()
}

fn request(max_tokens: u32) -> proto::Request {
    let sampling = Some(proto::Sampling { top_p: 1.0, ..Default::default() });
    proto::Request { prompt: vec![1, 2, 3], sampling, max_tokens, ..Default::default() }
}

/// The first event, and the stream of the rest.
async fn generate(channel: &Channel, request: proto::Request) -> (proto::Event, Streaming<proto::Event>) {
    call(channel, proto::GenerateRequest { request: Some(request), ..Default::default() }).await
}

async fn call(channel: &Channel, call: proto::GenerateRequest) -> (proto::Event, Streaming<proto::Event>) {
    let mut events = SchedulerClient::new(channel.clone()).generate(call).await.unwrap().into_inner();
    (events.message().await.unwrap().unwrap(), events)
}

fn token(index: u32) -> proto::Token {
    proto::Token { index, id: 100 + index, ..Default::default() }
}

struct Worker {
    up: mpsc::UnboundedSender<proto::WorkerMessage>,
    down: Streaming<proto::Change>,
    status: proto::WorkerStatus,
}

impl Worker {
    async fn attach(channel: &Channel, id: &str, metadata: &proto::ModelMetadata) -> Self {
        let mut worker = Self::register(channel, id, metadata, None).await;
        assert!(matches!(worker.change().await, change::Kind::Budget(_)));
        worker
    }

    async fn register(
        channel: &Channel,
        id: &str,
        metadata: &proto::ModelMetadata,
        stage: Option<proto::Stage>,
    ) -> Self {
        Self::announce(channel, metadata, Self::status(id, stage)).await
    }

    fn status(id: &str, stage: Option<proto::Stage>) -> proto::WorkerStatus {
        let capacity = Some(proto::Capacity {
            pages: CONTEXT,
            page_tokens: 64,
            max_running: 64,
            max_prefill_tokens: 64,
            max_model_len: CONTEXT,
        });
        let (pid, health) = (stage.is_some().into(), Health::Ok.into());
        proto::WorkerStatus { id: id.into(), pid, health, capacity, stage, ..Default::default() }
    }

    async fn announce(channel: &Channel, metadata: &proto::ModelMetadata, status: proto::WorkerStatus) -> Self {
        Self::dial(channel, metadata, status, MetadataMap::new()).await
    }

    async fn dial(
        channel: &Channel,
        metadata: &proto::ModelMetadata,
        status: proto::WorkerStatus,
        headers: MetadataMap,
    ) -> Self {
        let (up, messages) = mpsc::unbounded_channel();
        let call = tonic::Request::from_parts(headers, Default::default(), UnboundedReceiverStream::new(messages));
        let down = WorkerLinkClient::new(channel.clone()).attach(call).await.unwrap();
        let worker = Self { up, down: down.into_inner(), status: status.clone() };
        worker.send(Kind::Status(proto::WorkerStatus { health: Health::Loading.into(), ..status.clone() }));
        metadata.chunks().into_iter().for_each(|chunk| worker.send(Kind::MetadataChunk(chunk)));
        worker.send(Kind::Status(status));
        worker
    }

    async fn serving(channel: &Channel) -> Self {
        Self::attach(channel, "w", &proto::ModelMetadata::default()).await
    }

    async fn drain(&mut self) {
        self.send(Kind::Status(proto::WorkerStatus { draining: true, ..self.status.clone() }));
        assert!(matches!(self.change().await, change::Kind::Drain(_)));
    }

    fn send(&self, kind: Kind) {
        self.up.send(proto::WorkerMessage { kind: Some(kind) }).unwrap();
    }

    fn report(&self, admit: &proto::Admit, update: proto::Update) {
        let updates = vec![proto::Update { request_id: admit.request_id, attempt: admit.attempt, ..update }];
        self.send(Kind::Report(proto::Report {
            last_change: u64::MAX,
            free_pages: CONTEXT,
            updates,
            ..Default::default()
        }));
    }

    async fn change(&mut self) -> change::Kind {
        self.down.message().await.unwrap().unwrap().kind.unwrap()
    }

    async fn admit(&mut self) -> proto::Admit {
        let change::Kind::Admit(admit) = self.change().await else { panic!("not an admission") };
        admit
    }
}

#[tokio::test]
async fn a_request_resumes_with_its_tokens_and_scores_and_is_cancelled_by_a_drop() {
    let channel = start();
    let mut worker = Worker::serving(&channel).await;
    let (_, mut events) = generate(&channel, proto::Request { score_prompt_from: Some(1), ..request(9) }).await;
    let first = worker.admit().await;
    let preempted = Some(Finish::new(FinishReason::Preempted, ""));
    worker.report(&first, proto::Update { prompt_scores: vec![token(1)], finish: preempted, ..Default::default() });
    let second = worker.admit().await;
    assert_eq!(second.request, Some(proto::Request { score_prompt_from: Some(2), ..request(9) }));
    worker
        .report(&second, proto::Update { prompt_scores: vec![token(2)], tokens: vec![token(0)], ..Default::default() });
    for attempt in [1, 2] {
        let event = events.message().await.unwrap().unwrap();
        assert_eq!((event.attempt, event.prompt_scores, event.finish), (attempt, vec![token(attempt)], None));
    }

    // The old stream is still open, as that of a frozen process would be.
    let mut successor = Worker::serving(&channel).await;
    assert_eq!(worker.down.message().await.unwrap(), None);
    let third = successor.admit().await;
    assert_eq!((third.attempt, third.rank), (3, first.rank));
    assert_eq!(third.request, Some(proto::Request { score_prompt_from: Some(3), generated: vec![100], ..request(9) }));

    drop(events);
    assert_eq!(successor.change().await, change::Kind::Cancel(proto::Cancel { request_id: first.request_id }));
}

#[tokio::test]
async fn readers_that_stall_hold_up_nobody_and_lose_nothing() {
    const TOKENS: u32 = 40_000;
    let channel = start();
    let mut worker = Worker::serving(&channel).await;
    let finish = Some(Finish::new(FinishReason::Length, ""));
    let mut stalled = Vec::new();
    // Each is sent more than its stream's window, and together more than a default connection's.
    for _ in 0..8 {
        stalled.push(generate(&channel, request(TOKENS)).await.1);
        let admit = worker.admit().await;
        for start in (0..TOKENS).step_by(1000) {
            let tokens = (start..start + 1000).map(token).collect();
            let finish = finish.clone().filter(|_| start + 1000 == TOKENS);
            worker.report(&admit, proto::Update { tokens, finish, ..Default::default() });
        }
    }
    let (_, mut prompt) = generate(&channel, request(1)).await;
    let admit = worker.admit().await;
    worker.report(&admit, proto::Update { tokens: vec![token(0)], finish: finish.clone(), ..Default::default() });
    assert_eq!(prompt.message().await.unwrap().unwrap().finish, finish);

    let events: Vec<_> = stalled.remove(0).map(Result::unwrap).collect().await;
    assert!(events.into_iter().flat_map(|event| event.tokens).eq((0..TOKENS).map(token)));
}

#[tokio::test]
async fn requests_with_no_work_or_no_chance_end_at_once() {
    let channel = start();
    let reason = async |request| generate(&channel, request).await.0.finish.unwrap().reason();
    assert_eq!(reason(request(1)).await, FinishReason::Unavailable);
    let _worker = Worker::serving(&channel).await;
    let nan = Some(proto::Sampling { temperature: f32::NAN, ..Default::default() });
    let penalties = Some(proto::Penalties { bias: [(1, f32::INFINITY)].into(), ..Default::default() });
    let thinking = Some(proto::ThinkingBudget { closer: vec![1], closing: vec![2], ..Default::default() });
    let cases = [
        (proto::Request { penalties, ..request(1) }, FinishReason::Invalid),
        (proto::Request { thinking, ..request(1) }, FinishReason::Invalid),
        (proto::Request { reuse_points: vec![2, 1], ..request(1) }, FinishReason::Invalid),
        (proto::Request { reuse_points: vec![4], ..request(1) }, FinishReason::Invalid),
        (request(0), FinishReason::Length),
        (proto::Request { generated: vec![5], ..request(1) }, FinishReason::Length),
        (proto::Request { generated: vec![5], stop_token_ids: vec![5], ..request(1) }, FinishReason::Stop),
        (request(CONTEXT - 2), FinishReason::TooLong),
        (request(u32::MAX), FinishReason::TooLong),
        (proto::Request::default(), FinishReason::Invalid),
        (proto::Request { prompt: Vec::new(), ..request(1) }, FinishReason::Invalid),
        (proto::Request { sampling: nan, ..request(1) }, FinishReason::Invalid),
        (proto::Request { top_logprobs: 21, ..request(1) }, FinishReason::Invalid),
    ];
    for (request, expected) in cases {
        assert_eq!(reason(request.clone()).await, expected, "{request:?}");
    }
}

#[tokio::test]
async fn a_reader_that_falls_far_behind_frees_its_worker_and_keeps_what_was_generated() {
    let channel = start();
    let mut worker = Worker::serving(&channel).await;
    let (_, events) = generate(&channel, request(500_000)).await;
    let admit = worker.admit().await;
    for start in (0..200_000).step_by(1000) {
        worker
            .report(&admit, proto::Update { tokens: (start..start + 1000).map(token).collect(), ..Default::default() });
    }
    assert_eq!(worker.change().await, change::Kind::Cancel(proto::Cancel { request_id: admit.request_id }));
    let events: Vec<_> = events.map(Result::unwrap).collect().await;
    assert!(events.iter().all(|event| event.finish.is_none()));
    let tokens: Vec<_> = events.into_iter().flat_map(|event| event.tokens).collect();
    assert!(
        (1..150_000).contains(&tokens.len()) && tokens.iter().zip(0..).all(|(generated, at)| *generated == token(at))
    );
}

#[tokio::test]
async fn a_scheduler_that_is_stopped_fails_its_health_check_and_finishes_its_work() {
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let channel = start_until(async { _ = stopped.await });
    let mut worker = Worker::serving(&channel).await;
    let (_, mut events) = generate(&channel, request(1)).await;
    let admit = worker.admit().await;
    let checks = HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut serving = checks.map(|check| check.unwrap().status() == ServingStatus::Serving);
    assert!(serving.any(|serving| serving).await);
    drop(stop);
    assert_eq!(serving.next().await, Some(false));
    let finish = Some(Finish::new(FinishReason::Length, ""));
    worker.report(&admit, proto::Update { tokens: vec![token(0)], finish: finish.clone(), ..Default::default() });
    assert_eq!(events.message().await.unwrap().unwrap().finish, finish);
    assert_eq!(worker.down.message().await.unwrap(), None);
}

#[tokio::test]
async fn reflection_lists_the_services() {
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let question = tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request });
    let mut answers = ServerReflectionClient::new(start()).server_reflection_info(question).await.unwrap().into_inner();
    let answer = answers.message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    for name in ["spillway.v1.Scheduler", "spillway.v1.WorkerLink", "grpc.health.v1.Health"] {
        assert!(list.service.iter().any(|service| service.name == name), "{name}");
    }
}
