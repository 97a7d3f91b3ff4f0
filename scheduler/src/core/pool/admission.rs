//! Admission control: which waiting requests join a running batch.
//!
//! A request is admitted once a worker has a free slot, and KV pages for the tokens that it has so far. If no worker
//! has the pages, one is reserved for it, so that it cannot starve, and those behind it may start on the others. While
//! it asks for more than its tenant's fair share, the reservation holds only against that tenant's other requests.

use super::Pool;
use crate::core::{Command, TenantId, WorkerId, queue::QueueEntry};

/// Head-of-line blocking starts at this many requests that lack pages: for their tenant, or for all if they are
/// exclusive.
pub const MAX_BLOCKED: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    pub entry: QueueEntry,
    /// `None` if no worker with a free slot could hold it.
    pub reserved: Option<WorkerId>,
    /// Other tenants must leave that worker alone too.
    exclusive: bool,
}

impl Pool {
    /// Scans the waiting queue, until it ends or nothing more could start.
    pub(super) fn admit<P>(&mut self, out: &mut Vec<Command<P>>) {
        self.rounds += 1;
        self.blocked.clear();
        let mut stopped: Vec<TenantId> = Vec::new();
        while self.blocked_ahead_of(None).count() < MAX_BLOCKED {
            let is_next = |entry: &QueueEntry| self.blocked.iter().all(|blocked| blocked.entry != *entry);
            let Some(entry) = self.queue.in_order(&stopped).find(is_next) else { return };
            let request = &self.requests[&entry.id];
            let excluded = self.excluded(Some(entry.tenant));
            if let Some(failure) = self.fail_fast {
                self.fail(entry.id, failure, out);
            } else if request.lengths.longest() > self.limit {
                self.queue.park(entry);
            } else if !self.replicas.has_free_slot(&self.excluded(None)) {
                return;
            } else if !self.replicas.has_free_slot(&excluded)
                || self.blocked_ahead_of(Some(entry.tenant)).count() >= MAX_BLOCKED
            {
                stopped.push(entry.tenant);
            } else if let Some((worker, pending_prefill)) = self.replicas.route(request, &excluded) {
                for blocked in self.blocked.iter().filter(|blocked| blocked.exclusive || blocked.reserved.is_none()) {
                    self.queue.mark_bypassed(blocked.entry);
                }
                self.start(entry, worker, pending_prefill, out);
            } else {
                self.block(entry, self.replicas.reserve_for(request, &excluded));
            }
        }
    }

    /// Whether [`Self::admit`] could now do something with this worker, when the others are as they were.
    pub(super) fn could_admit_to(&self, id: WorkerId) -> bool {
        let Some(worker) = self.replicas.get(id).filter(|worker| worker.score_if_free().is_some()) else {
            return false;
        };
        let mut is_reserved = false;
        for blocked in &self.blocked {
            let fits = worker.has_room(&self.requests[&blocked.entry.id]);
            if fits || (blocked.reserved == Some(id) && blocked.exclusive) {
                return fits;
            }
            is_reserved |= blocked.reserved == Some(id);
        }
        !is_reserved && self.blocked.len() < MAX_BLOCKED.min(self.queue.ready())
    }

    /// The blocked requests that come before those of this tenant, or of every tenant.
    fn blocked_ahead_of(&self, tenant: Option<TenantId>) -> impl Iterator<Item = &Blocked> {
        self.blocked.iter().filter(move |blocked| blocked.exclusive || Some(blocked.entry.tenant) == tenant)
    }

    fn excluded(&self, tenant: Option<TenantId>) -> Vec<WorkerId> {
        self.blocked_ahead_of(tenant).filter_map(|blocked| blocked.reserved).collect()
    }

    fn block(&mut self, entry: QueueEntry, reserved: Option<WorkerId>) {
        let mut exclusive = false;
        if let Some(worker) = reserved.and_then(|id| self.replicas.get(id)) {
            // Time spent behind its own tenant's requests does not count as blocked.
            let is_behind_own = worker.requests().any(|id| self.requests[&id].tenant == entry.tenant);
            if let Some(request) = self.requests.get_mut(&entry.id) {
                request.blocked_since = request.blocked_since.filter(|_| !is_behind_own).or(Some(self.now));
            }
            exclusive = self.may_reserve_exclusively(&self.requests[&entry.id], worker);
        }
        self.blocked.push(Blocked { entry, reserved, exclusive });
    }

    fn start<P>(&mut self, entry: QueueEntry, worker: WorkerId, pending_prefill: u64, out: &mut Vec<Command<P>>) {
        let Some(request) = self.requests.get_mut(&entry.id) else { return };
        self.queue.start(entry);
        self.admissions += 1;
        if request.attempt == 0 {
            request.rank = self.admissions;
        }
        (request.attempt, request.worker, request.pending_prefill) =
            (request.attempt + 1, Some(worker), pending_prefill);
        (request.started_at, request.first_token_at, request.blocked_since) = (self.now, None, None);
        out.extend(self.replicas.edit(worker, |worker| worker.admit(request, self.admissions)));
    }
}
