//! Preemption for fair share: which running requests make way for a waiting one, as they may go on for minutes.
//!
//! Slots and KV pages are shared between tenants by max-min fairness. A preempted request is recomputed when it
//! resumes. Requests that cannot run side by side get time slices. A slice begins with the first token and lasts at
//! least as long as the prefill before it, so every request advances and at most half of the time goes to recomputing.
//!
//! Preemption for lack of KV pages is the worker's own, and is called eviction here.

use std::{collections::BTreeMap, time::Duration};

use super::{Pool, admission::MAX_BLOCKED};
use crate::core::{Change, Command, RequestId, TenantId, queue::QueueEntry, request::Request, worker::Worker};

/// How long a tenant waits for its share to come by itself.
const PREEMPT_AFTER: Duration = Duration::from_secs(1);
/// The time slice of a request whose tenant holds too many pages. It doubles each time, up to a full time slice.
const MIN_TIME_SLICE: Duration = Duration::from_secs(2);
/// The time slice of a request within its share.
const FULL_TIME_SLICE: Duration = Duration::from_secs(10);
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
    pub(super) fn preempt_if_needed<P>(&mut self, out: &mut Vec<Command<P>>) {
        if !self.preempting.is_empty() {
            return;
        }
        // Claims on workers change with time.
        self.preemptor = None;
        if !self.blocked.is_empty() {
            self.admit(out);
        }
        if let Some(victims) = self.victims_for_suspect() {
            self.preempt(&victims, out);
        } else if let Some((preemptor, victims)) = self.free_pages() {
            self.requests.entry(preemptor.id).and_modify(|request| request.time_slices += 1);
            for &id in &victims {
                // As after an eviction, it comes back only if that leaves the batch room to grow.
                self.requests
                    .entry(id)
                    .and_modify(|it| (it.time_slices, it.evictions) = (it.time_slices + 1, it.evictions.max(1)));
            }
            self.preempt_for(preemptor, &victims, out);
        } else if let Some((preemptor, victim)) = self.free_slot() {
            self.preempt_for(preemptor, &[victim], out);
        }
    }

    /// Whether a request that lacks pages on this worker may keep other tenants from starting there.
    pub(super) fn may_reserve_exclusively(&self, request: &Request, worker: &Worker) -> bool {
        let shares = self.shares(request, worker);
        // Among short replies its pages come by themselves, sooner than yielding would bring them.
        let is_fresh =
            request.time_slices == 0 && request.blocked_since.is_some_and(|since| self.now < since + PREEMPT_AFTER);
        let has_claim = shares.wanted <= shares.equal || (is_fresh && shares.own == 0) || shares.is_overdue;
        has_claim || request.is_suspect() || self.preemptor == Some(request.id)
    }

    fn preempt_for<P>(&mut self, preemptor: QueueEntry, victims: &[RequestId], out: &mut Vec<Command<P>>) {
        // Otherwise the victims could be first in the queue for the room that they leave.
        self.queue.mark_bypassed(preemptor);
        self.preemptor = Some(preemptor.id);
        self.preempt(victims, out);
    }

    fn preempt<P>(&mut self, victims: &[RequestId], out: &mut Vec<Command<P>>) {
        for &id in victims {
            let Some(worker) = self.requests[&id].worker else { continue };
            self.preempting.insert(id);
            out.extend(self.replicas.edit(worker, |worker| worker.change(Change::Preempt(id))));
        }
    }

    /// The requests on the worker that is reserved for a suspected poison request, which must run alone.
    fn victims_for_suspect(&self) -> Option<Vec<RequestId>> {
        let first = self.blocked.first().filter(|blocked| self.requests[&blocked.entry.id].is_suspect())?;
        Some(self.replicas.get(first.reserved?)?.requests().collect())
    }

    /// The first request that lacks pages and can have them, and those that must leave for it.
    fn free_pages(&self) -> Option<(QueueEntry, Vec<RequestId>)> {
        self.blocked.iter().find_map(|blocked| {
            let waiter = self.waited(blocked.entry, PREEMPT_AFTER)?;
            Some((blocked.entry, self.page_victims(waiter, self.replicas.get(blocked.reserved?)?)?))
        })
    }

    /// The youngest requests of the tenants that hold most. `None` unless those that may be preempted free enough.
    fn page_victims(&self, waiter: &Request, worker: &Worker) -> Option<Vec<RequestId>> {
        let Shares { mut held, equal, own, wanted, is_overdue } = self.shares(waiter, worker);
        // Tenants of much the same size only take full time slices, or a busy server would do little but recompute.
        let far_more = (2 * wanted).min(worker.serving.capacity.pages / 2);
        let too_much = equal.max(far_more).max(if own > 0 { wanted } else { 0 });
        let mut others = Vec::from_iter(worker.requests().map(|id| &self.requests[&id]));
        let (mut victims, mut freed, shortfall) = (Vec::new(), 0, worker.shortfall(waiter));
        // The newcomer is the first that its worker would evict, so those that stay should have room to grow.
        while freed < shortfall + HEADROOM_PAGES * others.len() as u64 {
            let may_leave = |request: &&&Request| {
                let slice = request
                    .time_slices
                    .checked_sub(1)
                    .map(|earlier| MIN_TIME_SLICE.saturating_mul(2u32.saturating_pow(earlier)));
                let is_due = slice.is_none_or(|slice| request.has_decoded_for(slice.min(FULL_TIME_SLICE), self.now));
                let is_over_share = held[&request.tenant] > too_much && is_due;
                let yields = is_over_share || (is_overdue && request.has_decoded_for(FULL_TIME_SLICE, self.now));
                yields && request.tenant != waiter.tenant && !request.is_suspect()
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
    /// more or, for a tenant that runs nothing, whichever has had its full time slice.
    fn free_slot(&self) -> Option<(QueueEntry, RequestId)> {
        let (max_running, busiest) = self.queue.busiest()?;
        let lacks_pages = |entry| self.blocked.iter().any(|it| it.entry == entry && it.reserved.is_some());
        let next_per_tenant = self.queue.next_per_tenant().filter(|&(entry, _)| !lacks_pages(entry));
        next_per_tenant.take(MAX_BLOCKED).find_map(|(entry, running)| {
            let waiter = self.waited(entry, PREEMPT_AFTER)?;
            let would_help = |request: &&Request| {
                let Some(worker) = request.worker.and_then(|id| self.replicas.get(id)) else { return false };
                let is_in_reach = worker.score_if_free().is_none() && waiter.lengths.longest() <= worker.limit();
                // If it has lacked pages too, the victim might take the slot straight back.
                is_in_reach
                    && !request.is_suspect()
                    && (waiter.blocked_since.is_none() || self.may_reserve_exclusively(waiter, worker))
            };
            let victim = if max_running >= running + 2 {
                let candidates = self.requests.values().filter(|request| request.tenant == busiest);
                candidates.filter(would_help).max_by_key(|request| request.rank)
            } else {
                self.waited(entry, MAX_YIELD).filter(|_| running == 0)?;
                let candidates =
                    self.requests.values().filter(|request| request.has_decoded_for(FULL_TIME_SLICE, self.now));
                candidates.filter(would_help).min_by_key(|request| (request.started_at, request.rank))
            };
            Some((entry, victim?.id))
        })
    }

    fn waited(&self, entry: QueueEntry, time: Duration) -> Option<&Request> {
        self.requests.get(&entry.id).filter(|request| self.now >= request.waiting_since + time)
    }

    fn shares(&self, waiter: &Request, worker: &Worker) -> Shares {
        let mut held = BTreeMap::from([(waiter.tenant, 0)]);
        for request in worker.requests().map(|id| &self.requests[&id]) {
            *held.entry(request.tenant).or_default() += worker.pages_held(request);
        }
        // A tenant that is alone counts on one more to come.
        let equal = worker.serving.capacity.pages / held.len().max(2) as u64;
        let own = held[&waiter.tenant];
        let is_overdue = own == 0 && waiter.blocked_since.is_some_and(|since| self.now >= since + MAX_YIELD);
        Shares { held, equal, own, wanted: own + worker.pages_wanted(waiter), is_overdue }
    }
}
