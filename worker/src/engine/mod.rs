//! The standing batch: changes go in, steps run, reports come out. It knows no thread, clock or socket.

mod pool;
mod running;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use spillway_backend::{Backend, Batch, Error, KernelTime, Layout, Result, Stats};
use spillway_proto::change::Kind;
use spillway_proto::{Admit, Change, EndReason, Ending, ExpertCounters, Report, Update};

use pool::Pool;
pub use running::NOT_FINITE_REMEDY;
use running::Running;
use tally::Tally;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub layout: Layout,
    pub prefill_tokens: usize,
    /// The longest prompt plus output. It fits in the layout's pages.
    pub context: usize,
    /// Rows of the embedding.
    pub vocabulary: usize,
}

/// Whom a pick's answer is for. `None` once that request has left.
type Claim = Option<(u64, usize)>;

pub struct Engine<'a> {
    backend: &'a mut dyn Backend,
    limits: Limits,
    /// In rising order of rank.
    running: Vec<Running>,
    pages: Pool,
    slots: Pool,
    budget: usize,
    draining: bool,
    batch: Batch,
    /// For each step in flight, the request id and position of each pick.
    in_flight: VecDeque<Vec<Claim>>,
    last_change: u64,
    updates: Vec<Update>,
    tally: Tally,
}

impl<'a> Engine<'a> {
    /// No step may be in flight on the back end.
    pub fn new(backend: &'a mut dyn Backend, limits: Limits) -> Self {
        Self {
            tally: Tally::new(backend.stats()),
            backend,
            limits,
            running: Vec::new(),
            pages: Pool::new(limits.layout.pages),
            slots: Pool::new(limits.layout.sequences),
            budget: limits.prefill_tokens,
            draining: false,
            batch: Batch::default(),
            in_flight: VecDeque::new(),
            last_change: 0,
            updates: Vec::new(),
        }
    }

