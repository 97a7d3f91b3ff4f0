//! Measures what a step report costs the scheduler in clusters of several sizes, and where one thread would saturate.
//!
//!     cargo run --release -p spillway-scheduler --example saturation [ROUNDS]
//!
//! Every worker has a full batch and more requests wait. Requests end at a steady rate and are replaced, so routing and
//! the cluster's state are part of the cost. The core is timed alone, and then the whole scheduler over loopback gRPC.

use std::time::{Duration, Instant};

use spillway_proto::{
    self as proto, Finish, FinishReason, Health, change, scheduler_client::SchedulerClient,
    worker_link_client::WorkerLinkClient, worker_message::Kind,
};
use spillway_scheduler::{Config, core::*};
use tokio::{runtime::Builder, sync::mpsc};
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};

/// 256 workers then carry 10,240 streams.
const BATCH: u32 = 40;
const PROMPT: u32 = 1024;
const PAGE: u32 = 64;
const PAGES: u32 = 4096;
const GATEWAYS: usize = 4;
const DEFAULT_ROUNDS: u32 = 200;
/// The step time for which the limit is also given in workers.
const STEP: Duration = Duration::from_millis(50);

/// Half of a prompt is shared with other requests.
fn request(id: u64) -> proto::Request {
    let prompt = (0..PROMPT).map(|at| if at < PROMPT / 2 { at + id as u32 % 8 } else { id as u32 }).collect();
    let sampling = Some(proto::Sampling { top_p: 1.0, ..Default::default() });
    proto::Request { prompt, sampling, max_tokens: 1 + (id * 7919 % 512) as u32, ..Default::default() }
}

fn config() -> Config {
    Config { max_queued_requests: usize::MAX, ..Config::default() }
}

/// A worker that samples a token for every request in each step.
#[derive(Default)]
struct Batch {
    admits: Vec<(proto::Admit, u32)>,
    last_change: u64,
    prefixes: Vec<u64>,
}

impl Batch {
    fn step(&mut self) -> proto::Report {
        let mut report = proto::Report { last_change: self.last_change, free_pages: PAGES, ..Default::default() };
        self.admits.retain_mut(|(admit, generated)| {
            let request = admit.request.get_or_insert_default();
            if *generated == 0 {
                report.prefixes_added.extend(proto::prefix_hashes(
                    &proto::ExtraKeys::of_scope(&request.cache_scope),
                    &request.prompt,
                    PAGE as usize,
                ));
            }
            let tokens = vec![proto::Token { index: *generated, id: 50_000, logprob: -1.0, top: Vec::new() }];
            *generated += 1;
            let finish = (*generated == request.max_tokens).then(|| Finish::new(FinishReason::Length, ""));
            let (request_id, attempt, goes_on) = (admit.request_id, admit.attempt, finish.is_none());
            report.updates.push(proto::Update { request_id, attempt, tokens, finish, ..Default::default() });
            goes_on
        });
        self.prefixes.extend(&report.prefixes_added);
        report.prefixes_dropped = self.prefixes.drain(..self.prefixes.len().saturating_sub(512)).collect();
        report.prefixes_dropped.retain(|hash| !self.prefixes.contains(hash));
        report
    }
}

struct Bare {
    core: Core,
    batches: Vec<Batch>,
    requests: u64,
    busy: Duration,
}

impl Bare {
    fn handle(&mut self, event: Event<()>) {
        let started = Instant::now();
        let commands = self.core.handle(event);
        self.busy += started.elapsed();
        for command in commands {
            match command {
                Command::Deliver { last: true, .. } => self.submit(),
                Command::Change { worker, number, change: Change::Admit { id, attempt, rank } } => {
                    let batch = &mut self.batches[worker as usize];
                    batch.admits.push((proto::Admit { request_id: id, attempt, rank, request: Some(request(id)) }, 0));
                    batch.last_change = number;
                }
                _ => {}
            }
        }
    }

