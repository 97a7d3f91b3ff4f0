//! Micro-batches for pipeline parallelism: a step in flight for each stage, with the decoding requests divided among
//! them.

use spillway_ir::Result;

use super::Engine;
use super::request::RunningRequest;

impl Engine<'_> {
    /// Launches until every stage has a step. A prompt's steps follow each other at once. A decoding request must wait
    /// for its token, so those are divided over as many steps as there are stages.
    pub(super) fn fill_stages(&mut self) -> Result<()> {
        for in_flight in self.in_flight.len()..self.limits.stages {
            self.assign_micro_batch();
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
    pub(super) fn refill_first_stage(&mut self) -> Result<()> {
        // Taking a page may preempt a request, and a report has one update for each.
        let waits = |request: &RunningRequest| {
            request.is_prefilling() || request.pages_needed() > request.block_table.pages.len()
        };
        if !self.backend.runs_ahead() || self.running.iter().any(waits) {
            return Ok(());
        }
        self.assign_micro_batch();
        if self.plan_drafts().is_none() { self.launch() } else { Ok(()) }
    }

    /// Chooses the decoding requests of a pipeline's next step.
    fn assign_micro_batch(&mut self) {
        let decoders = self.running.iter().filter(|request| !request.is_prefilling()).count();
        let mut room = 0..decoders.div_ceil(self.limits.stages);
        for request in &mut self.running {
            request.deferred = !request.is_prefilling() && (request.is_sampling() || room.next().is_none());
        }
    }
}
