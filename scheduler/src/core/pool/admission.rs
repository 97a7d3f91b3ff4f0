//! Which waiting requests start.
//!
//! A request for which no worker has room gets one worker kept for it. Those behind it may start on the others. While
//! it asks for more than its tenant's share, the worker is kept only from that tenant's other requests.

use super::Pool;
use crate::core::{Command, TenantId, WorkerId, queue::Ticket};

/// The line stops at this many requests that lack room: a tenant's own line, or all if they are exclusive.
pub const MAX_BLOCKED: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    pub ticket: Ticket,
    /// `None` if no worker with a free seat could hold it.
    pub kept: Option<WorkerId>,
    /// Other tenants must leave that worker alone too.
    exclusive: bool,
}

impl Pool {
    /// Goes through the line, until it ends or nothing more could start.
    pub(super) fn admit<P>(&mut self, out: &mut Vec<Command<P>>) {
        self.rounds += 1;
        self.blocked.clear();
        let mut stopped: Vec<TenantId> = Vec::new();
        while self.in_the_way_of(None).count() < MAX_BLOCKED {
            let is_next = |ticket: &Ticket| self.blocked.iter().all(|blocked| blocked.ticket != *ticket);
            let Some(ticket) = self.queue.line(&stopped).find(is_next) else { return };
            let request = &self.requests[&ticket.id];
            let barred = self.barred(Some(ticket.tenant));
            if let Some(failure) = self.doom {
                self.fail(ticket.id, failure, out);
            } else if request.lengths.longest() > self.limit {
                self.queue.strand(ticket);
            } else if !self.fleet.has_vacancy(&self.barred(None)) {
                return;
            } else if !self.fleet.has_vacancy(&barred) || self.in_the_way_of(Some(ticket.tenant)).count() >= MAX_BLOCKED
            {
                stopped.push(ticket.tenant);
            } else if let Some((worker, unread)) = self.fleet.route(request, &barred) {
                for blocked in self.blocked.iter().filter(|blocked| blocked.exclusive || blocked.kept.is_none()) {
                    self.queue.mark_passed(blocked.ticket);
                }
                self.start(ticket, worker, unread, out);
            } else {
                self.block(ticket, self.fleet.keep_for(request, &barred));
            }
        }
    }

    /// Whether [`Self::admit`] could now do something with this worker, when the others are as they were.
    pub(super) fn has_use_for(&self, id: WorkerId) -> bool {
        let Some(worker) = self.fleet.get(id).filter(|worker| worker.vacancy().is_some()) else { return false };
        let mut is_kept = false;
        for blocked in &self.blocked {
            let fits = worker.has_room(&self.requests[&blocked.ticket.id]);
            if fits || (blocked.kept == Some(id) && blocked.exclusive) {
                return fits;
            }
            is_kept |= blocked.kept == Some(id);
        }
        !is_kept && self.blocked.len() < MAX_BLOCKED.min(self.queue.ready())
    }

    /// The blocked requests that come before those of this tenant, or of every tenant.
    fn in_the_way_of(&self, tenant: Option<TenantId>) -> impl Iterator<Item = &Blocked> {
        self.blocked.iter().filter(move |blocked| blocked.exclusive || Some(blocked.ticket.tenant) == tenant)
    }

    fn barred(&self, tenant: Option<TenantId>) -> Vec<WorkerId> {
        self.in_the_way_of(tenant).filter_map(|blocked| blocked.kept).collect()
    }

    fn block(&mut self, ticket: Ticket, kept: Option<WorkerId>) {
        let mut exclusive = false;
        if let Some(worker) = kept.and_then(|id| self.fleet.get(id)) {
            // Time spent behind its own tenant's requests earns it nothing.
            let is_behind_own = worker.requests().any(|id| self.requests[&id].tenant == ticket.tenant);
            if let Some(request) = self.requests.get_mut(&ticket.id) {
                request.blocked_since = request.blocked_since.filter(|_| !is_behind_own).or(Some(self.now));
            }
            exclusive = self.may_close(&self.requests[&ticket.id], worker);
        }
        self.blocked.push(Blocked { ticket, kept, exclusive });
    }

    fn start<P>(&mut self, ticket: Ticket, worker: WorkerId, unread: u64, out: &mut Vec<Command<P>>) {
        let Some(request) = self.requests.get_mut(&ticket.id) else { return };
        self.queue.start(ticket);
        self.admissions += 1;
        if request.attempt == 0 {
            request.rank = self.admissions;
        }
        (request.attempt, request.worker, request.unread) = (request.attempt + 1, Some(worker), unread);
        (request.started_at, request.first_token_at, request.blocked_since) = (self.now, None, None);
        out.extend(self.fleet.edit(worker, |worker| worker.admit(request, self.admissions)));
    }
}
