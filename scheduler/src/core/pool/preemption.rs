//! Which running requests make way for a waiting one, as they may go on for minutes.
//!
//! Slots and KV pages are shared between tenants by max-min fairness. Requests that cannot run side by side get time
//! slices, here called turns. A turn begins with the first token and lasts at least as long as the prefill before it,
//! so every request advances and at most half of the time goes to recomputing.

use std::{collections::BTreeMap, time::Duration};

use super::{Pool, admission::MAX_BLOCKED};
use crate::core::{Change, Command, RequestId, TenantId, queue::Ticket, request::Request, worker::Worker};

/// How long a tenant waits for its share to come by itself.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The turn of a request whose tenant holds too many pages. It doubles each time, up to a full turn.
const MIN_TURN: Duration = Duration::from_secs(2);
/// The turn of a request within its share.
const FULL_TURN: Duration = Duration::from_secs(10);
/// How long a tenant that runs nothing lets others go first, if it asks for more than its share.
const MAX_YIELD: Duration = Duration::from_secs(5);
/// Pages that a preemption tries to leave free for each request that stays.
const HEADROOM_PAGES: u64 = 4;

/// How a worker's pages are divided, as a waiting request sees it.
struct Shares {
    /// A prefix counts for each request that shares it, as it does in admission.
    held: BTreeMap<TenantId, u64>,
    equal: u64,
    /// What the request's tenant holds, and what it would with the request.
    own: u64,
    wanted: u64,
    /// Its tenant has nothing there, and it has lacked pages for [`MAX_YIELD`].
    is_overdue: bool,
}

impl Pool {
    pub(super) fn make_room<P>(&mut self, out: &mut Vec<Command<P>>) {
        if !self.recalled.is_empty() {
            return;
        }
        // Claims on workers change with time.
        self.heir = None;
        if !self.blocked.is_empty() {
            self.admit(out);
        }
        if let Some(victims) = self.clear_for_suspect() {
            self.recall(&victims, out);
        } else if let Some((heir, victims)) = self.free_pages() {
            self.requests.entry(heir.id).and_modify(|request| request.turns += 1);
            for &id in &victims {
                // As after an eviction, it comes back only if that leaves the batch room to grow.
                self.requests.entry(id).and_modify(|it| (it.turns, it.evictions) = (it.turns + 1, it.evictions.max(1)));
            }
            self.recall_for(heir, &victims, out);
        } else if let Some((heir, victim)) = self.free_slot() {
            self.recall_for(heir, &[victim], out);
        }
    }

    /// Whether a request that lacks pages on this worker may keep other tenants from starting there.
    pub(super) fn may_close(&self, request: &Request, worker: &Worker) -> bool {
        let shares = self.shares(request, worker);
        // Among short replies its pages come by themselves, sooner than yielding would bring them.
        let is_fresh = request.turns == 0 && request.blocked_since.is_some_and(|since| self.now < since + TIMEOUT);
        let has_claim = shares.wanted <= shares.equal || (is_fresh && shares.own == 0) || shares.is_overdue;
        has_claim || request.is_suspect() || self.heir == Some(request.id)
    }

    fn recall_for<P>(&mut self, heir: Ticket, victims: &[RequestId], out: &mut Vec<Command<P>>) {
        // Otherwise the victims could be first in line for the room that they leave.
        self.queue.mark_passed(heir);
        self.heir = Some(heir.id);
        self.recall(victims, out);
    }

    fn recall<P>(&mut self, victims: &[RequestId], out: &mut Vec<Command<P>>) {
        for &id in victims {
            let Some(worker) = self.requests[&id].worker else { continue };
            self.recalled.insert(id);
            out.extend(self.fleet.edit(worker, |worker| worker.change(Change::Preempt(id))));
        }
    }

    /// The requests on the worker that is kept for a suspect, which must run alone.
    fn clear_for_suspect(&self) -> Option<Vec<RequestId>> {
        let first = self.blocked.first().filter(|blocked| self.requests[&blocked.ticket.id].is_suspect())?;
        Some(self.fleet.get(first.kept?)?.requests().collect())
    }

    /// The first request that lacks pages and can have them, and those that must leave for it.
    fn free_pages(&self) -> Option<(Ticket, Vec<RequestId>)> {
        self.blocked.iter().find_map(|blocked| {
            let needy = self.waited(blocked.ticket, TIMEOUT)?;
            Some((blocked.ticket, self.page_victims(needy, self.fleet.get(blocked.kept?)?)?))
        })
    }

