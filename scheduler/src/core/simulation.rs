//! Seeded schedules of arrivals, cancellations, delays and faults, run against fake workers that follow the contract.

use std::collections::VecDeque;

use proptest::{
    prelude::*,
    test_runner::{Config as Cases, RngSeed, TestRunner},
};

use super::*;

/// An update's content here is the indices of its tokens.
type Tokens = Vec<u32>;

const CAPACITIES: [Capacity; 3] = [
    Capacity { pages: 12, page_tokens: 4, max_running: 4, max_prefill_tokens: 8, max_model_len: 48 },
    Capacity { pages: 8, page_tokens: 4, max_running: 3, max_prefill_tokens: 16, max_model_len: 32 },
    Capacity { pages: 20, page_tokens: 2, max_running: 5, max_prefill_tokens: 3, max_model_len: 40 },
];

#[derive(Debug, Clone)]
enum Action {
    Submit {
        prompt: u64,
        max_tokens: u64,
        resumed: bool,
    },
    Cancel(usize),
    Step(usize),
    /// The worker's oldest report reaches the scheduler.
    Hear(usize),
    Set(usize, Condition),
    Tick(u64),
}

#[derive(Debug)]
struct Sequence {
    attempt: u32,
    lengths: Lengths,
    computed: u64,
}

#[derive(Debug, Default)]
struct FakeWorker {
    capacity: Option<Capacity>,
    drained: bool,
    sent: u64,
    budget: u64,
    inbox: VecDeque<(Change, Option<Lengths>)>,
    outbox: VecDeque<Event<Tokens>>,
    batch: BTreeMap<RequestId, Sequence>,
}

impl FakeWorker {
    fn step(&mut self, worker: WorkerId) {
        let Some(capacity) = self.capacity else { return };
        if self.inbox.is_empty() && self.batch.is_empty() {
            return;
        }
        for (change, lengths) in self.inbox.drain(..) {
            match change {
                Change::Admit { id, attempt } => {
                    let sequence = Sequence { attempt, lengths: lengths.unwrap(), computed: 0 };
                    assert!(self.batch.insert(id, sequence).is_none(), "request {id} was admitted twice");
                    assert!(self.batch.len() <= capacity.max_running);
                }
                Change::Cancel(id) => drop(self.batch.remove(&id)),
                Change::Budget(tokens) => self.budget = tokens.into(),
                Change::Drain => {}
            }
        }
        let used = |batch: &BTreeMap<_, Sequence>| -> u64 {
            batch.values().map(|sequence| sequence.computed.div_ceil(capacity.page_tokens)).sum()
        };
        let update =
            |id, attempt, drawn: Tokens, outcome| Update { id, attempt, content: drawn.clone(), drawn, outcome };
        let mut updates = Vec::new();
        let mut budget = self.budget;
        for id in self.batch.keys().copied().collect::<Vec<_>>() {
            let Some(sequence) = self.batch.get_mut(&id) else { continue };
            let left = sequence.lengths.prompt + sequence.lengths.generated - sequence.computed;
            let rows = if left == 1 { 1 } else { left.min(budget) };
            budget -= if left == 1 { 0 } else { rows };
            sequence.computed += rows;
            while used(&self.batch) > capacity.pages {
                let (victim, evicted) = self.batch.pop_last().unwrap();
                updates.push(update(victim, evicted.attempt, Vec::new(), Outcome::Preempted));
            }
            let Some(Sequence { attempt, lengths, .. }) = self.batch.get_mut(&id).filter(|_| rows == left) else {
                continue;
            };
            let drawn: Tokens = (lengths.generated as u32..lengths.max_tokens as u32).take(1).collect();
            lengths.generated += drawn.len() as u64;
            let ended = lengths.generated == lengths.max_tokens;
            updates.push(update(id, *attempt, drawn, if ended { Outcome::Ended } else { Outcome::Running }));
            if ended {
                self.batch.remove(&id);
            }
        }
        let free_pages = capacity.pages - used(&self.batch);
        self.outbox.push_back(Event::Report { worker, last_change: self.sent, free_pages, updates });
    }
}

