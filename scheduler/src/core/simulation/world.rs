//! A core among fake workers and clients, with a check on every command.

use std::{collections::BTreeSet, time::Duration};

use super::fake::{FakeWorker, Job, Tokens};
use crate::{Config, core::*};

/// The time that a round of steps takes.
const ROUND: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EndState {
    Finished,
    Cancelled,
    Failed(Failure),
}

#[derive(Debug)]
pub struct Client {
    pub job: Job,
    pub end_state: Option<EndState>,
    pub preemptions: u32,
    /// When it came, and when it last got a token.
    pub times: (Duration, Duration),
    /// The longest that it went without a token.
    pub longest_wait: Duration,
}

pub const READY: Condition = Condition::LaterStage { degraded: false, draining: false };
/// Later stages have the ids from this on: as many for each group, of which they take the first few.
const STAGE_IDS: u64 = 1000;

pub struct World {
    config: Config,
    pub core: Core,
    /// How each worker serves when it is well.
    pub kinds: Vec<Serving>,
    pub workers: Vec<FakeWorker>,
    /// How each later stage fares, for each worker that is the first of a group.
    pub later: Vec<Vec<Condition>>,
    pub clients: Vec<Client>,
    pub now: Duration,
    pub crashes: usize,
    pub released: usize,
}

impl World {
    pub fn new(config: Config, kinds: Vec<Serving>) -> Self {
        Self::with_stages(config, kinds, || 1)
    }

    pub fn with_stages(config: Config, kinds: Vec<Serving>, mut stages: impl FnMut() -> usize) -> Self {
        let later = kinds.iter().map(|_| vec![Condition::Absent; stages() - 1]).collect();
        let (core, workers) = (Core::new(&config), kinds.iter().map(|_| FakeWorker::default()).collect());
        let mut world = Self {
            config,
            core,
            kinds,
            workers,
            later,
            clients: Vec::new(),
            now: Duration::ZERO,
            crashes: 0,
            released: 0,
        };
        (0..world.workers.len()).for_each(|index| world.restart(index));
        world
    }

    pub fn submit(&mut self, submission: Submission, kills_at: Option<u64>) {
        let submission = Submission { id: self.clients.len() as u64, ..submission };
        let job = Job { submission: submission.clone(), kills_at };
        self.clients.push(Client {
            job,
            end_state: None,
            preemptions: 0,
            times: (self.now, self.now),
            longest_wait: Duration::ZERO,
        });
        self.send(Event::Submit(submission));
    }

    pub fn cancel(&mut self, id: usize) {
        self.clients[id].end_state.get_or_insert(EndState::Cancelled);
        self.send(Event::Cancel(self.clients[id].job.submission.model, id as u64));
    }

    pub fn set(&mut self, index: usize, condition: Condition) {
        let worker = &mut self.workers[index];
        match condition {
            Condition::Serving(serving) => worker.serving = Some(serving),
            Condition::Absent => worker.reset(0),
            _ => worker.reset(worker.sent),
        }
        self.send(Event::Worker(index as u64, condition));
    }

    /// Also brings back the later stages of its group that are not ready.
    pub fn restart(&mut self, index: usize) {
        self.set(index, Condition::Absent);
        self.attach(index, 0);
        self.set(index, Condition::Loading);
        self.set(index, Condition::Serving(self.kinds[index]));
        for stage in 1..=self.later[index].len() {
            if self.later[index][stage - 1] != READY {
                self.restart_stage(index, stage);
            }
        }
    }

    fn attach(&mut self, group: usize, index: usize) {
        let count = self.later[group].len() + 1;
        if count > 1 {
            self.send(Event::ClaimStage(
                stage_id(group, index),
                StagePosition { group: group.to_string(), index, count },
            ));
        }
    }

    /// The first stage is not told, and keeps what it runs until the scheduler takes that away.
    pub fn set_stage(&mut self, group: usize, stage: usize, condition: Condition) {
        if self.later[group][stage - 1] == Condition::Absent {
            self.attach(group, stage);
        }
        self.later[group][stage - 1] = condition;
        self.send(Event::Worker(stage_id(group, stage), condition));
    }

    pub fn restart_stage(&mut self, group: usize, stage: usize) {
        for condition in [Condition::Absent, Condition::Loading, READY] {
            self.set_stage(group, stage, condition);
        }
    }

    fn is_whole(&self, group: usize) -> bool {
        self.later[group].iter().all(|stage| matches!(stage, Condition::LaterStage { .. }))
    }

    /// The gateways submit their requests again before any worker is back.
    pub fn replace_scheduler(&mut self) {
        self.core = Core::new(&self.config);
        self.workers.fill_with(FakeWorker::default);
        self.later.iter_mut().for_each(|stages| stages.fill(Condition::Absent));
        let open = self.clients.iter().filter(|client| client.end_state.is_none());
        for submission in open.map(|client| client.job.submission.clone()).collect::<Vec<_>>() {
            self.send(Event::Submit(Submission { resumed: true, ..submission }));
        }
    }

    pub fn step(&mut self, index: usize) {
        if self.workers[index].step(index as u64).is_err() {
            self.crashes += 1;
            // It is the last stage that crashes, and the first then starts over.
            if let last @ 1.. = self.later[index].len() {
                self.set_stage(index, last, Condition::Absent);
            }
            self.restart(index);
        }
    }

