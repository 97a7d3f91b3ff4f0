//! A core among fake workers and clients, with a check on every command.

use std::{collections::BTreeSet, time::Duration};

use super::fake::{FakeWorker, Job, Tokens};
use crate::{Config, core::*};

/// The time that a round of steps takes.
const ROUND: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Finished,
    Cancelled,
    Failed(Failure),
}

#[derive(Debug)]
pub struct Client {
    pub job: Job,
    pub fate: Option<Fate>,
    pub preemptions: u32,
    /// When it came, and when it last got a token.
    pub times: (Duration, Duration),
}

pub struct World {
    config: Config,
    pub core: Core,
    /// How each worker serves when it is well.
    pub kinds: Vec<Serving>,
    pub workers: Vec<FakeWorker>,
    pub clients: Vec<Client>,
    pub now: Duration,
    pub crashes: usize,
}

impl World {
    pub fn new(config: Config, kinds: Vec<Serving>) -> Self {
        let (core, workers) = (Core::new(&config), kinds.iter().map(|_| FakeWorker::default()).collect());
        let mut world = Self { config, core, kinds, workers, clients: Vec::new(), now: Duration::ZERO, crashes: 0 };
        (0..world.workers.len()).for_each(|index| world.restart(index));
        world
    }

    pub fn submit(&mut self, submission: Submission, kills_at: Option<u64>) {
        let submission = Submission { id: self.clients.len() as u64, ..submission };
        let job = Job { submission: submission.clone(), kills_at };
        self.clients.push(Client { job, fate: None, preemptions: 0, times: (self.now, self.now) });
        self.send(Event::Submit(submission));
    }

    pub fn cancel(&mut self, id: usize) {
        self.clients[id].fate.get_or_insert(Fate::Cancelled);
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

    pub fn restart(&mut self, index: usize) {
        for condition in [Condition::Absent, Condition::Loading, Condition::Serving(self.kinds[index])] {
            self.set(index, condition);
        }
    }

    /// The gateways submit their requests again before any worker is back.
    pub fn replace_scheduler(&mut self) {
        self.core = Core::new(&self.config);
        self.workers.fill_with(FakeWorker::default);
        let open = self.clients.iter().filter(|client| client.fate.is_none());
        for submission in open.map(|client| client.job.submission.clone()).collect::<Vec<_>>() {
            self.send(Event::Submit(Submission { resumed: true, ..submission }));
        }
    }

    pub fn step(&mut self, index: usize) {
        if self.workers[index].step(index as u64).is_err() {
            self.crashes += 1;
            self.restart(index);
        }
    }

    /// The worker's oldest report reaches the scheduler.
    pub fn hear(&mut self, index: usize) {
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
            self.hear(index);
        }
        self.pass(ROUND);
    }

    /// Runs with no more faults until nothing is left, and checks that nothing leaked.
    pub fn settle(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.frozen = false);
        for _ in 0..5000 {
            if self.workers.iter().any(|worker| !worker.is_idle() || !worker.outbox.is_empty()) {
                self.round();
            } else if self.clients.iter().any(|client| client.fate.is_none()) {
                self.pass(self.config.worker_wait);
            } else {
                break;
            }
        }
        for client in &self.clients {
            assert!(client.fate.is_some_and(|fate| fate != Fate::Failed(Failure::OutOfOrder)), "{client:?}");
        }
        assert!(self.workers.iter().all(FakeWorker::is_idle), "a worker kept a request that had ended");
        for (&model, pool) in &self.core.pools {
            assert!(pool.is_clean(), "something leaked: {pool:?}");
            let own = (0..).zip(&self.workers).filter(|(_, worker)| worker.serving.is_some_and(|s| s.model == model));
            let cached = own.flat_map(|(id, worker)| worker.prefixes.iter().map(move |&hash| (hash, id)));
            assert_eq!(*pool.fleet.prefixes(), cached.collect::<BTreeSet<_>>());
        }
    }

    pub fn count(&self, fate: Fate) -> usize {
        self.clients.iter().filter(|client| client.fate == Some(fate)).count()
    }

    fn live(&mut self, id: RequestId) -> &mut Client {
        let client = &mut self.clients[id as usize];
        assert_eq!(client.fate, None, "request {id} was heard of after its end");
        client
    }

    pub fn send(&mut self, event: Event<Tokens>) {
        for command in self.core.handle(event) {
            match command {
                Command::Accept(id) => _ = self.live(id),
                Command::Requeued(id, cause) => self.live(id).preemptions += u32::from(cause == Cause::Preempted),
                Command::Fail(id, failure) => self.live(id).fate = Some(Fate::Failed(failure)),
                Command::Deliver { id, content, last } => self.deliver(id, content, last),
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
            client.times.1 = now;
        }
        if last {
            assert_eq!(lengths.generated, lengths.max_tokens);
            client.fate = Some(Fate::Finished);
        }
    }

    fn change(&mut self, index: usize, number: u64, change: Change) {
        let job = if let Change::Admit { id, .. } = change { Some(self.live(id).job.clone()) } else { None };
        let worker = &mut self.workers[index];
        let serving = worker.serving.expect("a change went to a worker that does not serve");
        if let Some(Job { submission, .. }) = &job {
            assert_eq!(submission.model, serving.model, "a request went to another model");
            assert!(!worker.drained && submission.lengths.longest() <= serving.capacity.max_model_len);
        }
        worker.sent += 1;
        assert_eq!(number, worker.sent);
        worker.drained |= change == Change::Drain;
        worker.inbox.push_back((change, job));
    }
}
