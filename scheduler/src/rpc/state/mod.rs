//! Turns messages into the core's events, and its commands into messages. Nothing here waits, so one lock guards it
//! all.

mod requests;
mod workers;

use std::{
    collections::{HashMap, VecDeque},
    hash::RandomState,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use spillway_proto::{self as proto, ClusterState, ModelOrder, change::Kind};
use tokio::sync::{Notify, watch};

use super::{
    catalog::Catalog,
    client::Client,
    metadata::Metadata,
    overview::{Gauges, Overview},
    registry::{Disconnect, WorkerRegistry},
};
use crate::{
    Config,
    core::{Change, Command, Condition, Core, Event, RequestId, WorkerId},
};

/// Building and sending the cluster's state takes time for each worker and watcher. So a pause of this much for each
/// pair of them follows, which keeps it to a small share of the scheduler's time however often things change.
const PAUSE_PER_PAIR: Duration = Duration::from_millis(1);
const FREE_PAIRS: usize = 16;
const MAX_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Serving,
    Draining,
    Closed,
}

pub struct State {
    config: Config,
    pub phase: Phase,
    core: Core,
    registry: WorkerRegistry,
    catalog: Catalog,
    clients: HashMap<RequestId, Client>,
    last_request: RequestId,
    tenants: RandomState,
    epoch: u64,
    started: Instant,
    published: watch::Sender<Arc<ClusterState>>,
    gauges: Gauges,
    /// Is told when there is something to publish.
    pub changed: Arc<Notify>,
    /// A report changed figures that can wait for the next tick.
    stale: bool,
}

impl State {
    pub fn new(config: Config) -> Self {
        let mut state = Self {
            phase: Phase::Serving,
            core: Core::new(&config),
            registry: WorkerRegistry::new(&config.expected_workers),
            catalog: Catalog::default(),
            config,
            clients: HashMap::new(),
            last_request: 0,
            tenants: RandomState::new(),
            epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            started: Instant::now(),
            published: watch::Sender::default(),
            gauges: Gauges::default(),
            changed: Arc::default(),
            stale: false,
        };
        for worker in state.registry.members.keys().copied().collect::<Vec<_>>() {
            state.handle(Event::Worker(worker, Condition::Absent));
        }
        state.publish();
        state
    }

    pub fn drain(&mut self) {
        self.phase = Phase::Draining;
        self.changed.notify_one();
    }

    pub fn is_idle(&self) -> bool {
        self.catalog.models.keys().all(|&model| self.core.stats(model).running == 0)
    }

    /// Closes every stream with no finish reason, which tells the peers to find the next scheduler.
    pub fn close(&mut self) {
        *self = Self { phase: Phase::Closed, ..Self::new(self.config.clone()) };
    }

    /// `model_order` is the last that the watcher saw.
    pub fn watch(&mut self, model_order: Option<ModelOrder>) -> watch::Receiver<Arc<ClusterState>> {
        if model_order
            .is_some_and(|model_order| model_order.epoch != self.epoch && self.catalog.inherit(model_order.models))
        {
            self.reconcile();
            self.publish();
        }
        self.published.subscribe()
    }

    pub fn metadata(&self, digest: &str) -> Option<Metadata> {
        self.catalog.metadata(digest).cloned()
    }

    /// Returns whether the scheduler is of use to a new caller, and how long to pause before the next call.
    pub fn publish(&mut self) -> (bool, Duration) {
        let overview = Overview { core: &self.core, registry: &self.registry, catalog: &self.catalog };
        overview.record(&mut self.gauges);
        let model_order = Some(ModelOrder { epoch: self.epoch, models: self.catalog.oldest_first() });
        let cluster =
            ClusterState { epoch: self.epoch, scheduler_pid: std::process::id(), model_order, ..overview.cluster() };
        let serves = cluster.health().serves() && self.phase == Phase::Serving;
        let pairs = cluster.workers.len() * (1 + self.published.receiver_count());
        if **self.published.borrow() != cluster {
            self.published.send_replace(Arc::new(cluster));
        }
        (serves, MAX_PAUSE.min(PAUSE_PER_PAIR * pairs.saturating_sub(FREE_PAIRS) as u32))
    }

    pub fn tick(&mut self) {
        self.reconcile();
        self.handle(Event::Tick(self.started.elapsed()));
        if std::mem::take(&mut self.stale) {
            self.changed.notify_one();
        }
    }

    fn handle(&mut self, event: Event<proto::Update>) {
        // A step that only yields tokens is not worth waking the watchers for.
        let mut notable = !matches!(event, Event::Report(_) | Event::Tick(_));
        let mut commands = VecDeque::from(self.core.handle(event));
        while let Some(command) = commands.pop_front() {
            notable |= !matches!(command, Command::Deliver { last: false, .. });
            if let Some(event) = self.execute(command) {
                commands.extend(self.core.handle(event));
            }
        }
        if notable {
            self.changed.notify_one();
        }
    }

    /// Carries a command out, and returns what the core must learn from that.
    fn execute(&mut self, command: Command<proto::Update>) -> Option<Event<proto::Update>> {
        match command {
            Command::Accept(id) => self.clients.get_mut(&id)?.send(proto::Event::default()),
            Command::Deliver { id, content, last } => return self.deliver(id, content, last),
            Command::Requeued(id, cause) => self.clients.get_mut(&id)?.requeue(cause),
            Command::Fail(id, failure) => self.fail(id, failure),
            Command::Change { worker, number, change } => {
                let change = proto::Change { number, kind: self.encode(change, worker) };
                if self.registry.members.get(&worker)?.changes()?.try_send(Ok(change)).is_err() {
                    return Some(self.lose(worker, Disconnect::NotReading));
                }
            }
        }
        None
    }

    fn encode(&mut self, change: Change, worker: WorkerId) -> Option<Kind> {
        Some(match change {
            Change::Admit { id, attempt, rank } => {
                let worker = &self.registry.members.get(&worker)?.status.id;
                Kind::Admit(self.clients.get_mut(&id)?.admit(id, attempt, rank, worker))
            }
            Change::Cancel(request_id) => Kind::Cancel(proto::Cancel { request_id }),
            Change::Preempt(request_id) => Kind::Preempt(proto::Preempt { request_id }),
            Change::Budget(prefill_tokens) => Kind::Budget(proto::Budget { prefill_tokens }),
            Change::Drain => Kind::Drain(proto::Drain {}),
        })
    }
}
