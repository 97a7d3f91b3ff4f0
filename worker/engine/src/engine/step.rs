//! One step: building its batch, launching it ahead of the last one's results (async scheduling), and collecting it.

use spillway_ir::{Batch, Error, Result};

use super::request::RunningRequest;
use super::{Engine, InFlight};
use crate::spec_decode::StepShape;

impl Engine<'_> {
    /// Launches a step unless one is in flight, and the next as well if that gains time.
    pub(super) fn fill_device(&mut self) -> Result<()> {
        if self.in_flight.is_empty() {
            self.draft()?;
            self.launch()?;
        }
        // Launching a prefill blocks until it is nearly done, which would hold back the tokens of the step before it.
        if let Some(step) = self.in_flight.front()
            && self.backend.runs_ahead()
            && (step.recipients.is_empty() || !self.running.iter().any(RunningRequest::is_prefilling))
            && !self.running.iter().any(RunningRequest::awaits_token)
            && self.plan_drafts().is_none()
        {
            self.launch()?;
        }
        Ok(())
    }

    /// Launches a row of every decoding request and as much prefill as the budget allows, if any is ready.
    pub(super) fn launch(&mut self) -> Result<()> {
        let (mut batch, mut recipients, mut members, mut prefilled) = (Batch::default(), Vec::new(), Vec::new(), 0);
        let mut spare_pages = self.spare_window_pages();
        for (index, limit) in self.schedule_rows()?.into_iter().enumerate().filter(|&(_, limit)| limit > 0) {
            let Some(request) = self.running.get_mut(index) else { break };
            if !request.has_started() {
                request.match_prefix(&mut self.cache);
            }
            // This preempts only requests that are not yet in the batch.
            self.reserve(index)?;
            let Some(request) = self.running.get_mut(index) else { break };
            let rows = request.rows_within(limit, &mut spare_pages);
            if rows == 0 {
                continue;
            }
            prefilled += if request.is_prefilling() { rows } else { 0 };
            let starts = !request.has_started();
            recipients
                .extend(request.extend(&mut batch, rows, &mut self.cache).map(|position| Some((request.id, position))));
            members.push(index);
            if starts {
                self.stats.started(request.reuse());
            }
        }
        if !batch.tokens.is_empty() {
            self.save_evicted()?;
            self.backend.launch(&batch)?;
            let drafts = || members.iter().flat_map(|&index| &self.running[index].drafts);
            let expected = drafts().map(|draft| draft.chance).sum();
            let shape = StepShape { sequences: members.len(), drafts: drafts().count(), expected };
            drafts().for_each(|draft| self.stats.drafts(draft.source).drafted += 1);
            self.in_flight.push_back(InFlight { recipients, shape: (prefilled == 0).then_some(shape) });
            self.stats.launched(batch.sequences.iter().map(|it| (it.position, it.rows)), prefilled > 0);
            self.prefilled += prefilled;
            for index in members {
                self.running[index].cache_full_pages(&mut self.cache);
                self.running[index].slide_windows(&mut self.cache);
            }
        }
        Ok(())
    }

    /// How many pages a step's sequences may write in all, beyond the one that each starts in.
    pub(super) fn spare_window_pages(&self) -> usize {
        self.cache.spare_window_pages(self.running.iter().map(|request| &request.block_table))
    }

    pub(super) fn collect(&mut self) -> Result<()> {
        let Some(InFlight { recipients, shape }) = self.in_flight.pop_front() else { return Ok(()) };
        let answers = self.collected_early.pop_front().map_or_else(|| self.backend.collect(), Ok)?;
        self.stats.collected(self.backend.stats());
        if answers.len() != recipients.len() {
            return Err(Error::Failed(format!(
                "{} answers came back for {} sample requests",
                answers.len(),
                recipients.len()
            )));
        }
        for (recipient, sampled) in recipients.into_iter().zip(answers) {
            let Some((index, position)) = recipient.and_then(|(id, position)| Some((self.find(id)?, position))) else {
                continue;
            };
            let request = &mut self.running[index];
            if request.was_rolled_back(position) {
                continue;
            }
            // A request's sample requests are consecutive.
            let mut update =
                self.updates.pop_if(|update| update.request_id == request.id).unwrap_or_else(|| request.update());
            let acceptance = &mut self.draft_length.acceptance;
            if let Some((source, accepted)) =
                request.accept(position, sampled, &mut update, &mut self.cache, acceptance)
            {
                self.stats.drafts(source).accepted += u64::from(accepted);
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
