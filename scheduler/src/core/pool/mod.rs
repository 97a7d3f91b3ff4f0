//! Continuous batching for one model: requests join and leave its workers' running batches between steps.
//!
//! This file holds a request's life cycle. `admission` decides which requests start, and `preemption` which make way.

mod admission;
mod preemption;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{messages::*, queue::Queue, replica_set::ReplicaSet, request::Request, worker::Worker};
use admission::Blocked;

/// Resumed requests were running or queued before, so only a bound on memory applies to them.
const MAX_RESUMED: usize = 1 << 17;

/// As in [`crate::Config`].
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_queued_requests: usize,
    pub max_prefill_tokens: Option<u32>,
    pub worker_wait: Duration,
    pub max_lost_workers: u32,
}

#[derive(Debug)]
pub struct Pool {
    limits: Limits,
    now: Duration,
    requests: HashMap<RequestId, Request>,
    pub queue: Queue,
    pub replicas: ReplicaSet,
    /// The longest request that a worker takes now, and the last such length that was not 0.
    limit: u64,
    last_limit: u64,
    pub replaced: bool,
    /// Set while no worker can be expected. Requests then fail at once instead of waiting.
    fail_fast: Option<Failure>,
    /// The first waiting requests, for which no worker had room.
    blocked: Vec<Blocked>,
    /// Requests for which a `Preempt` is on its way.
    preempting: HashSet<RequestId>,
    /// The request that they make way for.
    preemptor: Option<RequestId>,
    admissions: u64,
    /// How often the waiting queue has been scanned.
    pub rounds: u64,
}

impl Pool {
    pub fn new(limits: Limits, now: Duration) -> Self {
        Self {
            limits,
            now,
            requests: HashMap::new(),
            queue: Queue::default(),
            replicas: ReplicaSet::default(),
            limit: 0,
            last_limit: 0,
            replaced: false,
            fail_fast: None,
            blocked: Vec::new(),
            preempting: HashSet::new(),
            preemptor: None,
            admissions: 0,
            rounds: 0,
        }
    }

    pub fn stats(&self) -> Stats {
        let queued = self.queue.waiting();
        Stats { queued, running: self.requests.len() - queued, max_model_len: self.last_limit }
    }

    pub fn submit<P>(&mut self, submission: Submission, out: &mut Vec<Command<P>>) {
        let id = submission.id;
        if let Some(failure) = self.fail_fast.or_else(|| self.refusal(&submission)) {
            return out.push(Command::Fail(id, failure));
        }
        let request = Request::new(submission, self.now);
        self.queue.push(request.queue_entry());
        self.requests.insert(id, request);
        out.push(Command::Accept(id));
        self.admit(out);
    }

    fn refusal(&self, submission: &Submission) -> Option<Failure> {
        if submission.resumed {
            return (self.queue.waiting() >= MAX_RESUMED).then_some(Failure::QueueFull);
        }
        if (1..submission.lengths.longest()).contains(&self.last_limit) {
            return Some(Failure::TooLong { limit: self.last_limit });
        }
        self.queue.is_full_for(submission.tenant, self.limits.max_queued_requests).then_some(Failure::QueueFull)
    }

    pub fn cancel<P>(&mut self, id: RequestId, out: &mut Vec<Command<P>>) {
        self.remove(id, out);
        self.admit(out);
    }

    /// Registers a worker that serves, or a change in how it does. One that is `held` gets no new request, but is not
    /// told to drain. [`Self::reevaluate`] must follow.
    pub fn register<P>(
        &mut self,
        id: WorkerId,
        serving: Serving,
        held: bool,
        last_change: u64,
        out: &mut Vec<Command<P>>,
    ) {
        let before = self.replicas.get(id).map(|worker| worker.serving);
        if before.is_none() {
            self.replicas.insert(id, Worker::new(id, serving, last_change));
        }
        // Chunked prefill: the worker cuts prompts so that no step has more prompt tokens than this.
        let budget = serving.capacity.max_prefill_tokens.min(self.limits.max_prefill_tokens.unwrap_or(u32::MAX));
        let drained = before.is_some_and(|before| before.draining);
        self.replicas.edit(id, |worker| {
            worker.serving = Serving { draining: serving.draining || drained, ..serving };
            worker.held = held;
            out.extend(before.is_none().then(|| worker.change(Change::Budget(budget.max(1)))));
            out.extend((serving.draining && !drained).then(|| worker.change(Change::Drain)));
        });
    }

