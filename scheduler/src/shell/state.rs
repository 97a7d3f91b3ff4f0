//! Turns messages into the core's events, and its commands into messages. Nothing here waits, so one lock guards it all.

use std::{
    collections::{HashMap, VecDeque},
    time::{Instant, SystemTime},
};

use spillway_proto::{self as proto, EndReason, Ending, change::Kind};
use tokio::sync::{mpsc, watch};

use super::{
    request,
    roster::{Card, Changes, Link, Roster},
};
use crate::{
    Config,
    core::{Change, Command, Condition, Core, Event, Failure, Outcome, RequestId, Update},
};

struct Client {
    request: proto::Request,
    attempt: u32,
    told_cached: bool,
    /// Sending never waits, so a slow reader stalls nobody. The request's length bounds what can pile up.
    events: mpsc::UnboundedSender<proto::Event>,
}

pub struct State {
    config: Config,
    core: Core,
    roster: Roster,
    clients: HashMap<RequestId, Client>,
    last_request: RequestId,
    epoch: u64,
    started: Instant,
    max_model_len: u32,
    /// Wakes the watchers of the cluster's state.
    changed: watch::Sender<()>,
    /// A report changed counters that the watchers have not seen.
    stale: bool,
}

impl State {
    pub fn new(config: Config) -> Self {
        let mut state = Self {
            core: Core::new(config.clone()),
            roster: Roster::new(&config.expected_workers),
            config,
            clients: HashMap::new(),
            last_request: 0,
            epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            started: Instant::now(),
            max_model_len: 0,
            changed: watch::Sender::new(()),
            stale: false,
        };
        for worker in state.roster.members.keys().copied().collect::<Vec<_>>() {
            state.handle(Event::Worker(worker, Condition::Absent));
        }
        state
    }

    /// Closes every stream with no ending, which tells the peers to find the next scheduler.
    pub fn close(&mut self) {
        *self = Self::new(self.config.clone());
    }

    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn serves(&self) -> bool {
        self.roster.health().0.serves()
    }

    pub fn card(&self) -> Option<&Card> {
        self.roster.card.as_ref()
    }

    pub fn cluster(&self) -> proto::ClusterState {
        let (health, reason, remedy) = self.roster.health();
        let mut members: Vec<_> = self.roster.members.iter().collect();
        members.sort_by_key(|(_, member)| &member.status.id);
        let workers = members.into_iter().map(|(&id, member)| {
            let (active, free) = self.core.load(id);
            let status = Some(member.status.clone());
            proto::WorkerState {
                status,
                active_requests: active as u32,
                free_pages: free as u32,
                model: member.model.clone(),
            }
        });
        let models = self.card().map(|card| proto::ModelState {
            name: card.name.clone(),
            card_digest: card.digest().into(),
            max_model_len: self.max_model_len,
            health: health.into(),
            reason: reason.clone(),
            remedy: remedy.clone(),
        });
        proto::ClusterState {
            models: models.into_iter().collect(),
            epoch: self.epoch,
            scheduler_pid: std::process::id(),
            health: health.into(),
            reason,
            remedy,
            workers: workers.collect(),
            card_digest: self.card().map_or("", Card::digest).into(),
            max_model_len: self.max_model_len,
            queued_requests: self.core.queued_requests() as u32,
        }
    }

    pub fn submit(
        &mut self,
        request: proto::Request,
        resumed: bool,
    ) -> (RequestId, mpsc::UnboundedReceiver<proto::Event>) {
        self.last_request += 1;
        let id = self.last_request;
        let (events, receiver) = mpsc::unbounded_channel();
        let lengths = request::lengths(&request);
        let fault = request::fault(&request).map(|fault| Ending::new(EndReason::Invalid, fault));
        let ending = fault.or_else(|| request::finished(&request));
        self.clients.insert(id, Client { request, attempt: 0, told_cached: false, events });
        match ending {
            Some(ending) => self.emit(id, proto::Event { ending: Some(ending), ..Default::default() }),
            None => self.handle(Event::Submit { id, lengths, resumed }),
        }
        (id, receiver)
    }

    pub fn cancel(&mut self, id: RequestId) {
        if self.clients.remove(&id).is_some() {
            self.handle(Event::Cancel(id));
        }
    }

    pub fn attach(&mut self, name: &str, changes: Changes) -> Link {
        let link = self.roster.attach(name, changes);
        self.handle(Event::Worker(link.worker, Condition::Absent));
        link
    }

    pub fn detach(&mut self, link: Link, why: &str) {
        if self.roster.is_current(link) {
            self.roster.detach(link.worker, why, self.started.elapsed() + self.config.worker_wait);
            self.handle(Event::Worker(link.worker, Condition::Absent));
        }
    }

    pub fn status(&mut self, link: Link, status: proto::WorkerStatus, card: Option<&Card>) {
        if self.roster.is_current(link) {
            let condition = self.roster.update(link.worker, status, card);
            self.handle(Event::Worker(link.worker, condition));
        }
    }

