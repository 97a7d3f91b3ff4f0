//! Every decision of the scheduler, as a function from events to commands. No clock, no I/O, no wire types.
//!
//! Invariants:
//! - A request that is not cancelled ends with exactly one command, and nothing follows it.
//! - A request runs only on workers of its own model, and only its current attempt is heard.
//! - A request that lacks room has a worker kept for it, so none starves.
//! - A report that only brings tokens touches its own worker and requests, and nothing else.

mod fleet;
mod messages;
mod pool;
mod queue;
mod request;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

pub use messages::*;
use pool::{Pool, Rules};

use crate::Config;

/// A worker in any condition. One that serves also has an account in its model's pool.
#[derive(Debug)]
struct Member {
    condition: Condition,
    /// What it served last, and is expected to serve again.
    model: Option<ModelId>,
    /// The number of the last change on its stream, as of when it last left a pool.
    last_change: u64,
}

#[derive(Debug)]
pub struct Core {
    rules: Rules,
    now: Duration,
    members: HashMap<WorkerId, Member>,
    pools: BTreeMap<ModelId, Pool>,
}

impl Core {
    pub fn new(config: &Config) -> Self {
        let &Config { max_queued_requests, max_prefill_tokens, worker_wait, max_lost_workers, .. } = config;
        let rules = Rules { max_queued_requests, max_prefill_tokens, worker_wait, max_lost_workers };
        Self { rules, now: Duration::ZERO, members: HashMap::new(), pools: BTreeMap::new() }
    }

    pub fn handle<P>(&mut self, event: Event<P>) -> Vec<Command<P>> {
        let mut out = Vec::new();
        match event {
            Event::Submit(submission) => {
                if !self.pools.contains_key(&submission.model) {
                    self.pool(submission.model);
                    self.review(&mut out);
                }
                self.pool(submission.model).submit(submission, &mut out);
            }
            Event::Cancel(model, id) => self.pool(model).cancel(id, &mut out),
            Event::Worker(id, condition) => self.set_condition(id, condition, &mut out),
            Event::ForgetWorker(id) => {
                self.set_condition(id, Condition::Absent, &mut out);
                self.members.remove(&id);
                self.review(&mut out);
            }
            Event::Replaced(model, replaced) => {
                self.pool(model).replaced = replaced;
                self.review(&mut out);
            }
            Event::ForgetModel(model) => drop(self.pools.remove(&model)),
            Event::Report(report) => {
                if let Some(model) = self.members.get(&report.worker).and_then(|member| member.model) {
                    self.pool(model).report(report, &mut out);
                }
            }
            Event::Tick(now) => {
                self.now = now;
                self.pools.values_mut().for_each(|pool| pool.tick(now, &mut out));
            }
        }
        out
    }

    pub fn census(&self, model: ModelId) -> Census {
        self.pools.get(&model).map(Pool::census).unwrap_or_default()
    }

    /// A worker's active requests and free pages.
    pub fn load(&self, id: WorkerId) -> (usize, u64) {
        let pool = self.members.get(&id).and_then(|member| self.pools.get(&member.model?));
        pool.and_then(|pool| pool.fleet.get(id)).map_or((0, 0), |worker| (worker.requests().len(), worker.free_pages))
    }

    fn pool(&mut self, model: ModelId) -> &mut Pool {
        self.pools.entry(model).or_insert_with(|| Pool::new(self.rules, self.now))
    }

    fn set_condition<P>(&mut self, id: WorkerId, condition: Condition, out: &mut Vec<Command<P>>) {
        let serving = if let Condition::Serving(serving) = condition { Some(serving) } else { None };
        let Member { mut model, mut last_change, .. } =
            self.members.remove(&id).unwrap_or(Member { condition, model: None, last_change: 0 });
        if let Some(old) = model.filter(|&old| serving.is_none_or(|serving| serving.model != old)) {
            last_change = self.pool(old).leave(id, out).unwrap_or(last_change);
        }
        if let Some(serving) = serving {
            model = Some(serving.model);
            self.pool(serving.model).enlist(id, serving, last_change, out);
        }
        // Changes are numbered for each stream.
        let last_change = if condition == Condition::Absent { 0 } else { last_change };
        self.members.insert(id, Member { condition, model, last_change });
        self.review(out);
    }

    /// Tells each pool whether all the workers that might be its own say that they cannot serve.
    fn review<P>(&mut self, out: &mut Vec<Command<P>>) {
        for (&model, pool) in &mut self.pools {
            let mut own = self.members.values().filter(|member| member.model.is_none_or(|own| own == model)).peekable();
            let hopeless = own.peek().is_some() && own.all(|member| member.condition == Condition::Unavailable);
            pool.review(hopeless, out);
        }
    }
}
