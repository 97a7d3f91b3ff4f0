//! Which waiting requests start, and which running ones make way for them.
//!
//! A request for which no worker has room gets one worker kept for it. Those behind it may start on the others.

use std::time::Duration;

use super::Pool;
use crate::core::{Change, Command, RequestId, WorkerId, queue::Ticket, request::Request};

/// The line stops at this many requests that lack room.
const MOST_BLOCKED: usize = 4;
/// How long a tenant waits for its share to come by itself.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    ticket: Ticket,
    /// `None` if no worker with a free seat could hold it.
    kept: Option<WorkerId>,
}

impl Pool {
    /// Goes through the line, until it ends or nothing more could start.
    pub(super) fn admit<P>(&mut self, out: &mut Vec<Command<P>>) {
        self.rounds += 1;
        self.blocked.clear();
        let mut kept = Vec::new();
        while self.blocked.len() < MOST_BLOCKED {
            let is_next = |ticket: &Ticket| self.blocked.iter().all(|blocked| blocked.ticket != *ticket);
            let Some(ticket) = self.queue.line().find(is_next) else { return };
            let request = &self.requests[&ticket.id];
            if let Some(failure) = self.doom {
                self.fail(ticket.id, failure, out);
            } else if request.lengths.longest() > self.limit {
                self.queue.strand(ticket);
            } else if self.fleet.vacancies() == kept.len() {
                return;
            } else if let Some((worker, unread)) = self.fleet.route(request, &kept) {
                self.blocked.iter().for_each(|blocked| self.queue.mark_passed(blocked.ticket));
                self.start(ticket, worker, unread, out);
            } else {
                let worker = self.fleet.keep_for(request, &kept);
                kept.extend(worker);
                self.blocked.push(Blocked { ticket, kept: worker });
            }
        }
    }

    /// Whether [`Self::admit`] could now do something with this worker, when the others are as they were.
    pub(super) fn has_use_for(&self, id: WorkerId) -> bool {
        let Some(worker) = self.fleet.get(id).filter(|worker| worker.vacancy().is_some()) else { return false };
        for blocked in &self.blocked {
            let fits = worker.has_room(&self.requests[&blocked.ticket.id]);
            if fits || blocked.kept == Some(id) {
                return fits;
            }
        }
        self.blocked.len() < MOST_BLOCKED.min(self.queue.ready())
    }

    fn start<P>(&mut self, ticket: Ticket, worker: WorkerId, unread: u64, out: &mut Vec<Command<P>>) {
        let Some(request) = self.requests.get_mut(&ticket.id) else { return };
        self.queue.start(ticket);
        self.admissions += 1;
        if request.attempt == 0 {
            request.rank = self.admissions;
        }
        (request.attempt, request.worker, request.unread) = (request.attempt + 1, Some(worker), unread);
        out.extend(self.fleet.edit(worker, |worker| worker.admit(request, self.admissions)));
    }

    /// Preempts for a request that should not wait, as running ones may go on for minutes.
    pub(super) fn make_room<P>(&mut self, out: &mut Vec<Command<P>>) {
        if !self.recalled.is_empty() {
            return;
        }
        for id in self.clear_for_suspect().unwrap_or_else(|| self.most_unfair().into_iter().collect()) {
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

    /// The youngest request of a tenant that runs more than its share, on a worker that a waiting tenant could use.
    fn most_unfair(&self) -> Option<RequestId> {
        let (ticket, greedy) = self.queue.inequity()?;
        let needy = self.requests.get(&ticket.id).filter(|request| self.now >= request.waiting_since + PATIENCE)?;
        let longest = needy.lengths.longest();
        let kept = self.blocked.iter().find(|blocked| blocked.ticket == ticket).and_then(|blocked| blocked.kept);
        let would_help = |request: &&Request| {
            let worker = request.worker.and_then(|id| self.fleet.get(id));
            request.tenant == greedy && !request.is_suspect() && worker.is_some_and(|worker| longest <= worker.limit())
        };
        let victims = self.requests.values().filter(would_help);
        victims.max_by_key(|request| (request.worker == kept, request.rank)).map(|request| request.id)
    }
}