    fn submit(&mut self) {
        self.requests += 1;
        let (id, request) = (self.requests, request(self.requests));
        let hashes =
            proto::prefix_hashes(&proto::ExtraKeys::of_scope(&request.cache_scope), &request.prompt, PAGE as usize)
                .collect();
        let lengths = Lengths { prompt: PROMPT.into(), generated: 0, max_tokens: request.max_tokens.into() };
        let prefixes = Prefixes { page_tokens: PAGE.into(), hashes };
        self.handle(Event::Submit(Submission { id, tenant: id % 16, lengths, prefixes, ..Default::default() }));
    }

    fn step(&mut self, worker: u64) {
        let proto::Report { last_change, prefixes_added, prefixes_dropped, updates, .. } =
            self.batches[worker as usize].step();
        let updates = updates.iter().map(|update| {
            let outcome = if update.finish.is_some() { Outcome::Ended } else { Outcome::Running };
            let generated = vec![update.tokens[0].index];
            Update { id: update.request_id, attempt: update.attempt, generated, outcome, content: () }
        });
        let (free_pages, updates) = (PAGES.into(), updates.collect());
        self.handle(Event::Report(Report {
            worker,
            last_change,
            free_pages,
            prefixes_added,
            prefixes_dropped,
            updates,
        }));
    }
}

fn core_alone(workers: u32, rounds: u32) -> Duration {
    let batches = (0..workers).map(|_| Batch::default()).collect();
    let mut bare = Bare { core: Core::new(&config()), batches, requests: 0, busy: Duration::ZERO };
    let (pages, page_tokens, max_running) = (PAGES.into(), PAGE.into(), BATCH as usize);
    let capacity = Capacity { pages, page_tokens, max_running, max_prefill_tokens: 512, max_model_len: 4096 };
    let serving = Condition::Serving(Serving { model: 0, capacity, degraded: false, draining: false });
    (0..workers.into()).for_each(|worker| bare.handle(Event::Worker(worker, serving)));
    (0..workers * (BATCH + 4)).for_each(|_| bare.submit());
    let mut round = || {
        (0..workers.into()).for_each(|worker| bare.step(worker));
        bare.busy
    };
    let before = round();
    (0..rounds).map(|_| round() - before).last().unwrap_or_default() / (workers * rounds)
}

/// Says when it is attached. Then steps whenever it is told to, and answers with the number of tokens that it reported.
async fn worker(address: String, id: u32, mut cues: mpsc::Receiver<()>, done: mpsc::UnboundedSender<usize>) {
    let (up, messages) = mpsc::unbounded_channel();
    let send = |kind| _ = up.send(proto::WorkerMessage { kind: Some(kind) });
    let capacity = proto::Capacity {
        pages: PAGES,
        page_tokens: PAGE,
        max_running: BATCH,
        max_prefill_tokens: 512,
        max_model_len: 4096,
    };
    let kernels = vec![proto::Kernel { chosen: Some("cuda.linear.bf16.tensor".into()), ..Default::default() }; 16];
    let (id, health, capacity) = (id.to_string(), Health::Ok.into(), Some(capacity));
    send(Kind::Status(proto::WorkerStatus { id, health, capacity, kernels, ..Default::default() }));
    send(Kind::MetadataChunk(proto::ModelMetadata::default().chunks().remove(0)));
    let mut client = WorkerLinkClient::new(proto::channel(&address).unwrap());
    let mut changes = client.attach(UnboundedReceiverStream::new(messages)).await.unwrap().into_inner();
    _ = done.send(0);
    let mut batch = Batch::default();
    loop {
        tokio::select! {
            Some(Ok(change)) = changes.next() => {
                batch.last_change = change.number;
                if let Some(change::Kind::Admit(admit)) = change.kind {
                    batch.admits.push((admit, 0));
                }
            }
            Some(()) = cues.recv() => {
                let report = batch.step();
                _ = done.send(report.updates.len());
                send(Kind::Report(report));
            }
            else => return,
        }
    }
}

