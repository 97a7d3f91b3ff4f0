//! The step loop's part in speculative decoding: choosing each request's drafts, and running the MTP head for them.

use spillway_ir::{Batch, LogitsProcessing, MAX_VERIFIED_ROWS, Result};

use super::Engine;
use super::request::RunningRequest;
use crate::spec_decode::{DraftConfig, DraftSource, MAX_DRAFTS};

/// What is to be drafted for a request.
#[derive(Clone, Copy)]
pub(super) struct DraftPlan {
    /// The request's place among those that run.
    index: usize,
    source: DraftSource,
    depth: usize,
}

impl Engine<'_> {
    /// The drafts that would pay after the tokens known now. There are none in a step that prefills.
    pub(super) fn plan_drafts(&mut self) -> Vec<DraftPlan> {
        let DraftConfig { lookup, head, depth } = self.limits.drafting;
        let sequences = self.running.iter().filter(|request| !request.deferred).count();
        let rows = MAX_VERIFIED_ROWS.min(self.limits.backend_config.max_num_batched_tokens) / sequences.max(1);
        let adjustments: usize =
            self.running.iter().map(|request| request.logits_processors.adjustments() + MAX_DRAFTS).sum();
        let rows = rows.min(
            LogitsProcessing::max_adjustments(&self.limits.backend_config, self.limits.unpadded_vocab)
                / adjustments.max(1),
        );
        if rows < 2 || !(lookup || head) || self.running.iter().any(RunningRequest::is_prefilling) {
            return Vec::new();
        }
        let plans = self.running.iter_mut().enumerate().filter(|(_, request)| !request.deferred).filter_map(
            |(index, request)| {
                let matched = if lookup { request.look_up(&mut self.draft_length) } else { 0 };
                let most = request.room_for_drafts().min(rows - 1).min(depth.unwrap_or(MAX_DRAFTS));
                let sources =
                    [(matched > 0).then_some(DraftSource::PromptLookup(matched)), head.then_some(DraftSource::Mtp)];
                let choices = sources.into_iter().flatten().map(|source| match depth {
                    Some(_) => (source, (most, 0.0)),
                    None => (source, self.draft_length.choose(source, sequences, most)),
                });
                let (source, (depth, _)) = choices.max_by(|(_, (_, a)), (_, (_, b))| a.total_cmp(b))?;
                (depth > 0).then_some(DraftPlan { index, source, depth })
            },
        );
        plans.collect()
    }

    /// Gives requests their drafts for the next step. None of theirs may be in flight.
    pub(super) fn draft(&mut self) -> Result<()> {
        (0..self.running.len()).try_for_each(|index| self.reserve(index))?;
        let mut plans = self.plan_drafts();
        // With recurrent state, each draft needs a slot for the state that its rejection goes back to.
        for DraftPlan { index, depth, .. } in plans.iter_mut().filter(|_| self.limits.recurrent) {
            let slots = &mut self.running[*index].draft_slots;
            slots.extend(std::iter::from_fn(|| self.cache.take_slot(&[])).take(*depth));
            *depth = slots.len();
        }
        let of_head = Vec::from_iter(plans.iter().filter(|plan| plan.source == DraftSource::Mtp).copied());
        let mut from_head = self.run_head(&of_head)?.into_iter();
        for DraftPlan { index, source, depth } in plans {
            let request = &mut self.running[index];
            let tokens =
                if source == DraftSource::Mtp { from_head.next().unwrap_or_default() } else { request.propose(depth) };
            request.set_drafts(source, tokens, &mut self.cache);
        }
        Ok(())
    }

    /// One drafting step for each depth. Tokens pass from one to the next on the device.
    fn run_head(&mut self, plans: &[DraftPlan]) -> Result<Vec<Vec<u32>>> {
        let levels = plans.iter().map(|plan| plan.depth).max().unwrap_or(0);
        let (mut drafts, ahead) = (vec![Vec::new(); plans.len()], usize::from(self.backend.runs_ahead()));
        for level in 0..levels + ahead {
            if level < levels {
                let mut batch = Batch { drafting: true, ..Batch::default() };
                for &DraftPlan { index, .. } in plans.iter().filter(|plan| plan.depth > level) {
                    self.running[index].extend_head(&mut batch, level, &mut self.cache);
                }
                self.backend.launch(&batch)?;
            }
            if let Some(level) = level.checked_sub(ahead) {
                // In a pipeline, other requests' steps may be ahead of these.
                while self.collected_early.len() < self.in_flight.len() {
                    self.collected_early.push_back(self.backend.collect()?);
                }
                let members = drafts.iter_mut().zip(plans).filter(|(_, plan)| plan.depth > level);
                for ((drafts, &DraftPlan { index, .. }), sampled) in members.zip(self.backend.collect()?) {
                    let (request, depth) = (&self.running[index], level + 1);
                    let (after, token, logprob) = (request.generated(), sampled.token, sampled.logprob);
                    tracing::trace!(parent: &request.span, after, depth, token, logprob, "the head drafted");
                    self.head_failed |= !logprob.is_finite();
                    drafts.push(token);
                }
            }
        }
        Ok(drafts)
    }
}
