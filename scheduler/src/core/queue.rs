//! One model's waiting queue, with fair share between tenants.
//!
//! The tenant with the fewest requests running goes next, and equals go round-robin. A tenant's own requests go by
//! [`Priority`], and then first come, first served. Each tenant also has a share of the queue's length limit.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use super::{RequestId, TenantId};

/// However many tenants claim a share, new requests stop at this many times the limit.
const MAX_OVERFLOW: usize = 4;

/// Highest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A suspected poison request whose last worker ran nothing else.
    LoneSuspect,
    Suspect,
    Started,
    Resumed,
    /// Only these count towards the queue's limit, so that a lost worker or scheduler does not fill it.
    New,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueEntry {
    pub priority: Priority,
    pub id: RequestId,
    pub tenant: TenantId,
    /// What it counts towards the queue's limit.
    pub weight: usize,
}

#[derive(Debug, Default)]
struct Tenant {
    /// Its waiting requests that are not parked.
    ready: BTreeSet<QueueEntry>,
    waiting: usize,
    new: usize,
    running: usize,
    /// When it last started a request, or else when it came.
    turn: u64,
}

#[derive(Debug, Default)]
pub struct Queue {
    tenants: HashMap<TenantId, Tenant>,
    /// Tenants with a ready request, by how many they run and then by turn.
    order: BTreeSet<(usize, u64, TenantId)>,
    /// These come before all others: the sooner one is tried, the less likely it is that an unrelated fault hits it.
    suspects: BTreeSet<QueueEntry>,
    /// Requests that a later one has bypassed. They come next.
    bypassed: Vec<QueueEntry>,
    /// Requests that no worker could take however idle, each with the time at which that was first seen.
    parked: BTreeMap<QueueEntry, Option<Duration>>,
    waiting: usize,
    new: usize,
    /// Tenants with a new request.
    tenants_with_new: usize,
    turns: u64,
}

impl Queue {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn ready(&self) -> usize {
        self.waiting - self.parked.len()
    }

    /// A full queue still takes a tenant's requests up to an equal share of the limit.
    pub fn is_full_for(&self, tenant: TenantId, limit: usize) -> bool {
        let own = self.tenants.get(&tenant).map_or(0, |tenant| tenant.new);
        let share = (limit / (self.tenants_with_new + usize::from(own == 0))).max(1);
        self.new >= limit && (own >= share || self.new >= limit.saturating_mul(MAX_OVERFLOW))
    }

    pub fn push(&mut self, entry: QueueEntry) {
        self.edit(entry.tenant, |tenant| {
            tenant.waiting += 1;
            tenant.new += entry.weight;
        });
        self.mark_ready(entry);
    }

    pub fn remove(&mut self, entry: QueueEntry) {
        self.unmark_ready(entry);
        self.parked.remove(&entry);
        self.edit(entry.tenant, |tenant| {
            tenant.waiting -= 1;
            tenant.new -= entry.weight;
        });
    }

    /// Counts a waiting request as running.
    pub fn start(&mut self, entry: QueueEntry) {
        self.turns += 1;
        let turn = self.turns;
        self.edit(entry.tenant, |tenant| (tenant.running, tenant.turn) = (tenant.running + 1, turn));
        self.remove(entry);
    }

    pub fn stop(&mut self, tenant: TenantId) {
        self.edit(tenant, |tenant| tenant.running -= 1);
    }

    /// The ready requests of all tenants but `skipped`, next first. One that has a place in front comes a second time
    /// in its usual one.
    pub fn in_order(&self, skipped: &[TenantId]) -> impl Iterator<Item = QueueEntry> {
        let front = self.suspects.iter().chain(&self.bypassed).filter(|entry| !skipped.contains(&entry.tenant));
        let tenants = self.order.iter().map(|(.., tenant)| tenant).filter(|tenant| !skipped.contains(tenant));
        front.chain(tenants.flat_map(|tenant| &self.tenants[tenant].ready)).copied()
    }

    pub fn mark_bypassed(&mut self, entry: QueueEntry) {
        if !self.bypassed.contains(&entry) {
            self.bypassed.push(entry);
        }
    }

    /// The next request of each tenant and how many it runs, fewest first.
    pub fn next_per_tenant(&self) -> impl Iterator<Item = (QueueEntry, usize)> {
        self.order.iter().filter_map(|(running, _, tenant)| Some((*self.tenants[tenant].ready.first()?, *running)))
    }

    /// The most requests that a tenant runs, and that tenant.
    pub fn busiest(&self) -> Option<(usize, TenantId)> {
        self.tenants.iter().map(|(&id, tenant)| (tenant.running, id)).max()
    }

    pub fn park(&mut self, entry: QueueEntry) {
        self.unmark_ready(entry);
        self.parked.insert(entry, None);
    }

    /// Puts the chosen ones of the parked requests back in the queue.
    pub fn unpark(&mut self, chosen: impl Fn(RequestId) -> bool) {
        let unparked: Vec<_> = self.parked.extract_if(.., |entry, _| chosen(entry.id)).collect();
        unparked.into_iter().for_each(|(entry, _)| self.mark_ready(entry));
    }

    /// The requests that have been parked for `wait`.
    pub fn overdue(&mut self, now: Duration, wait: Duration) -> Vec<RequestId> {
        let overdue = |(entry, since): (&QueueEntry, &mut Option<Duration>)| {
            (now.saturating_sub(*since.get_or_insert(now)) >= wait).then_some(entry.id)
        };
        self.parked.iter_mut().filter_map(overdue).collect()
    }

    fn mark_ready(&mut self, entry: QueueEntry) {
        self.suspects.extend((entry.priority <= Priority::Suspect).then_some(entry));
        self.edit(entry.tenant, |tenant| _ = tenant.ready.insert(entry));
    }

    fn unmark_ready(&mut self, entry: QueueEntry) {
        self.suspects.remove(&entry);
        self.bypassed.retain(|&bypassed| bypassed != entry);
        self.edit(entry.tenant, |tenant| _ = tenant.ready.remove(&entry));
    }

    /// Keeps the order and the totals in step with a change to a tenant.
    fn edit(&mut self, id: TenantId, edit: impl FnOnce(&mut Tenant)) {
        let tenant = self.tenants.entry(id).or_insert_with(|| {
            self.turns += 1;
            Tenant { turn: self.turns, ..Tenant::default() }
        });
        let Tenant { waiting, new, running, turn, .. } = *tenant;
        self.order.remove(&(running, turn, id));
        edit(tenant);
        self.waiting = self.waiting + tenant.waiting - waiting;
        self.new = self.new + tenant.new - new;
        self.tenants_with_new = self.tenants_with_new + usize::from(tenant.new > 0) - usize::from(new > 0);
        if !tenant.ready.is_empty() {
            self.order.insert((tenant.running, tenant.turn, id));
        } else if tenant.waiting + tenant.running == 0 {
            self.tenants.remove(&id);
        }
    }

    #[cfg(test)]
    pub fn is_clean(&self) -> bool {
        let kept =
            self.tenants.len() + self.order.len() + self.suspects.len() + self.bypassed.len() + self.parked.len();
        kept + self.waiting + self.new + self.tenants_with_new == 0
    }
}