/// Sends one request after another, and tells of each token.
async fn stream(mut client: SchedulerClient<tonic::transport::Channel>, first: u64, heard: mpsc::UnboundedSender<()>) {
    for id in (first..).step_by(100_003) {
        let request = Some(proto::Request { tenant: (id % 16).to_string(), ..request(id) });
        let call = proto::GenerateRequest { request, resumed: true, ..Default::default() };
        let Ok(mut events) = client.generate(call).await else { return };
        while let Some(Ok(event)) = events.get_mut().next().await {
            event.tokens.iter().for_each(|_| _ = heard.send(()));
        }
    }
}

async fn over_grpc(workers: u32, rounds: u32) -> Duration {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (meter, (_stop, stopped)) = (runtime.metrics(), tokio::sync::oneshot::channel::<()>());
    std::thread::spawn(move || {
        runtime.block_on(spillway_scheduler::run(config(), listener, async { _ = stopped.await }))
    });

    let ((done, mut reported), (heard, mut tokens)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let (cues, listeners): (Vec<_>, Vec<_>) = (0..workers).map(|_| mpsc::channel(1)).unzip();
    for (id, cues) in (0..).zip(listeners) {
        tokio::spawn(worker(address.clone(), id, cues, done.clone()));
        // One at a time, as these workers would not dial again if the listener's queue overflowed.
        reported.recv().await;
    }
    let mut gateways = Vec::from_iter((0..GATEWAYS).map(|_| SchedulerClient::new(proto::channel(&address).unwrap())));
    for gateway in &mut gateways {
        let states = gateway.watch_cluster(proto::WatchClusterRequest {}).await.unwrap().into_inner();
        tokio::spawn(states.fold((), |(), _| ()));
    }
    for (id, gateway) in (0..u64::from(workers * (BATCH + 4))).zip(gateways.iter().cycle()) {
        tokio::spawn(stream(gateway.clone(), id, heard.clone()));
        // A round trip keeps the requests from arriving as one burst.
        _ = gateway.clone().get_model_card(proto::GetMetadataRequest::default()).await;
    }
    let mut states = gateways[0].watch_cluster(proto::WatchClusterRequest {}).await.unwrap().into_inner();
    let running = |state: proto::ClusterState| state.workers.iter().map(|worker| worker.active_requests).sum::<u32>();
    assert!(states.any(|state| running(state.unwrap()) == workers * BATCH).await);
    drop(states);

    let mut round = async || {
        cues.iter().for_each(|cue| cue.try_send(()).unwrap());
        for _ in 0..workers {
            for _ in 0..reported.recv().await.unwrap() {
                tokens.recv().await.unwrap();
            }
        }
    };
    round().await;
    let before = meter.worker_total_busy_duration(0);
    for _ in 0..rounds {
        round().await;
    }
    (meter.worker_total_busy_duration(0) - before) / (workers * rounds)
}

fn main() {
    let rounds = std::env::args().nth(1).and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_ROUNDS).max(1);
    println!("Each report brings {BATCH} tokens. The limits are those of the scheduler's one thread.");
    println!(
        "workers  streams  core us/report  gRPC us/report  most reports/s  most tokens/s  most workers at {STEP:?}"
    );
    for workers in [4, 16, 64, 256] {
        let core = core_alone(workers, rounds).as_secs_f64();
        let whole = Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(over_grpc(workers, rounds))
            .as_secs_f64();
        let (streams, tokens, most) = (workers * BATCH, f64::from(BATCH) / whole, STEP.as_secs_f64() / whole);
        let (core, reports, whole) = (core * 1e6, 1.0 / whole, whole * 1e6);
        println!("{workers:7}  {streams:7}  {core:14.1}  {whole:14.1}  {reports:14.0}  {tokens:13.0}  {most:20.0}");
    }
}