#[derive(Debug, PartialEq)]
enum Fate {
    Finished,
    Cancelled,
    Failed(Failure),
}

#[derive(Debug)]
struct Client {
    lengths: Lengths,
    fate: Option<Fate>,
}

struct World {
    core: Core,
    workers: [FakeWorker; 3],
    clients: Vec<Client>,
    now: Duration,
    preemptions: usize,
}

impl World {
    fn new() -> Self {
        let core = Core::new(Config { max_queued_requests: 12, max_prefill_tokens: Some(6), ..Config::default() });
        Self { core, workers: Default::default(), clients: Vec::new(), now: Duration::ZERO, preemptions: 0 }
    }

    fn live(&mut self, id: RequestId) -> &mut Client {
        let client = &mut self.clients[id as usize];
        assert_eq!(client.fate, None, "request {id} was heard of after its end");
        client
    }

    fn send(&mut self, event: Event<Tokens>) {
        for command in self.core.handle(event) {
            match command {
                Command::Accept(id) => assert_eq!(self.live(id).lengths.generated, 0),
                Command::Fail(id, failure) => self.live(id).fate = Some(Fate::Failed(failure)),
                Command::Deliver { id, content, last } => {
                    let client = self.live(id);
                    for index in content {
                        assert_eq!(u64::from(index), client.lengths.generated, "a token was lost or repeated");
                        client.lengths.generated += 1;
                    }
                    if last {
                        assert_eq!(client.lengths.generated, client.lengths.max_tokens);
                        client.fate = Some(Fate::Finished);
                    }
                }
                Command::Change { worker, number, change } => {
                    let lengths =
                        if let Change::Admit { id, .. } = change { Some(self.live(id).lengths) } else { None };
                    let worker = &mut self.workers[worker as usize];
                    let capacity = worker.capacity.expect("a change went to a worker that does not serve");
                    assert!(lengths.is_none_or(|l| !worker.drained && l.longest() <= capacity.max_model_len));
                    worker.sent += 1;
                    assert_eq!(number, worker.sent);
                    worker.drained |= change == Change::Drain;
                    worker.inbox.push_back((change, lengths));
                }
            }
        }
        // No request waits while a younger one runs for the first time, unless it has run too or is too long.
        let limit = self.core.max_model_len().unwrap_or(0);
        let requests = &self.core.requests;
        let waiting = requests.iter().find(|(_, r)| r.attempt == 0 && r.lengths.longest() <= limit.min(32));
        if let Some((&id, _)) = waiting {
            assert!(requests.range(id..).all(|(_, r)| r.attempt == 0), "request {id} was passed");
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Submit { prompt, max_tokens, resumed } => {
                let lengths = Lengths { prompt, generated: 0, max_tokens };
                self.clients.push(Client { lengths, fate: None });
                self.send(Event::Submit { id: self.clients.len() as u64 - 1, lengths, resumed });
            }
            Action::Cancel(age) => {
                let Some(id) = self.clients.len().checked_sub(age + 1) else { return };
                self.clients[id].fate.get_or_insert(Fate::Cancelled);
                self.send(Event::Cancel(id as u64));
            }
            Action::Step(index) => self.workers[index].step(index as u64),
            Action::Hear(index) => {
                let Some(event) = self.workers[index].outbox.pop_front() else { return };
                if let Event::Report { updates, .. } = &event {
                    self.preemptions += updates.iter().filter(|update| update.outcome == Outcome::Preempted).count();
                }
                self.send(event);
            }
            Action::Set(index, condition) => {
                let worker = &mut self.workers[index];
                match condition {
                    // A drain is never taken back.
                    Condition::Serving { .. } if worker.drained => return,
                    Condition::Serving { capacity, .. } => worker.capacity = Some(capacity),
                    // Reports in flight are kept, as those of a frozen worker that thaws.
                    _ => {
                        let sent = if condition == Condition::Absent { 0 } else { worker.sent };
                        *worker = FakeWorker { sent, outbox: std::mem::take(&mut worker.outbox), ..Default::default() };
                    }
                }
                self.send(Event::Worker(index as u64, condition));
            }
            Action::Tick(seconds) => {
                self.now += Duration::from_secs(seconds);
                self.send(Event::Tick(self.now));
            }
        }
    }