    /// Requeues the requests of a worker that no longer serves, cancels them there if it `keeps_them`, and returns
    /// the number of its last change. [`Self::reevaluate`] must follow.
    pub fn leave<P>(&mut self, id: WorkerId, keeps_them: bool, out: &mut Vec<Command<P>>) -> Option<u64> {
        let mut worker = self.replicas.remove(id)?;
        let kept: Vec<_> = worker.requests().filter(|_| keeps_them).collect();
        out.extend(kept.into_iter().map(|id| worker.change(Change::Cancel(id))));
        let cause = if worker.is_closed() { Cause::Drained } else { Cause::Lost };
        for id in worker.requests() {
            let Some(request) = self.requests.get_mut(&id) else { continue };
            if cause == Cause::Lost {
                request.lose_worker(worker.requests().len() == 1);
            }
            if request.is_poison(self.limits.max_lost_workers) {
                let failure = Failure::LostWorkers(request.losses);
                self.fail(id, failure, out);
            } else {
                self.requeue(id, cause, out);
            }
        }
        Some(worker.last_change)
    }

    /// Looks at the waiting requests again, after a change among the workers.
    pub fn reevaluate<P>(&mut self, all_unavailable: bool, out: &mut Vec<Command<P>>) {
        let before = (self.limit, self.fail_fast);
        self.limit = self.replicas.workers().map(Worker::limit).max().unwrap_or(0);
        if self.limit > 0 {
            self.last_limit = self.limit;
        }
        let replaced = (self.replaced && self.limit == 0).then_some(Failure::Replaced);
        self.fail_fast = replaced.or(all_unavailable.then_some(Failure::Unavailable));
        if before != (self.limit, self.fail_fast) {
            self.queue.unpark(|id| self.fail_fast.is_some() || self.requests[&id].lengths.longest() <= self.limit);
        }
        self.admit(out);
    }

    pub fn report<P>(&mut self, report: Report<P>, out: &mut Vec<Command<P>>) {
        let Report { worker, last_change, free_pages, prefixes_added, prefixes_dropped, updates } = report;
        self.replicas.edit(worker, |worker| worker.confirm(last_change, free_pages));
        self.replicas.note_prefixes(worker, &prefixes_added, &prefixes_dropped);
        let running = self.stats().running;
        out.reserve(updates.len());
        updates.into_iter().for_each(|update| self.update(worker, update, out));
        if self.stats().running < running || self.could_admit_to(worker) {
            self.admit(out);
        }
    }

    pub fn tick<P>(&mut self, now: Duration, out: &mut Vec<Command<P>>) {
        self.now = now;
        for id in self.queue.overdue(now, self.limits.worker_wait) {
            self.fail(id, Failure::TimedOut, out);
        }
        self.preempt_if_needed(out);
    }

    fn update<P>(&mut self, from: WorkerId, update: Update<P>, out: &mut Vec<Command<P>>) {
        let Update { id, attempt, generated, outcome, content } = update;
        let is_current = |request: &&mut Request| request.worker == Some(from) && request.attempt == attempt;
        let Some(request) = self.requests.get_mut(&id).filter(is_current) else { return };
        if !request.advance(&generated, self.now) {
            return self.fail(id, Failure::OutOfOrder, out);
        }
        out.push(Command::Deliver { id, content, last: outcome == Outcome::Ended });
        match outcome {
            Outcome::Running => _ = self.replicas.edit(from, |worker| worker.track(request)),
            Outcome::Preempted => {
                request.evictions += u32::from(!self.preempting.contains(&id));
                self.requeue(id, Cause::Preempted, out);
            }
            Outcome::Ended => _ = self.forget(id),
        }
    }

    fn requeue<P>(&mut self, id: RequestId, cause: Cause, out: &mut Vec<Command<P>>) {
        let Some(mut request) = self.forget(id) else { return };
        (request.worker, request.waiting_since) = (None, self.now);
        self.queue.push(request.queue_entry());
        self.requests.insert(id, request);
        out.push(Command::Requeued(id, cause));
    }

    /// Removes a request from the pool, wherever it is.
    fn forget(&mut self, id: RequestId) -> Option<Request> {
        let request = self.requests.remove(&id)?;
        match request.worker {
            Some(worker) => {
                self.replicas.edit(worker, |worker| worker.release(id));
                self.preempting.remove(&id);
                self.queue.stop(request.tenant);
            }
            None => self.queue.remove(request.queue_entry()),
        }
        Some(request)
    }

    /// Also has its worker drop it.
    fn remove<P>(&mut self, id: RequestId, out: &mut Vec<Command<P>>) {
        if let Some(worker) = self.forget(id).and_then(|request| request.worker) {
            out.extend(self.replicas.edit(worker, |worker| worker.change(Change::Cancel(id))));
        }
    }

    fn fail<P>(&mut self, id: RequestId, failure: Failure, out: &mut Vec<Command<P>>) {
        self.remove(id, out);
        out.push(Command::Fail(id, failure));
    }

    /// Whether nothing is left of any request.
    #[cfg(test)]
    pub fn is_clean(&self) -> bool {
        let kept = self.requests.len() + self.blocked.len() + self.preempting.len();
        kept == 0 && self.queue.is_clean() && self.replicas.workers().all(Worker::is_clean)
    }
}
