//! Every decision of the scheduler, as a function from events to commands. No clock, no I/O, no wire types.
//!
//! Invariants:
//! - A request that is not cancelled ends with exactly one command, and nothing follows it.
//! - A request runs only on workers of its own model, and only reports of its current attempt count.
//! - A request that lacks room has a worker reserved for it, so none starves.
//! - No tenant waits out another's reply for a slot or for pages, and a request advances in each of its time slices.
//! - A group runs requests only while it has every stage, and is one replica: its first stage stands for it.
//! - A report that only brings tokens touches its own worker and requests, and nothing else.

mod groups;
mod messages;
mod pool;
mod queue;
mod replica_set;
mod request;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use groups::Groups;
pub use messages::*;
use pool::{Limits, Pool};

use crate::Config;

/// A worker in any condition. One that serves also has an entry in its model's pool.
#[derive(Debug, Default)]
struct Member {
    /// As it reports itself.
    own: Condition,
    /// As a replica, which for a stage depends on its group.
    condition: Condition,
    /// What it claims, or claimed last.
    position: Option<StagePosition>,
    /// What it served last, and is expected to serve again.
    model: Option<ModelId>,
    /// The number of the last change on its stream, as of when it last left a pool.
    last_change: u64,
    /// How many workers had joined when it did, itself included, and when it was last lost.
    joined: u64,
    lost: Option<u64>,
}

#[derive(Debug)]
pub struct Core {
    limits: Limits,
    now: Duration,
    members: HashMap<WorkerId, Member>,
    pools: BTreeMap<ModelId, Pool>,
    groups: Groups,
    /// Workers that drain, and may be yet to be told so.
    leaving: BTreeSet<WorkerId>,
    joins: u64,
}

impl Core {
    pub fn new(config: &Config) -> Self {
        let &Config { max_queued_requests, max_prefill_tokens, worker_wait, max_lost_workers, .. } = config;
        let limits = Limits { max_queued_requests, max_prefill_tokens, worker_wait, max_lost_workers };
        let (members, pools, groups, leaving) = Default::default();
        Self { limits, now: Duration::ZERO, members, pools, groups, leaving, joins: 0 }
    }