    /// Whether only a change could bring work.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.in_flight.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.draining && self.is_idle()
    }

    pub fn apply(&mut self, change: Change) {
        self.last_change = change.number;
        match change.kind {
            Some(Kind::Admit(admit)) => self.admit(admit),
            Some(Kind::Cancel(cancel)) => self.cancel(cancel.request_id),
            Some(Kind::Preempt(preempt)) => {
                if let Some(index) = self.find(preempt.request_id) {
                    self.preempt(index);
                }
            }
            Some(Kind::Budget(budget)) => {
                self.budget = (budget.prefill_tokens as usize).clamp(1, self.limits.prefill_tokens);
            }
            Some(Kind::Drain(_)) => self.draining = true,
            None => {}
        }
    }

    /// Finishes one step, if there is work, and says what has happened since the last report.
    pub fn step(&mut self) -> Result<Report> {
        if self.in_flight.is_empty() {
            self.launch()?;
        }
        // Launching a prefill blocks until it is nearly done, which would hold back the tokens of the step before it.
        if let Some(picks) = self.in_flight.front()
            && self.backend.runs_ahead()
            && (picks.is_empty() || !self.running.iter().any(Running::is_prefilling))
        {
            self.launch()?;
        }
        self.collect()?;
        let Stats { expert_hits, expert_pulls, expert_cpu_runs, pulled_bytes, cpu_bytes } = self.backend.stats();
        let experts = ExpertCounters {
            hits: expert_hits,
            pulls: expert_pulls,
            cpu_runs: expert_cpu_runs,
            pulled_bytes,
            cpu_bytes,
        };
        Ok(Report {
            last_change: self.last_change,
            free_pages: self.pages.free() as u32,
            updates: std::mem::take(&mut self.updates),
            experts: Some(experts),
            work: Some(self.tally.work()),
            ..Default::default()
        })
    }

    /// Those of the last step, if the back end is profiling.
    pub fn kernel_times(&self) -> Vec<KernelTime> {
        self.backend.kernel_times()
    }

    /// Drops every request, and leaves the back end with no step in flight.
    pub fn close(self) -> Result<()> {
        self.in_flight.iter().try_for_each(|_| self.backend.collect().map(drop))
    }

    fn admit(&mut self, admit: Admit) {
        let (request_id, attempt) = (admit.request_id, admit.attempt);
        self.cancel(request_id);
        let seated = Running::new(admit, &self.limits).and_then(|mut request| {
            request.slot = self.slots.take().ok_or_else(|| Ending::new(EndReason::Preempted, ""))?;
            Ok(request)
        });
        match seated {
            Ok(request) => {
                let index = self.running.partition_point(|other| other.rank <= request.rank);
                self.running.insert(index, request);
                self.reserve(index);
            }
            Err(ending) => {
                self.updates.push(Update { request_id, attempt, ending: Some(ending), ..Default::default() })
            }
        }
    }

    fn find(&self, id: u64) -> Option<usize> {
        self.running.iter().position(|request| request.id == id)
    }

    fn cancel(&mut self, id: u64) {
        self.updates.retain(|update| update.request_id != id);
        if let Some(index) = self.find(id) {
            self.remove(index);
        }
    }

    fn preempt(&mut self, index: usize) {
        let Running { id, attempt, .. } = self.remove(index);
        let ending = Some(Ending::new(EndReason::Preempted, ""));
        self.updates.push(Update { request_id: id, attempt, ending, ..Default::default() });
    }

    /// A step in flight may still write to the request's pages and slot. They are free all the same, since steps run
    /// in order and the next owner reads only what it has written.
    fn remove(&mut self, index: usize) -> Running {
        let request = self.running.remove(index);
        self.pages.release(&request.pages);
        self.slots.release(&[request.slot]);
        for claim in self.in_flight.iter_mut().flatten() {
            claim.take_if(|&mut (id, _)| id == request.id);
        }
        request
    }

    /// Gets a request the pages for its next rows, evicting from the highest rank down to the request itself.
    fn reserve(&mut self, index: usize) {
        while let Some(request) = self.running.get_mut(index) {
            let needed = request.pages_needed();
            if self.pages.grow(&mut request.pages, needed) {
                return;
            }
            tracing::debug!("the KV cache is full, so a request is evicted");
            self.preempt(self.running.len() - 1);
        }
    }

    /// Launches a row of every decoding request and as much prefill as the budget allows, if any is ready.
    fn launch(&mut self) -> Result<()> {
        (0..self.running.len()).for_each(|index| self.reserve(index));
        let decoding = self.running.iter().filter(|request| !request.is_prefilling()).map(Running::rows_ready);
        let mut budget = self.budget.min(self.limits.layout.step_tokens - decoding.sum::<usize>());
        let allowed = budget;
        let Batch { tokens, sequences, picks } = &mut self.batch;
        tokens.clear();
        sequences.clear();
        picks.clear();
        let mut claims = Vec::with_capacity(self.running.len());
        for request in &mut self.running {
            let mut rows = request.rows_ready();
            if request.is_prefilling() {
                rows = rows.min(budget);
                budget -= rows;
            }
            if rows > 0 {
                claims.extend(request.extend(&mut self.batch, rows).map(|position| Some((request.id, position))));
            }
        }
        if !self.batch.tokens.is_empty() {
            self.backend.launch(&self.batch)?;
            self.in_flight.push_back(claims);
            self.tally.launched(&self.batch, budget < allowed);
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let Some(claims) = self.in_flight.pop_front() else { return Ok(()) };
        let answers = self.backend.collect()?;
        self.tally.collected(self.backend.stats());
        if answers.len() != claims.len() {
            return Err(Error::Failed(format!("{} answers came back for {} picks", answers.len(), claims.len())));
        }
        for (claim, picked) in claims.into_iter().zip(answers) {
            let Some((index, position)) = claim.and_then(|(id, position)| Some((self.find(id)?, position))) else {
                continue;
            };
            let request = &mut self.running[index];
            // A request's picks are consecutive.
            let mut update = self.updates.pop_if(|update| update.request_id == request.id).unwrap_or_else(|| Update {
                request_id: request.id,
                attempt: request.attempt,
                ..Default::default()
            });
            request.accept(position, picked, &mut update);
            if update.ending.is_some() {
                self.remove(index);
            }
            self.updates.push(update);
        }
        Ok(())
    }
}
