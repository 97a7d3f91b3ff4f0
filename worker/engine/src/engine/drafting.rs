//! The step loop's part in speculative decoding: choosing each request's drafts, and running the MTP head for them.

use spillway_ir::{Batch, LogitsProcessing, MAX_VERIFIED_ROWS, Result};

use super::Engine;
use super::request::RunningRequest;
use crate::spec_decode::{Acceptance, DraftConfig, DraftSource, MAX_DRAFTS, Prices};

/// What is to be drafted for a step.
pub(super) struct DraftPlan {
    prices: Prices,
    /// Places among the running requests.
    by_lookup: Vec<usize>,
    by_head: Vec<usize>,
}

/// The chance that each draft after a match of this length is accepted, and all before it.
fn lookup_chances(acceptance: &Acceptance, length: usize) -> impl Iterator<Item = f64> {
    (length..).scan(1.0, |chance, length| {
        *chance *= acceptance.of_lookup(length);
        Some(*chance)
    })
}

/// The tokens that one more draft of the head should gain, after drafts that are all accepted with this chance. One
/// that turns out to be unlikely is dropped, and loses nothing.
fn gain(outlook: &[f64], chance: f64, prices: Prices) -> f64 {
    outlook.iter().map(|next| (chance * next - prices.row).max(0.0)).sum::<f64>() / outlook.len() as f64
}

/// The tokens that a request should gain by starting the head.
fn head_gain(outlook: &[f64], prices: Prices, sequences: usize) -> f64 {
    let mean = outlook.iter().sum::<f64>() / outlook.len() as f64;
    let at = |level: usize| gain(outlook, mean.powi(level as i32), prices) - prices.level / sequences as f64;
    at(0) + (1..prices.max_depth).map(at).take_while(|&gain| gain > 0.0).sum::<f64>()
}