    pub fn handle<P>(&mut self, event: Event<P>) -> Vec<Command<P>> {
        let mut out = Vec::new();
        match event {
            Event::Submit(submission) => {
                if !self.pools.contains_key(&submission.model) {
                    self.pool(submission.model);
                    self.reevaluate(&mut out);
                }
                self.pool(submission.model).submit(submission, &mut out);
            }
            Event::Cancel(model, id) => self.pool(model).cancel(id, &mut out),
            Event::Worker(id, condition) => self.set_condition(id, condition, &mut out),
            Event::ClaimStage(id, position) => {
                self.set_condition(id, Condition::Absent, &mut out);
                self.members.entry(id).or_default().position = Some(position.clone());
                self.groups.claim(id, position);
            }
            Event::ForgetWorker(id) => {
                self.set_condition(id, Condition::Absent, &mut out);
                self.members.remove(&id);
                self.reevaluate(&mut out);
            }
            Event::Replaced(model, replaced) => {
                self.pool(model).replaced = replaced;
                self.reevaluate(&mut out);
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
        self.release_stages(&mut out);
        out
    }

    /// The worker at each stage of a group.
    pub fn stages(&self, group: &str) -> Vec<Option<WorkerId>> {
        self.groups.stages(group)
    }

    pub fn stats(&self, model: ModelId) -> Stats {
        self.pools.get(&model).map(Pool::stats).unwrap_or_default()
    }

    /// A worker's active requests and free pages.
    pub fn load(&self, id: WorkerId) -> (usize, u64) {
        let pool = self.members.get(&id).and_then(|member| self.pools.get(&member.model?));
        pool.and_then(|pool| pool.replicas.get(id))
            .map_or((0, 0), |worker| (worker.requests().len(), worker.free_pages))
    }

    fn pool(&mut self, model: ModelId) -> &mut Pool {
        self.pools.entry(model).or_insert_with(|| Pool::new(self.limits, self.now))
    }

    fn set_condition<P>(&mut self, id: WorkerId, own: Condition, out: &mut Vec<Command<P>>) {
        let member = self.members.entry(id).or_insert_with(|| {
            self.joins += 1;
            Member { joined: self.joins, ..Member::default() }
        });
        if own == Condition::Absent && member.own != Condition::Absent {
            member.lost = Some(self.joins);
        }
        let drains = |condition| match condition {
            Condition::Serving(Serving { draining, .. }) | Condition::LaterStage { draining, .. } => draining,
            _ => false,
        };
        if !drains(own) {
            self.leaving.remove(&id);
        } else if !drains(member.own) {
            self.leaving.insert(id);
        }
        member.own = own;
        let group = member.position.as_ref().map(|position| position.group.clone());
        if own == Condition::Absent {
            group.iter().for_each(|group| self.groups.withdraw(id, group));
        }
        if !group.as_ref().is_some_and(|group| self.groups.claimants(group).contains(&id)) {
            // A stage that was lost may come back as a whole worker.
            member.position.take_if(|_| own != Condition::Absent);
            self.set_replica_condition(id, own, false, out);
        }
        group.iter().for_each(|group| self.regroup(group, out));
        self.reevaluate(out);
    }

    fn regroup<P>(&mut self, group: &str, out: &mut Vec<Command<P>>) {
        let stages = self.groups.stages(group);
        let own = |stage: &Option<WorkerId>| stage.map_or(Condition::Absent, |id| self.members[&id].own);
        let (condition, held) = groups::combine(&stages.iter().map(own).collect::<Vec<_>>());
        for id in self.groups.claimants(group) {
            match stages.iter().position(|&stage| stage == Some(id)) {
                Some(0) => self.set_replica_condition(id, condition, held, out),
                Some(_) => self.set_replica_condition(id, self.members[&id].own, false, out),
                None => self.set_replica_condition(id, Condition::Unavailable, false, out),
            }
        }
    }

    /// Gives a worker its condition as a replica.
    fn set_replica_condition<P>(&mut self, id: WorkerId, condition: Condition, held: bool, out: &mut Vec<Command<P>>) {
        let serving = if let Condition::Serving(serving) = condition { Some(serving) } else { None };
        let mut member = self.members.remove(&id).unwrap_or_default();
        if let Some(old) = member.model.filter(|&old| serving.is_none_or(|serving| serving.model != old)) {
            // One that still serves by its own account has not dropped its requests.
            let keeps_them = serving.is_none() && matches!(member.own, Condition::Serving(_));
            member.last_change = self.pool(old).leave(id, keeps_them, out).unwrap_or(member.last_change);
        }
        if let Some(serving) = serving {
            member.model = Some(serving.model);
            self.pool(serving.model).register(id, serving, held, member.last_change, out);
        }
        // Changes are numbered for each stream.
        let last_change = if condition == Condition::Absent { 0 } else { member.last_change };
        self.members.insert(id, Member { condition, last_change, ..member });
    }

    /// Lets a stage that drains go, once its group runs nothing. A replica that serves is told by its pool.
    fn release_stages<P>(&mut self, out: &mut Vec<Command<P>>) {
        let is_needed = |id: &WorkerId| {
            let stages =
                self.members[id].position.as_ref().map_or(Vec::new(), |position| self.groups.stages(&position.group));
            stages.get(1..).is_some_and(|later| later.contains(&Some(*id)))
                && stages[0].is_some_and(|first| self.load(first).0 > 0)
        };
        for worker in self.leaving.iter().copied().filter(|id| !is_needed(id)).collect::<Vec<_>>() {
            self.leaving.remove(&worker);
            let member = self.members.entry(worker).or_default();
            if !matches!(member.condition, Condition::Serving(_)) {
                member.last_change += 1;
                out.push(Command::Change { worker, number: member.last_change, change: Change::Drain });
            }
        }
    }

    /// Tells each pool whether all the workers that might be its own say that they cannot serve.
    fn reevaluate<P>(&mut self, out: &mut Vec<Command<P>>) {
        for (&model, pool) in &mut self.pools {
            let replicas =
                self.members.values().filter(|member| member.position.as_ref().is_none_or(|it| it.index == 0));
            let own = Vec::from_iter(replicas.filter(|member| member.model.is_none_or(|own| own == model)));
            pool.reevaluate(are_all_unavailable(&own), out);
        }
    }
}

/// Whether none of these workers is worth waiting for. One that was lost is, until another has joined in its place: a
/// worker may come back under a new id.
fn are_all_unavailable(members: &[&Member]) -> bool {
    let is_unavailable = |member: &&&Member| member.condition == Condition::Unavailable;
    let Some(newest) = members.iter().filter(is_unavailable).map(|member| member.joined).max() else { return false };
    members.iter().all(|member| match member.condition {
        Condition::Unavailable => true,
        Condition::Absent => member.lost.is_some_and(|lost| lost < newest),
        _ => false,
    })
}
