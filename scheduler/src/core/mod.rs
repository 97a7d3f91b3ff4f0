//! Every decision of the scheduler, as a function from events to commands. No clock, no I/O, no wire types.
//!
//! Invariants:
//! - A request that is not cancelled ends with exactly one command, and nothing follows it.
//! - Requests are admitted oldest first. None passes an older one that a worker could serve, so none starves.
//! - Only the current attempt of a request is heard.

mod messages;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Duration,
};

pub use messages::*;
use worker::Worker;

use crate::Config;

#[derive(Debug)]
struct Request {
    lengths: Lengths,
    attempt: u32,
    lost_workers: u32,
    /// `None` while queued.
    worker: Option<WorkerId>,
    /// Since when no worker could serve it, however idle.
    stranded_since: Option<Duration>,
}

#[derive(Debug)]
pub struct Core {
    config: Config,
    requests: BTreeMap<RequestId, Request>,
    queue: BTreeSet<RequestId>,
    workers: BTreeMap<WorkerId, Worker>,
}

impl Core {
    pub fn new(config: Config) -> Self {
        Self { config, requests: BTreeMap::new(), queue: BTreeSet::new(), workers: BTreeMap::new() }
    }

    pub fn handle<P>(&mut self, event: Event<P>) -> Vec<Command<P>> {
        let mut out = Vec::new();
        match event {
            Event::Submit { id, lengths, resumed } => self.submit(id, lengths, resumed, &mut out),
            Event::Cancel(id) => self.remove(id, &mut out),
            Event::Worker(id, condition) => self.set_condition(id, condition, &mut out),
            Event::Forget(id) => {
                self.set_condition(id, Condition::Absent, &mut out);
                self.workers.remove(&id);
            }
            Event::Report { worker, last_change, free_pages, updates } => {
                if let Some(worker) = self.workers.get_mut(&worker) {
                    worker.confirm(last_change, free_pages);
                }
                for update in updates {
                    self.update(worker, update, &mut out);
                }
            }
            Event::Tick(now) => self.expire(now, &mut out),
        }
        self.admit(&mut out);
        out
    }

    pub fn queued_requests(&self) -> usize {
        self.queue.len()
    }

    /// A worker's active requests and free pages.
    pub fn load(&self, id: WorkerId) -> (usize, u64) {
        self.workers.get(&id).map_or((0, 0), |worker| (worker.active_requests(), worker.free_pages))
    }

    /// The longest request that can be served, or `None` if no worker takes any.
    pub fn max_model_len(&self) -> Option<u64> {
        self.workers.values().filter_map(Worker::open).map(|capacity| capacity.max_model_len).max()
    }

    /// Whether waiting is pointless: every worker is attached and says that it cannot serve.
    fn hopeless(&self) -> bool {
        !self.workers.is_empty() && self.workers.values().all(|worker| worker.condition == Condition::Unavailable)
    }

    fn submit<P>(&mut self, id: RequestId, lengths: Lengths, resumed: bool, out: &mut Vec<Command<P>>) {
        // After a restart, the requests that were running come back along with those that were queued.
        let queue_limit = self.config.max_queued_requests.saturating_mul(if resumed { 2 } else { 1 });
        let refusal = match self.max_model_len() {
            None if !resumed || self.hopeless() => Some(Failure::Unavailable),
            Some(limit) if !resumed && lengths.longest() > limit => Some(Failure::TooLong { limit }),
            _ if self.queue.len() >= queue_limit => Some(Failure::QueueFull),
            _ => None,
        };
        if let Some(failure) = refusal {
            return out.push(Command::Fail(id, failure));
        }
        self.requests.insert(id, Request { lengths, attempt: 0, lost_workers: 0, worker: None, stranded_since: None });
        self.queue.insert(id);
        out.push(Command::Accept(id));
    }

    /// Forgets a request, wherever it is, and has its worker drop it.
    fn remove<P>(&mut self, id: RequestId, out: &mut Vec<Command<P>>) {
        self.queue.remove(&id);
        if let Some(worker) = self.requests.remove(&id).and_then(|request| self.workers.get_mut(&request.worker?)) {
            worker.release(id);
            out.push(worker.change(Change::Cancel(id)));
        }
    }

