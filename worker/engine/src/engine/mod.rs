//! The standing batch: changes go in, steps run, reports come out. It knows no thread, clock or socket.

mod cache;
mod chunk;
mod drafts;
#[cfg(test)]
mod fairness_tests;
#[cfg(test)]
mod fake;
mod pool;
#[cfg(test)]
mod reuse_tests;
mod running;
mod shares;
mod snapshots;
mod steering;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use spillway_ir::{Backend, BackendConfig, Batch, Error, KernelTime, Result, SampledToken, Strategy};
use spillway_proto::change::Kind;
use spillway_proto::{Admit, Change, Finish, FinishReason, Report, Update};

use cache::Cache;
use chunk::ChunkSize;
pub use drafts::{Drafting, MAX_DRAFTS};
use drafts::{Pace, Shape, Source};
use pool::Pool;
pub use running::NOT_FINITE_REMEDY;
use running::Running;
pub use steering::Compiler;
pub use tally::{Tally, experts as expert_counters, residency};

/// How long a step with nothing to run waits for a grammar, before it looks for changes again.
const GRAMMAR_TIMEOUT: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub backend_config: BackendConfig,
    pub prefill_tokens: usize,
    /// The longest prompt plus output. It fits in the layout's pages.
    pub context: usize,
    /// Rows of the embedding.
    pub vocabulary: usize,
    /// Ids that may be drawn.
    pub drawable: usize,
    /// Whether the model has recurrent state.
    pub recurrent: bool,
    pub reuses_prefixes: bool,
    pub drafting: Drafting,
    /// With more than one, the back end is a pipeline. It takes that many steps at once, and tokens only by their ids.
    pub stages: usize,
}

/// Whom a pick's answer is for. `None` once that request has left.
type Claim = Option<(u64, usize)>;