    /// Runs with no more faults until nothing is left, and checks that nothing leaked.
    fn settle(&mut self) {
        for _ in 0..3000 {
            for index in 0..self.workers.len() {
                self.act(Action::Step(index));
                self.act(Action::Hear(index));
            }
            self.act(Action::Tick(1));
            if self.core.requests.is_empty() && self.workers.iter().all(|w| w.inbox.is_empty() && w.outbox.is_empty()) {
                break;
            }
        }
        assert!(self.clients.iter().all(|client| client.fate.is_some()), "a request never ended: {:?}", self.clients);
        assert!(self.clients.iter().all(|client| client.fate != Some(Fate::Failed(Failure::OutOfOrder))));
        assert!(self.core.requests.is_empty() && self.core.queue.is_empty());
        assert!(self.core.workers.values().all(|worker| worker.active_requests() == 0));
        assert!(self.workers.iter().all(|worker| worker.batch.is_empty()), "a worker kept a request that had ended");
    }
}

fn serve(index: usize, degraded: bool, draining: bool) -> Action {
    Action::Set(index, Condition::Serving { capacity: CAPACITIES[index], degraded, draining })
}

fn traffic() -> impl Strategy<Value = Action> {
    let submit = |(prompt, max_tokens, resumed)| Action::Submit { prompt, max_tokens, resumed };
    prop_oneof![
        2 => (1..24u64, 0..26u64, prop::bool::weighted(0.1)).prop_map(submit),
        8 => (0..3usize).prop_map(Action::Step),
        8 => (0..3usize).prop_map(Action::Hear),
    ]
}

fn fault() -> impl Strategy<Value = Action> {
    let down = prop::sample::select(vec![Condition::Absent, Condition::Loading, Condition::Unavailable]);
    prop_oneof![
        (0..8usize).prop_map(Action::Cancel),
        (0..3usize, down).prop_map(|(index, condition)| Action::Set(index, condition)),
        (0..3usize, any::<bool>(), prop::bool::weighted(0.1)).prop_map(|(index, a, b)| serve(index, a, b)),
        (0..90u64).prop_map(Action::Tick),
    ]
}

fn simulate(action: impl Strategy<Value = Action>, check: impl Fn(&World)) {
    let cases = Cases { cases: 300, rng_seed: RngSeed::Fixed(1919), failure_persistence: None, ..Cases::default() };
    let schedules = (1..=3usize, prop::collection::vec(action, 0..400));
    let outcome = TestRunner::new(cases).run(&schedules, |(workers, actions)| {
        let mut world = World::new();
        for action in (0..workers).map(|index| serve(index, false, false)).chain(actions) {
            world.act(action);
        }
        world.settle();
        check(&world);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_request_ends_exactly_once_whatever_fails() {
    let timeouts = std::cell::Cell::new(0);
    simulate(prop_oneof![8 => traffic(), 1 => fault()], |world| {
        let timed_out = world.clients.iter().filter(|client| client.fate == Some(Fate::Failed(Failure::TimedOut)));
        timeouts.set(timeouts.get() + timed_out.count());
    });
    assert!(timeouts.get() > 0, "no schedule left a request without a worker");
}

#[test]
fn every_accepted_request_finishes_under_page_pressure() {
    let preemptions = std::cell::Cell::new(0);
    simulate(traffic(), |world| {
        let served = |client: &Client| matches!(client.fate, Some(Fate::Finished | Fate::Failed(Failure::QueueFull)));
        assert!(world.clients.iter().all(served), "{:?}", world.clients);
        preemptions.set(preemptions.get() + world.preemptions);
    });
    assert!(preemptions.get() > 100, "the schedules hardly ran out of pages");
}