    pub fn report(&mut self, link: Link, report: proto::Report) {
        if !self.roster.is_current(link) {
            return;
        }
        if let Some(member) = self.roster.members.get_mut(&link.worker) {
            member.status.experts = report.experts.or(member.status.experts);
            member.status.work = report.work.or(member.status.work);
            member.status.cache = report.cache.or(member.status.cache);
            member.status.residency = report.residency.or(member.status.residency.take());
        }
        let updates = report.updates.into_iter().map(|mut update| {
            let outcome = match update.ending.take_if(|ending| ending.reason() == EndReason::Preempted) {
                Some(_) => Outcome::Preempted,
                None if update.ending.is_some() => Outcome::Ended,
                None => Outcome::Running,
            };
            let drawn = update.tokens.iter().map(|token| token.index).collect();
            Update { id: update.request_id, attempt: update.attempt, drawn, outcome, content: update }
        });
        self.stale = true;
        self.handle(Event::Report {
            worker: link.worker,
            last_change: report.last_change,
            free_pages: report.free_pages.into(),
            updates: updates.collect(),
        });
    }

    pub fn tick(&mut self) {
        let now = self.started.elapsed();
        for worker in self.roster.forget(now) {
            self.handle(Event::Forget(worker));
        }
        self.handle(Event::Tick(now));
        if std::mem::take(&mut self.stale) {
            self.changed.send_replace(());
        }
    }

    fn handle(&mut self, event: Event<proto::Update>) {
        // A step that only yields tokens is not worth waking the watchers for.
        let mut notable = !matches!(event, Event::Report { .. } | Event::Tick(_));
        let mut commands = VecDeque::from(self.core.handle(event));
        while let Some(command) = commands.pop_front() {
            notable |= !matches!(command, Command::Deliver { last: false, .. });
            match command {
                Command::Accept(id) => self.emit(id, proto::Event::default()),
                Command::Deliver { id, content, .. } => self.deliver(id, content),
                Command::Fail(id, failure) => {
                    self.emit(id, proto::Event { ending: Some(self.explain(id, failure)), ..Default::default() });
                }
                Command::Change { worker, number, change } => {
                    let change = proto::Change { number, kind: self.encode(change) };
                    let changes = self.roster.members.get(&worker).and_then(|member| member.changes());
                    if changes.is_some_and(|changes| changes.try_send(Ok(change)).is_err()) {
                        let forget_at = self.started.elapsed() + self.config.worker_wait;
                        self.roster.detach(worker, "it stopped reading", forget_at);
                        commands.extend(self.core.handle(Event::Worker(worker, Condition::Absent)));
                    }
                }
            }
        }
        if notable {
            self.max_model_len = self.core.max_model_len().map_or(self.max_model_len, |limit| limit as u32);
            self.changed.send_replace(());
        }
    }

    fn encode(&mut self, change: Change) -> Option<Kind> {
        Some(match change {
            Change::Admit { id, attempt } => {
                let client = self.clients.get_mut(&id)?;
                client.attempt = attempt;
                Kind::Admit(proto::Admit { request_id: id, attempt, rank: id, request: Some(client.request.clone()) })
            }
            Change::Cancel(request_id) => Kind::Cancel(proto::Cancel { request_id }),
            Change::Budget(prefill_tokens) => Kind::Budget(proto::Budget { prefill_tokens }),
            Change::Drain => Kind::Drain(proto::Drain {}),
        })
    }

    fn deliver(&mut self, id: RequestId, update: proto::Update) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        request::advance(&mut client.request, &update);
        let proto::Update { prompt_scores, tokens, ending, cached_tokens, .. } = update;
        let cached_tokens = cached_tokens.filter(|_| !std::mem::replace(&mut client.told_cached, true));
        if !prompt_scores.is_empty() || !tokens.is_empty() || ending.is_some() || cached_tokens.is_some() {
            self.emit(id, proto::Event { prompt_scores, tokens, ending, cached_tokens, ..Default::default() });
        }
    }

    fn emit(&mut self, id: RequestId, event: proto::Event) {
        let Some(client) = self.clients.get(&id) else { return };
        let last = event.ending.is_some();
        // This fails only if the reader has hung up, and then its cancellation is on the way.
        let _ = client.events.send(proto::Event { epoch: self.epoch, attempt: client.attempt, ..event });
        if last {
            self.clients.remove(&id);
        }
    }

    fn explain(&self, id: RequestId, failure: Failure) -> Ending {
        let (_, cause, cure) = self.roster.health();
        let (reason, message, remedy) = match failure {
            Failure::QueueFull => (
                EndReason::QueueFull,
                format!("the queue is full: {} requests are waiting", self.core.queued_requests()),
                "retry later, or raise --max-queued-requests".into(),
            ),
            Failure::TooLong { limit } => {
                let asked = self.clients.get(&id).map_or(0, |client| request::lengths(&client.request).longest());
                let message =
                    format!("the prompt and max_tokens come to {asked} tokens, and the context holds {limit}");
                (EndReason::TooLong, message, "shorten the prompt or lower max_tokens".into())
            }
            Failure::Unavailable => (EndReason::Unavailable, cause, cure),
            Failure::TimedOut => {
                let seconds = self.config.worker_wait.as_secs();
                (EndReason::Unavailable, format!("no worker could take the request within {seconds} s"), cure)
            }
            Failure::LostWorkers(count) => (
                EndReason::Failed,
                format!("the request's worker was lost {count} times"),
                "read the workers' logs".into(),
            ),
            Failure::OutOfOrder => (
                EndReason::Failed,
                "a worker reported tokens out of order".into(),
                "run the same version of every role".into(),
            ),
        };
        Ending { remedy, ..Ending::new(reason, message) }
    }
}