impl Engine<'_> {
    /// The drafts that would pay after the tokens known now. There are none in a step that prefills.
    pub(super) fn plan_drafts(&mut self) -> Option<DraftPlan> {
        let DraftConfig { lookup, head, depth } = self.limits.drafting;
        if !(lookup || head) || self.running.iter().any(RunningRequest::is_prefilling) {
            return None;
        }
        let sequences = self.running.iter().filter(|request| !request.deferred).count();
        let prices = depth.map_or_else(|| self.draft_length.prices(sequences), |depth| Some(Prices::fixed(depth)))?;
        let prices =
            Prices { max_depth: prices.max_depth.min(self.max_rows_each(sequences).checked_sub(1)?), ..prices };

        let acceptance = &mut self.draft_length.acceptance;
        let of_head = head.then(|| head_gain(&acceptance.outlook(), prices, sequences));
        let of_head = of_head.filter(|&gain| gain > prices.entry.min(0.0));
        let (mut plan, mut total) = (DraftPlan { prices, by_lookup: Vec::new(), by_head: Vec::new() }, 0.0);
        for (index, request) in self.running.iter_mut().enumerate() {
            if request.deferred || !request.may_draft() || prices.max_depth == 0 {
                continue;
            }
            let matched = if lookup && !(head && depth.is_some()) { request.look_up(acceptance) } else { 0 };
            let chances = lookup_chances(acceptance, matched).take(if matched > 0 { prices.max_depth } else { 0 });
            let of_lookup: f64 = chances.map(|chance| (chance - prices.row).max(0.0)).sum();
            if of_lookup > of_head.unwrap_or(0.0).max(0.0) {
                plan.by_lookup.push(index);
                total += of_lookup;
            } else if let Some(gain) = of_head {
                plan.by_head.push(index);
                total += gain;
            }
        }
        (total > prices.entry && plan.by_lookup.len() + plan.by_head.len() > 0).then_some(plan)
    }

    /// The rows that a step has room for, for each of its sequences.
    fn max_rows_each(&self, sequences: usize) -> usize {
        let config = &self.limits.backend_config;
        let adjustments: usize =
            self.running.iter().map(|request| request.logits_processors.adjustments() + MAX_DRAFTS).sum();
        let by_adjustments = LogitsProcessing::max_adjustments(config, self.limits.unpadded_vocab) / adjustments.max(1);
        by_adjustments.min(MAX_VERIFIED_ROWS.min(config.max_num_batched_tokens) / sequences.max(1))
    }

    /// Gives requests their drafts for the next step. None of theirs may be in flight.
    pub(super) fn draft(&mut self) -> Result<()> {
        (0..self.running.len()).try_for_each(|index| self.reserve(index))?;
        let Some(DraftPlan { prices, by_lookup, by_head }) = self.plan_drafts() else { return Ok(()) };
        for &index in &by_lookup {
            self.copy_match(index, prices);
        }
        self.run_head(by_head.clone(), prices)?;
        for index in by_lookup.into_iter().chain(by_head) {
            self.running[index].end_drafting(&mut self.cache);
        }
        Ok(())
    }

    fn copy_match(&mut self, index: usize, prices: Prices) {
        let (length, tokens) = self.running[index].propose(prices.max_depth);
        let drafts = Vec::from_iter(tokens.into_iter().zip(lookup_chances(&self.draft_length.acceptance, length)));
        for (token, chance) in drafts {
            let fits = chance > prices.row && self.reserve_draft(index);
            if !(fits && self.running[index].push_draft(token, DraftSource::PromptLookup, chance)) {
                break;
            }
        }
    }

    /// One drafting step for each level, for the requests whose drafts so far are likely enough to go on from.
    fn run_head(&mut self, mut members: Vec<usize>, prices: Prices) -> Result<()> {
        let outlook = self.draft_length.acceptance.outlook();
        for level in 0..prices.max_depth {
            let gain_of = |request: &RunningRequest| gain(&outlook, request.chance_of_drafts(), prices);
            members.retain(|&index| (level == 0 || gain_of(&self.running[index]) > 0.0) && self.reserve_draft(index));
            let total: f64 = members.iter().map(|&index| gain_of(&self.running[index])).sum();
            if members.is_empty() || (level > 0 && total <= prices.level) {
                break;
            }
            let (began, mut batch) = ((self.stopwatch)(), Batch { drafting: true, ..Batch::default() });
            members.iter().for_each(|&index| self.running[index].extend_head(&mut batch, &mut self.cache));
            self.save_evicted()?;
            self.backend.launch(&batch)?;
            // In a pipeline, other requests' steps may be ahead of this one.
            while self.collected_early.len() < self.in_flight.len() {
                self.collected_early.push_back(self.backend.collect()?);
            }
            let mut answers = self.backend.collect()?.into_iter();
            self.head_kernel_times.extend(self.backend.kernel_times());
            members.retain(|&index| {
                let Some(sampled) = answers.next() else { return false };
                self.head_failed |= !sampled.logprob.is_finite();
                self.running[index].take_head_draft(&sampled, &self.draft_length.acceptance, prices.row)
            });
            self.head_time.levels += 1;
            self.head_time.seconds += (self.stopwatch)().saturating_sub(began).as_secs_f64();
        }
        Ok(())
    }

    /// Gets a request the pages and the state slot for one more draft. No other request loses any for it.
    fn reserve_draft(&mut self, index: usize) -> bool {
        let spare_window_pages = self.spare_window_pages();
        // Each request may want its latest snapshot for its next turn.
        let kept_snapshots = if self.limits.drafting.depth.is_some() { 0 } else { self.running.len() };
        let request = &mut self.running[index];
        let set_elastic_pages = &mut |pages| self.backend.set_elastic_pages(pages);
        request.reserve_draft_page(&mut self.cache, spare_window_pages, set_elastic_pages)
            && (!self.limits.recurrent || request.reserve_draft_slot(&mut self.cache, kept_snapshots))
    }
}
