//! How requests join and leave the running batch: admission, cancellation, and preemption by recomputation.

use std::time::Duration;

use spillway_ir::Result;
use spillway_proto::{Admit, Finish, FinishReason, Update};

use super::Engine;
use super::request::RunningRequest;

/// How long a step with nothing to run waits for a grammar, before it looks for changes again.
const GRAMMAR_TIMEOUT: Duration = Duration::from_millis(5);

impl Engine<'_> {
    pub(super) fn admit(&mut self, admit: Admit) {
        let (request_id, attempt) = (admit.request_id, admit.attempt);
        self.cancel(request_id);
        let admitted = RunningRequest::new(admit, &self.limits, self.compiler.as_ref()).and_then(|mut request| {
            let no_room = || Finish::new(FinishReason::Preempted, "");
            request.token_slot = self.token_slots.take().ok_or_else(no_room)?;
            // Matching marks the snapshot that it would resume from as used, so that the slot comes from another.
            request.match_prefix(&mut self.cache);
            request.find_slot(&mut self.cache);
            Ok(request)
        });
        match admitted {
            Ok(request) => {
                let index = self.running.partition_point(|other| other.rank <= request.rank);
                self.running.insert(index, request);
                self.begin_restore(index, 0);
                // A failure to take elastic pages comes up again before the request's first step.
                let _ = self.reserve(index);
            }
            Err(finish) => {
                self.updates.push(Update { request_id, attempt, finish: Some(finish), ..Default::default() })
            }
        }
    }

    pub(super) fn find(&self, id: u64) -> Option<usize> {
        self.running.iter().position(|request| request.id == id)
    }

    pub(super) fn cancel(&mut self, id: u64) {
        self.updates.retain(|update| update.request_id != id);
        if let Some(index) = self.find(id) {
            self.remove(index, None);
        }
    }

    pub(super) fn end(&mut self, index: usize, finish: Finish) {
        let update = self.running[index].update();
        self.remove(index, Some(&finish));
        self.updates.push(Update { finish: Some(finish), ..update });
    }

    pub(super) fn preempt(&mut self, index: usize) {
        self.end(index, Finish::new(FinishReason::Preempted, ""));
    }

    pub(super) fn remove(&mut self, index: usize, finish: Option<&Finish>) {
        if finish.is_some_and(|finish| finish.reason() == FinishReason::Failed) {
            self.forget_prefixes(index);
        }
        let mut request = self.running.remove(index);
        request.cache_full_pages(&mut self.cache);
        self.cache.release(&mut request.block_table);
        let own = request.has_slot.then_some(&request.slot);
        request.draft_slots.iter().chain(own).for_each(|&slot| self.cache.release_slot(slot));
        self.token_slots.release(request.token_slot);
        for recipient in self.in_flight.iter_mut().flat_map(|step| &mut step.recipients) {
            recipient.take_if(|&mut (id, _)| id == request.id);
        }
        if let Some(finish) = finish.filter(|finish| finish.reason() == FinishReason::Failed) {
            // Whatever spoiled its logits may have spoiled its pages.
            self.cache.invalidate();
            spillway_telemetry::mark_failed(&request.span, &finish.message);
        }
        let outcome = finish.map_or("CANCELLED", |finish| finish.reason().as_str_name());
        let outcome = outcome.trim_start_matches("FINISH_REASON_").to_lowercase();
        request.span.record("outcome", &outcome).record("generated_tokens", request.generated() as i64);
        tracing::debug!(parent: &request.span, "a request left: {outcome}");
    }

    /// Gets a request the pages for its next rows, preempting from the highest rank down to the request itself. It
    /// fails if even a lone request cannot have them.
    pub(super) fn reserve(&mut self, index: usize) -> Result<()> {
        while let Some(request) = self.running.get_mut(index) {
            let needed = request.pages_needed();
            match self
                .cache
                .allocate(&mut request.block_table, needed, &mut |pages| self.backend.set_elastic_pages(pages))
            {
                Ok(true) => break,
                Err(error) if self.running.len() == 1 => return Err(error),
                Ok(false) | Err(_) => self.preempt(self.running.len() - 1),
            }
        }
        Ok(())
    }

    /// Takes in the grammars that are compiled, and waits a little for one if nothing else can run.
    pub(super) fn poll_grammars(&mut self) {
        let stalled =
            self.in_flight.is_empty() && !self.running.iter().any(|request| request.logits_processors.is_ready());
        for index in (0..self.running.len()).rev() {
            let timeout = if stalled && index == 0 { GRAMMAR_TIMEOUT } else { Duration::ZERO };
            if let Err(finish) = self.running[index].logits_processors.poll(timeout) {
                self.end(index, finish);
            }
        }
    }
}