pub struct Engine<'a> {
    backend: &'a mut dyn Backend,
    limits: Limits,
    /// In rising order of rank.
    running: Vec<Running>,
    cache: Cache,
    token_slots: Pool,
    compiler: Option<Compiler>,
    budget: usize,
    /// Set where steps are shortened by their measured time.
    chunk_size: Option<ChunkSize>,
    /// Prompt tokens launched since the time was last told, unless the engine has been idle.
    prefilled: usize,
    draining: bool,
    /// For each step in flight, the request id and position of each pick, and its shape unless it prefills.
    in_flight: VecDeque<(Vec<Claim>, Option<Shape>)>,
    /// The answers of the oldest of them, if drafts that came after had to be waited for.
    early: VecDeque<Vec<SampledToken>>,
    pace: Pace,
    /// The head has drafted from logits that were not finite.
    head_failed: bool,
    /// The time as last told, and the shape of the step that has ended since, if the next follows it at once.
    now: Duration,
    to_time: Option<Shape>,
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
            cache: Cache::new(limits),
            token_slots: Pool::new(limits.backend_config.sequences),
            compiler: None,
            budget: limits.prefill_tokens,
            chunk_size: None,
            prefilled: 0,
            draining: false,
            in_flight: VecDeque::new(),
            early: VecDeque::new(),
            pace: Pace::default(),
            head_failed: false,
            now: Duration::ZERO,
            to_time: None,
            last_change: 0,
            updates: Vec::new(),
        }
    }

    /// Without this, a request with a grammar is refused.
    pub fn with_grammars(self, compiler: Compiler) -> Self {
        Self { compiler: Some(compiler), ..self }
    }

    /// Tells it the time since any fixed moment, before each step. By it, it judges what drafts and prompt tokens
    /// cost, and gives borrowed memory back to the expert cache.
    pub fn set_time(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.now, now));
        self.to_time.take().into_iter().for_each(|shape| self.pace.time(shape, elapsed.as_secs_f64().max(1e-9)));
        // A GPU's steps are short already, and one that streams its experts does so once a step, however short.
        if !self.backend.runs_ahead() && self.limits.backend_config.experts.strategy == Strategy::Resident {
            self.chunk_size.get_or_insert_default().time(self.prefilled, elapsed);
        }
        self.prefilled = 0;
        if let Err(error) = self.cache.settle(now, &mut |pages| self.backend.set_elastic_pages(pages)) {
            tracing::debug!("KV pages could not be given back to the expert cache: {error}");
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
            Some(Kind::Peers(_)) | None => {}
        }
    }

    /// Finishes one step, if there is work, and says what has happened since the last report.
    pub fn step(&mut self) -> Result<Report> {
        self.poll_grammars();
        self.running.iter_mut().for_each(|request| request.find_slot(&mut self.cache));
        if self.limits.stages > 1 {
            self.fill_stages()?;
        } else {
            self.fill_device()?;
        }
        self.collect()?;
        if self.limits.stages > 1 {
            self.refill_first_stage()?;
        }
        if self.is_idle() {
            self.prefilled = 0;
        }
        let news = self.cache.take_news();
        let prefixes = |cached| news.iter().filter(|news| *news.1 == cached).map(|news| *news.0).collect();
        Ok(Report {
            last_change: self.last_change,
            free_pages: self.cache.available() as u32,
            updates: std::mem::take(&mut self.updates),
            experts: Some(tally::experts(self.backend.stats())),
            work: Some(self.tally.work()),
            cache: Some(self.tally.cache_use(self.cache.counts())),
            prefixes_added: prefixes(true),
            prefixes_dropped: prefixes(false),
            residency: self.backend.take_residency().as_deref().map(tally::residency),
        })
    }

    /// Whether the head has drafted from logits that were not finite since this was last asked.
    pub fn take_head_failure(&mut self) -> bool {
        std::mem::take(&mut self.head_failed)
    }

    /// Those of the last step, if the back end is profiling.
    pub fn kernel_times(&self) -> Vec<KernelTime> {
        self.backend.kernel_times()
    }

    /// Drops every request, and leaves the back end with no step in flight and no page borrowed.
    pub fn close(self) -> Result<()> {
        self.in_flight.iter().skip(self.early.len()).try_for_each(|_| self.backend.collect().map(drop))?;
        self.backend.set_elastic_pages(0)
    }

    fn admit(&mut self, admit: Admit) {
        let (request_id, attempt) = (admit.request_id, admit.attempt);
        self.cancel(request_id);
        let seated = Running::new(admit, &self.limits, self.compiler.as_ref()).and_then(|mut request| {
            let no_room = || Finish::new(FinishReason::Preempted, "");
            request.token_slot = self.token_slots.take().ok_or_else(no_room)?;
            // Seating marks the snapshot that it would resume from as used, so that the slot comes from another.
            request.seat(&mut self.cache);
            request.find_slot(&mut self.cache);
            Ok(request)
        });
        match seated {
            Ok(request) => {
                let index = self.running.partition_point(|other| other.rank <= request.rank);
                self.running.insert(index, request);
                // A failure to borrow comes up again before the request's first step.
                let _ = self.reserve(index);
            }
            Err(finish) => {
                self.updates.push(Update { request_id, attempt, finish: Some(finish), ..Default::default() })
            }
        }
    }

    fn find(&self, id: u64) -> Option<usize> {
        self.running.iter().position(|request| request.id == id)
    }

    fn cancel(&mut self, id: u64) {
        self.updates.retain(|update| update.request_id != id);
        if let Some(index) = self.find(id) {
            self.remove(index, None);
        }
    }

    fn end(&mut self, index: usize, finish: Finish) {
        let update = self.running[index].update();
        self.remove(index, Some(&finish));
        self.updates.push(Update { finish: Some(finish), ..update });
    }

    fn preempt(&mut self, index: usize) {
        self.end(index, Finish::new(FinishReason::Preempted, ""));
    }

    fn remove(&mut self, index: usize, finish: Option<&Finish>) {
        let mut request = self.running.remove(index);
        request.publish(&mut self.cache);
        self.cache.release(&mut request.held);
        let own = request.has_slot.then_some(&request.slot);
        request.draft_slots.iter().chain(own).for_each(|&slot| self.cache.release_slot(slot));
        self.token_slots.release(request.token_slot);
        for claim in self.in_flight.iter_mut().flat_map(|(claims, _)| claims) {
            claim.take_if(|&mut (id, _)| id == request.id);
        }
        if let Some(finish) = finish.filter(|finish| finish.reason() == FinishReason::Failed) {
            // Whatever spoiled its logits may have spoiled its pages.
            self.cache.distrust();
            spillway_telemetry::mark_failed(&request.span, &finish.message);
        }
        let outcome = finish.map_or("CANCELLED", |finish| finish.reason().as_str_name());
        let outcome = outcome.trim_start_matches("END_REASON_").to_lowercase();
        request.span.record("outcome", &outcome).record("generated_tokens", request.drawn() as i64);
        tracing::debug!(parent: &request.span, "a request left: {outcome}");
    }

    /// Gets a request the pages for its next rows, evicting from the highest rank down to the request itself. It fails
    /// if even a lone request cannot have them.
    fn reserve(&mut self, index: usize) -> Result<()> {
        while let Some(request) = self.running.get_mut(index) {
            let needed = request.pages_needed();
            match self.cache.grow(&mut request.held, needed, &mut |pages| self.backend.set_elastic_pages(pages)) {
                Ok(true) => break,
                Err(error) if self.running.len() == 1 => return Err(error),
                Ok(false) | Err(_) => self.preempt(self.running.len() - 1),
            }
        }
        Ok(())
    }

    /// Takes in the grammars that are compiled, and waits a little for one if nothing else can run.
    fn poll_grammars(&mut self) {
        let stalled = self.in_flight.is_empty() && !self.running.iter().any(|request| request.steering.is_ready());
        for index in (0..self.running.len()).rev() {
            let patience = if stalled && index == 0 { GRAMMAR_TIMEOUT } else { Duration::ZERO };
            if let Err(finish) = self.running[index].steering.poll(patience) {
                self.end(index, finish);
            }
        }
    }

    /// Launches a step unless one is in flight, and the next as well if that gains time.
    fn fill_device(&mut self) -> Result<()> {
        if self.in_flight.is_empty() {
            self.draft()?;
            self.launch()?;
        }
        // Launching a prefill blocks until it is nearly done, which would hold back the tokens of the step before it.
        if let Some((sample_requests, _)) = self.in_flight.front()
            && self.backend.runs_ahead()
            && (sample_requests.is_empty() || !self.running.iter().any(Running::is_prefilling))
            && !self.running.iter().any(Running::awaits_token)
            && self.wishes().is_empty()
        {
            self.launch()?;
        }
        Ok(())
    }

    /// Launches until every stage has a step. A prompt's steps follow each other at once. A decoding request must wait
    /// for its token, so those are dealt out over as many steps as there are stages.
    fn fill_stages(&mut self) -> Result<()> {
        for in_flight in self.in_flight.len()..self.limits.stages {
            self.deal();
            self.draft()?;
            self.launch()?;
            if self.in_flight.len() == in_flight {
                break;
            }
        }
        Ok(())
    }

    /// Every stage may be waiting for the tokens just collected, so their step starts before they are reported. That is
    /// left out where it would hold the report back: on a CPU, in prefill and with drafts.
    fn refill_first_stage(&mut self) -> Result<()> {
        // Taking a page may evict a request, and a report has one update for each.
        let waits = |request: &Running| request.is_prefilling() || request.pages_needed() > request.held.pages.len();
        if !self.backend.runs_ahead() || self.running.iter().any(waits) {
            return Ok(());
        }
        self.deal();
        if self.wishes().is_empty() { self.launch() } else { Ok(()) }
    }

    /// Chooses the decoding requests of a pipeline's next step.
    fn deal(&mut self) {
        let decoders = self.running.iter().filter(|request| !request.is_prefilling()).count();
        let mut seats = 0..decoders.div_ceil(self.limits.stages);
        for request in &mut self.running {
            request.sits_out = !request.is_prefilling() && (request.is_drawing() || seats.next().is_none());
        }
    }

    /// Launches a row of every decoding request and as much prefill as the budget allows, if any is ready.
    fn launch(&mut self) -> Result<()> {
        let (mut batch, mut claims, mut members, mut prefilled) = (Batch::default(), Vec::new(), Vec::new(), 0);
        for (index, limit) in self.allot_rows()?.into_iter().enumerate().filter(|&(_, limit)| limit > 0) {
            let Some(request) = self.running.get_mut(index) else { break };
            if !request.has_started() {
                request.seat(&mut self.cache);
            }
            // This evicts only requests that are not yet in the batch.
            self.reserve(index)?;
            let Some(request) = self.running.get_mut(index) else { break };
            let rows = request.rows_within(limit);
            prefilled += if request.is_prefilling() { rows } else { 0 };
            let starts = !request.has_started();
            claims
                .extend(request.extend(&mut batch, rows, &mut self.cache).map(|position| Some((request.id, position))));
            members.push(index);
            if starts {
                self.tally.started(request.reuse());
            }
        }
        if !batch.tokens.is_empty() {
            self.backend.launch(&batch)?;
            let drafts = || members.iter().flat_map(|&index| &self.running[index].drafts);
            let ran_head = drafts().any(|draft| draft.source == Source::Head);
            let shape = Shape { streams: members.len(), drafts: drafts().count(), ran_head };
            drafts().for_each(|draft| self.tally.drafts(draft.source).drafted += 1);
            self.in_flight.push_back((claims, (prefilled == 0).then_some(shape)));
            self.tally.launched(batch.sequences.iter().map(|it| (it.position, it.rows)), prefilled > 0);
            self.prefilled += prefilled;
            members.into_iter().for_each(|index| self.running[index].publish(&mut self.cache));
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let Some((claims, shape)) = self.in_flight.pop_front() else { return Ok(()) };
        let answers = self.early.pop_front().map_or_else(|| self.backend.collect(), Ok)?;
        self.tally.collected(self.backend.stats());
        if answers.len() != claims.len() {
            return Err(Error::Failed(format!("{} answers came back for {} picks", answers.len(), claims.len())));
        }
        for (claim, sampled) in claims.into_iter().zip(answers) {
            let Some((index, position)) = claim.and_then(|(id, position)| Some((self.find(id)?, position))) else {
                continue;
            };
            let request = &mut self.running[index];
            if request.took_back(position) {
                continue;
            }
            // A request's picks are consecutive.
            let mut update =
                self.updates.pop_if(|update| update.request_id == request.id).unwrap_or_else(|| request.update());
            if let Some((source, accepted)) = request.accept(position, sampled, &mut update, &mut self.cache) {
                self.tally.drafts(source).accepted += u64::from(accepted);
                // A lookup's predictions are all judged as it follows the text, drafted or not.
                if source == Source::Head {
                    self.pace.judge(source, accepted);
                }
            }
            if let Some(finish) = &update.finish {
                self.remove(index, Some(finish));
            }
            self.updates.push(update);
        }
        self.to_time = shape.filter(|_| !self.running.is_empty());
        Ok(())
    }
}