    /// The worker's oldest report reaches the scheduler.
    pub fn deliver_report(&mut self, index: usize) {
        if let Some(report) = self.workers[index].outbox.pop_front() {
            self.send(Event::Report(report));
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.send(Event::Tick(self.now));
    }

    pub fn round(&mut self) {
        for index in 0..self.workers.len() {
            self.step(index);
            self.deliver_report(index);
        }
        self.pass(ROUND);
    }

    /// Runs with no more faults until nothing is left, and checks that nothing leaked.
    pub fn run_to_completion(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.frozen = false);
        for _ in 0..5000 {
            if self.workers.iter().any(|worker| !worker.is_idle() || !worker.outbox.is_empty()) {
                self.round();
            } else if self.clients.iter().any(|client| client.end_state.is_none()) {
                self.pass(self.config.worker_wait);
            } else {
                break;
            }
        }
        for client in &self.clients {
            assert!(
                client.end_state.is_some_and(|end_state| end_state != EndState::Failed(Failure::OutOfOrder)),
                "{client:?}"
            );
        }
        assert!(self.core.leaving.is_empty(), "a stage that drains was never let go");
        assert!(self.workers.iter().all(FakeWorker::is_idle), "a worker kept a request that had ended");
        for (&model, pool) in &self.core.pools {
            assert!(pool.is_clean(), "something leaked: {pool:?}");
            let own = (0..).zip(&self.workers).filter(|(_, worker)| worker.serving.is_some_and(|s| s.model == model));
            let cached = own.flat_map(|(id, worker)| worker.prefixes.iter().map(move |&hash| (hash, id)));
            // A group that has been incomplete may have prefixes that the scheduler has forgotten.
            let (known, cached) = (pool.replicas.prefixes(), cached.collect::<BTreeSet<_>>());
            assert!(known.is_subset(&cached));
            assert!(cached.difference(known).all(|&(_, id)| !self.later[id as usize].is_empty()));
        }
    }

    pub fn count(&self, end_state: EndState) -> usize {
        self.clients.iter().filter(|client| client.end_state == Some(end_state)).count()
    }

    fn live(&mut self, id: RequestId) -> &mut Client {
        let client = &mut self.clients[id as usize];
        assert_eq!(client.end_state, None, "request {id} was heard of after its end");
        client
    }

    pub fn send(&mut self, event: Event<Tokens>) {
        for command in self.core.handle(event) {
            match command {
                Command::Accept(id) => _ = self.live(id),
                Command::Requeued(id, cause) => self.live(id).preemptions += u32::from(cause == Cause::Preempted),
                Command::Fail(id, failure) => self.live(id).end_state = Some(EndState::Failed(failure)),
                Command::Deliver { id, content, last } => self.deliver(id, content, last),
                Command::Change { worker: worker @ STAGE_IDS.., change, .. } => self.release(worker, change),
                Command::Change { worker, number, change } => self.change(worker as usize, number, change),
            }
        }
    }

    fn deliver(&mut self, id: RequestId, tokens: Tokens, last: bool) {
        let (now, client) = (self.now, self.live(id));
        let lengths = &mut client.job.submission.lengths;
        for index in tokens {
            assert_eq!(u64::from(index), lengths.generated, "a token was lost or repeated");
            lengths.generated += 1;
            client.longest_wait = client.longest_wait.max(now - client.times.1);
            client.times.1 = now;
        }
        if last {
            assert_eq!(lengths.generated, lengths.max_tokens);
            client.end_state = Some(EndState::Finished);
        }
    }

    /// A later stage is only ever told to go, once it has asked to and nothing needs it.
    fn release(&mut self, id: WorkerId, change: Change) {
        let (group, stage) = ((id / STAGE_IDS - 1) as usize, (id % STAGE_IDS) as usize);
        assert!(change == Change::Drain && drains(&self.later[group][stage - 1]));
        assert_eq!(self.core.load(group as u64).0, 0, "a stage was let go while its group ran requests");
        self.released += 1;
    }

    fn change(&mut self, index: usize, number: u64, change: Change) {
        let is_open = self.is_whole(index) && !self.later[index].iter().any(drains);
        let job = if let Change::Admit { id, .. } = change { Some(self.live(id).job.clone()) } else { None };
        let worker = &mut self.workers[index];
        let serving = worker.serving.expect("a change went to a worker that does not serve");
        if let Some(Job { submission, .. }) = &job {
            assert!(is_open, "a request went to a group that lacks a stage");
            assert_eq!(submission.model, serving.model, "a request went to another model");
            assert!(!worker.drained && submission.lengths.longest() <= serving.capacity.max_model_len);
        }
        worker.sent += 1;
        assert_eq!(number, worker.sent);
        worker.drained |= change == Change::Drain;
        worker.inbox.push_back((change, job));
    }
}

fn stage_id(group: usize, stage: usize) -> WorkerId {
    if stage == 0 { group as u64 } else { (group as u64 + 1) * STAGE_IDS + stage as u64 }
}

fn drains(stage: &Condition) -> bool {
    matches!(stage, Condition::LaterStage { draining: true, .. })
}
