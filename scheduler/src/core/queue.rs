//! The order in which one model's requests start, and each tenant's share of the waiting room.
//!
//! The tenant with the fewest requests running goes next, and equals take turns. A tenant's own requests go in order of
//! [`Standing`], then of arrival.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use super::{RequestId, TenantId};

/// However many tenants claim a share, new requests stop at this many times the limit.
const MAX_OVERFLOW: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// A suspect whose last worker ran nothing else.
    PrimeSuspect,
    Suspect,
    Started,
    Resumed,
    /// Only these count towards the queue's limit, so that a lost worker or scheduler does not fill it.
    New,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub standing: Standing,
    pub id: RequestId,
    pub tenant: TenantId,
    /// What it counts towards the queue's limit.
    pub places: usize,
}

#[derive(Debug, Default)]
struct Tenant {
    /// Its waiting requests that are not stranded.
    ready: BTreeSet<Ticket>,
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
    suspects: BTreeSet<Ticket>,
    /// Requests that a later one has passed. They come next.
    passed: Vec<Ticket>,
    /// Requests that no worker could take however idle, each with the time at which that was first seen.
    stranded: BTreeMap<Ticket, Option<Duration>>,
    waiting: usize,
    new: usize,
    /// Tenants with a new request.
    sharers: usize,
    turns: u64,
}

impl Queue {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn ready(&self) -> usize {
        self.waiting - self.stranded.len()
    }

    /// A full queue still takes a tenant's requests up to an equal share of the limit.
    pub fn is_full_for(&self, tenant: TenantId, limit: usize) -> bool {
        let own = self.tenants.get(&tenant).map_or(0, |tenant| tenant.new);
        let share = (limit / (self.sharers + usize::from(own == 0))).max(1);
        self.new >= limit && (own >= share || self.new >= limit.saturating_mul(MAX_OVERFLOW))
    }

    pub fn push(&mut self, ticket: Ticket) {
        self.edit(ticket.tenant, |tenant| {
            tenant.waiting += 1;
            tenant.new += ticket.places;
        });
        self.enter_line(ticket);
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.leave_line(ticket);
        self.stranded.remove(&ticket);
        self.edit(ticket.tenant, |tenant| {
            tenant.waiting -= 1;
            tenant.new -= ticket.places;
        });
    }

    /// Counts a waiting request as running.
    pub fn start(&mut self, ticket: Ticket) {
        self.turns += 1;
        let turn = self.turns;
        self.edit(ticket.tenant, |tenant| (tenant.running, tenant.turn) = (tenant.running + 1, turn));
        self.remove(ticket);
    }

    pub fn stop(&mut self, tenant: TenantId) {
        self.edit(tenant, |tenant| tenant.running -= 1);
    }

    /// The ready requests of all tenants but `skipped`, next first. One that has a place in front comes a second time in
    /// its usual one.
    pub fn line(&self, skipped: &[TenantId]) -> impl Iterator<Item = Ticket> {
        let front = self.suspects.iter().chain(&self.passed).filter(|ticket| !skipped.contains(&ticket.tenant));
        let tenants = self.order.iter().map(|(.., tenant)| tenant).filter(|tenant| !skipped.contains(tenant));
        front.chain(tenants.flat_map(|tenant| &self.tenants[tenant].ready)).copied()
    }

    pub fn mark_passed(&mut self, ticket: Ticket) {
        if !self.passed.contains(&ticket) {
            self.passed.push(ticket);
        }
    }

    /// The next request of each tenant and how many it runs, fewest first.
    pub fn heads(&self) -> impl Iterator<Item = (Ticket, usize)> {
        self.order.iter().filter_map(|(running, _, tenant)| Some((*self.tenants[tenant].ready.first()?, *running)))
    }

    /// The most requests that a tenant runs, and that tenant.
    pub fn busiest(&self) -> Option<(usize, TenantId)> {
        self.tenants.iter().map(|(&id, tenant)| (tenant.running, id)).max()
    }

    pub fn strand(&mut self, ticket: Ticket) {
        self.leave_line(ticket);
        self.stranded.insert(ticket, None);
    }

    /// Puts the chosen ones of the stranded requests back in line.
    pub fn rescue(&mut self, chosen: impl Fn(RequestId) -> bool) {
        let rescued: Vec<_> = self.stranded.extract_if(.., |ticket, _| chosen(ticket.id)).collect();
        rescued.into_iter().for_each(|(ticket, _)| self.enter_line(ticket));
    }

    /// The requests that have been stranded for `wait`.
    pub fn overdue(&mut self, now: Duration, wait: Duration) -> Vec<RequestId> {
        let overdue = |(ticket, since): (&Ticket, &mut Option<Duration>)| {
            (now.saturating_sub(*since.get_or_insert(now)) >= wait).then_some(ticket.id)
        };
        self.stranded.iter_mut().filter_map(overdue).collect()
    }

    fn enter_line(&mut self, ticket: Ticket) {
        self.suspects.extend((ticket.standing <= Standing::Suspect).then_some(ticket));
        self.edit(ticket.tenant, |tenant| _ = tenant.ready.insert(ticket));
    }

    fn leave_line(&mut self, ticket: Ticket) {
        self.suspects.remove(&ticket);
        self.passed.retain(|&passed| passed != ticket);
        self.edit(ticket.tenant, |tenant| _ = tenant.ready.remove(&ticket));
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
        self.sharers = self.sharers + usize::from(tenant.new > 0) - usize::from(new > 0);
        if !tenant.ready.is_empty() {
            self.order.insert((tenant.running, tenant.turn, id));
        } else if tenant.waiting + tenant.running == 0 {
            self.tenants.remove(&id);
        }
    }

    #[cfg(test)]
    pub fn is_clean(&self) -> bool {
        let kept =
            self.tenants.len() + self.order.len() + self.suspects.len() + self.passed.len() + self.stranded.len();
        kept + self.waiting + self.new + self.sharers == 0
    }
}