    /// The youngest requests of the tenants that hold most. `None` unless those that may be preempted free enough.
    fn page_victims(&self, needy: &Request, worker: &Worker) -> Option<Vec<RequestId>> {
        let Shares { mut held, equal, own, wanted, is_overdue } = self.shares(needy, worker);
        // Tenants of much the same size only take full turns, or a busy server would do little but recompute.
        let far_more = (2 * wanted).min(worker.serving.capacity.pages / 2);
        let too_much = equal.max(far_more).max(if own > 0 { wanted } else { 0 });
        let mut others = Vec::from_iter(worker.requests().map(|id| &self.requests[&id]));
        let (mut victims, mut freed, shortfall) = (Vec::new(), 0, worker.shortfall(needy));
        // The newcomer is the first that its worker would evict, so those that stay should have room to grow.
        while freed < shortfall + HEADROOM_PAGES * others.len() as u64 {
            let may_leave = |request: &&&Request| {
                let turn =
                    request.turns.checked_sub(1).map(|earlier| MIN_TURN.saturating_mul(2u32.saturating_pow(earlier)));
                let is_due = turn.is_none_or(|turn| request.has_had(turn.min(FULL_TURN), self.now));
                let is_greedy = held[&request.tenant] > too_much && is_due;
                let yields = is_greedy || (is_overdue && request.has_had(FULL_TURN, self.now));
                yields && request.tenant != needy.tenant && !request.is_suspect()
            };
            let Some(&victim) = others.iter().filter(may_leave).max_by_key(|it| (held[&it.tenant], it.rank)) else {
                break;
            };
            others.retain(|other| other.id != victim.id);
            held.entry(victim.tenant).and_modify(|pages| *pages -= worker.pages_held(victim));
            freed += worker.pages_held(victim);
            victims.push(victim.id);
        }
        (!victims.is_empty() && (freed >= shortfall || others.is_empty())).then_some(victims)
    }

    /// A request that lacks a slot, and one that must give up its own: the youngest of a tenant that runs at least two
    /// more or, for a tenant that runs nothing, whichever has had its full turn.
    fn free_slot(&self) -> Option<(Ticket, RequestId)> {
        let (most, greedy) = self.queue.busiest()?;
        let lacks_pages = |ticket| self.blocked.iter().any(|it| it.ticket == ticket && it.kept.is_some());
        let heads = self.queue.heads().filter(|&(ticket, _)| !lacks_pages(ticket));
        heads.take(MAX_BLOCKED).find_map(|(ticket, running)| {
            let needy = self.waited(ticket, TIMEOUT)?;
            let would_help = |request: &&Request| {
                let Some(worker) = request.worker.and_then(|id| self.fleet.get(id)) else { return false };
                let is_in_reach = worker.vacancy().is_none() && needy.lengths.longest() <= worker.limit();
                // If it has lacked pages too, the victim might take the slot straight back.
                is_in_reach && !request.is_suspect() && (needy.blocked_since.is_none() || self.may_close(needy, worker))
            };
            let victim = if most >= running + 2 {
                let candidates = self.requests.values().filter(|request| request.tenant == greedy);
                candidates.filter(would_help).max_by_key(|request| request.rank)
            } else {
                self.waited(ticket, MAX_YIELD).filter(|_| running == 0)?;
                let candidates = self.requests.values().filter(|request| request.has_had(FULL_TURN, self.now));
                candidates.filter(would_help).min_by_key(|request| (request.started_at, request.rank))
            };
            Some((ticket, victim?.id))
        })
    }

    fn waited(&self, ticket: Ticket, time: Duration) -> Option<&Request> {
        self.requests.get(&ticket.id).filter(|request| self.now >= request.waiting_since + time)
    }

    fn shares(&self, needy: &Request, worker: &Worker) -> Shares {
        let mut held = BTreeMap::from([(needy.tenant, 0)]);
        for request in worker.requests().map(|id| &self.requests[&id]) {
            *held.entry(request.tenant).or_default() += worker.pages_held(request);
        }
        // A tenant that is alone counts on one more to come.
        let equal = worker.serving.capacity.pages / held.len().max(2) as u64;
        let own = held[&needy.tenant];
        let is_overdue = own == 0 && needy.blocked_since.is_some_and(|since| self.now >= since + MAX_YIELD);
        Shares { held, equal, own, wanted: own + worker.pages_wanted(needy), is_overdue }
    }
}