    fn fail<P>(&mut self, id: RequestId, failure: Failure, out: &mut Vec<Command<P>>) {
        self.remove(id, out);
        out.push(Command::Fail(id, failure));
    }

    fn set_condition<P>(&mut self, id: WorkerId, condition: Condition, out: &mut Vec<Command<P>>) {
        let worker = self.workers.entry(id).or_insert_with(|| Worker::new(id));
        let before = worker.condition;
        let dropped = worker.enter(condition);
        if let Condition::Serving { capacity, draining, .. } = condition {
            if !matches!(before, Condition::Serving { .. }) {
                let budget = capacity.max_prefill_tokens.min(self.config.max_prefill_tokens.unwrap_or(u32::MAX));
                out.push(worker.change(Change::Budget(budget.max(1))));
            }
            if draining && !matches!(before, Condition::Serving { draining: true, .. }) {
                out.push(worker.change(Change::Drain));
            }
        }
        for id in dropped {
            let Some(request) = self.requests.get_mut(&id) else { continue };
            request.worker = None;
            request.lost_workers += 1;
            self.queue.insert(id);
            if request.lost_workers >= self.config.max_lost_workers {
                let failure = Failure::LostWorkers(request.lost_workers);
                self.fail(id, failure, out);
            }
        }
        if self.hopeless() {
            for id in std::mem::take(&mut self.queue) {
                self.fail(id, Failure::Unavailable, out);
            }
        }
    }

    fn update<P>(&mut self, from: WorkerId, update: Update<P>, out: &mut Vec<Command<P>>) {
        let Update { id, attempt, drawn, outcome, content } = update;
        let (Some(request), Some(worker)) = (self.requests.get_mut(&id), self.workers.get_mut(&from)) else { return };
        if request.worker != Some(from) || request.attempt != attempt {
            return;
        }
        let lengths = &mut request.lengths;
        let expected = (lengths.generated..lengths.max_tokens).take(drawn.len());
        if !drawn.iter().map(|&index| u64::from(index)).eq(expected) {
            return self.fail(id, Failure::OutOfOrder, out);
        }
        lengths.generated += drawn.len() as u64;
        out.push(Command::Deliver { id, content, last: outcome == Outcome::Ended });
        match outcome {
            Outcome::Running => worker.track(id, *lengths),
            Outcome::Preempted => {
                worker.release(id);
                request.worker = None;
                self.queue.insert(id);
            }
            Outcome::Ended => {
                worker.release(id);
                self.requests.remove(&id);
            }
        }
    }

    fn expire<P>(&mut self, now: Duration, out: &mut Vec<Command<P>>) {
        let limit = self.max_model_len();
        let mut expired = Vec::new();
        for id in &self.queue {
            let Some(request) = self.requests.get_mut(id) else { continue };
            if limit.is_some_and(|limit| request.lengths.longest() <= limit) {
                request.stranded_since = None;
            } else if now.saturating_sub(*request.stranded_since.get_or_insert(now)) >= self.config.worker_wait {
                expired.push(*id);
            }
        }
        for id in expired {
            self.fail(id, Failure::TimedOut, out);
        }
    }

    fn admit<P>(&mut self, out: &mut Vec<Command<P>>) {
        if self.queue.is_empty() {
            return;
        }
        let Some(limit) = self.max_model_len() else { return };
        let mut after = Bound::Unbounded;
        while let Some(&id) = self.queue.range((after, Bound::Unbounded)).next() {
            after = Bound::Excluded(id);
            // One that only an absent worker can hold does not keep the others waiting.
            let Some(request) = self.requests.get_mut(&id).filter(|request| request.lengths.longest() <= limit) else {
                continue;
            };
            let with_room = self.workers.iter_mut().filter(|(_, worker)| worker.has_room(request.lengths));
            let Some((&worker_id, worker)) = with_room.min_by_key(|(_, w)| (w.degraded(), w.active_requests())) else {
                return;
            };
            self.queue.remove(&id);
            request.attempt += 1;
            request.worker = Some(worker_id);
            request.stranded_since = None;
            out.push(worker.admit(id, request.attempt, request.lengths));
        }
    }
}
