//! A request's drafts in speculative decoding: making room, verifying, and rolling back those that are rejected.

use std::collections::VecDeque;

use spillway_ir::{Batch, LogitsProcessing, PAGE_TOKENS, SampleRequest, SampledToken, Sequence, Token};

use super::RunningRequest;
use crate::kv_cache::{KvCacheManager, SetElasticPages};
use crate::logits::{LogitsProcessors, NextSample};
use crate::spec_decode::{Acceptance, Confidence, DraftSource, PromptLookup};

pub struct Draft {
    pub token: u32,
    pub source: DraftSource,
    /// That it is accepted, and all before it.
    pub chance: f64,
    /// The logits processing of the token after it.
    pub next: NextSample,
}

#[derive(Default)]
pub struct DraftState {
    lookup: PromptLookup,
    /// While drafts are made: the logits processors as they would be after them.
    fork: Option<LogitsProcessors>,
    /// The head's guesses at the next tokens. The last may have been too unlikely for a draft, and is judged all the
    /// same, so that the calibration covers it.
    guesses: VecDeque<(u32, Confidence)>,
}

impl RunningRequest {
    /// The length of the match that [`Self::propose`] would follow.
    pub fn look_up(&mut self, acceptance: &mut Acceptance) -> usize {
        let lookup = &mut self.draft_state.lookup;
        lookup.follow(&self.tokens, |length, was_right| acceptance.record_lookup(length, was_right));
        lookup.length
    }

    /// The length of the match, and what followed it.
    pub fn propose(&self, count: usize) -> (usize, Vec<u32>) {
        (self.draft_state.lookup.length, self.draft_state.lookup.propose(&self.tokens, count))
    }

    pub fn may_draft(&self) -> bool {
        self.drafts.is_empty() && self.has_room_for_draft() && self.logits_processors.is_ready()
    }

    /// The last token of all needs no row.
    fn has_room_for_draft(&self) -> bool {
        self.launched + self.drafts.len() + 2 < self.end
    }

    pub fn chance_of_drafts(&self) -> f64 {
        self.drafts.back().map_or(1.0, |draft| draft.chance)
    }

    pub fn reserve_draft_page(
        &mut self,
        cache: &mut KvCacheManager,
        spare_window_pages: usize,
        set_elastic_pages: SetElasticPages<'_>,
    ) -> bool {
        let position = self.launched + self.drafts.len() + 1;
        if !self.has_room_for_draft() || !position.is_multiple_of(PAGE_TOKENS) {
            return self.has_room_for_draft();
        }
        let pages = position / PAGE_TOKENS + 1;
        let fits =
            spare_window_pages > 0 && cache.allocate(&mut self.block_table, pages, set_elastic_pages).unwrap_or(false);
        if fits {
            cache.slide_windows(&mut self.block_table, self.launched..position + 1);
        }
        fits
    }

    /// With recurrent state, each draft needs a slot for the state that its rejection goes back to.
    pub fn reserve_draft_slot(&mut self, cache: &mut KvCacheManager, kept_snapshots: usize) -> bool {
        let slot = if cache.snapshot_count() > kept_snapshots { cache.take_slot(&[]) } else { cache.free_slot() };
        self.draft_slots.extend(slot);
        slot.is_some()
    }

    /// The logits processing of the token after the drafts.
    fn after_drafts(&self) -> NextSample {
        self.drafts.back().map_or_else(|| self.logits_processors.next(self.generated()), |draft| draft.next.clone())
    }

    /// Adds the row that samples the next draft. It samples with the target's own noise, penalties and grammar, so that
    /// the two agree as often as they can.
    pub fn extend_head(&mut self, batch: &mut Batch, cache: &mut KvCacheManager) {
        let (row, position, state_to) = (batch.tokens.len(), self.launched + self.drafts.len(), self.draft_slots[0]);
        let (token, state_from) =
            self.drafts.back().map_or((self.tokens[self.launched], self.slot), |draft| (draft.token, state_to));
        batch.tokens.push(Token::Id(token));
        let sequence = cache.sequence(&mut self.block_table, self.launched..position + 1);
        batch.sequences.push(self.images.describe(Sequence { position, rows: 1, state_from, state_to, ..sequence }));
        let (forced, processing) = self.after_drafts();
        batch.logits_processing.extend(processing.map(|it| LogitsProcessing { sample_request: row, ..it }));
        batch.sample_requests.push(SampleRequest {
            row,
            sampling: self.sampling,
            forced,
            token_slot: None,
            top_logprobs: 0,
        });
    }

    /// Takes the answer to [`Self::extend_head`] as a draft if its chance is above `price`, and says whether it did.
    pub fn take_head_draft(&mut self, sampled: &SampledToken, acceptance: &Acceptance, price: f64) -> bool {
        let (level, after, token, logprob) = (self.drafts.len(), self.generated(), sampled.token, sampled.logprob);
        tracing::trace!(parent: &self.span, after, depth = level + 1, token, logprob, "the head drafted");
        let processors = self.draft_state.fork.as_ref().unwrap_or(&self.logits_processors);
        let confidence = match processors.forced(after + level) {
            Some(_) => Confidence::CERTAIN,
            None => Confidence::new(sampled, self.sampling, self.launched + level, level),
        };
        self.draft_state.guesses.truncate(level);
        self.draft_state.guesses.push_back((token, confidence));
        let chance = self.chance_of_drafts() * acceptance.of_head(confidence);
        chance > price && self.push_draft(token, DraftSource::Mtp, chance)
    }

    /// Adds a draft, unless it could not be sampled or would end the request.
    pub fn push_draft(&mut self, token: u32, source: DraftSource, chance: f64) -> bool {
        if self.stops.contains(&token) {
            return false;
        }
        let known = self.tokens.len();
        self.tokens.extend(self.drafts.iter().map(|draft| draft.token).chain([token]));
        let fork = self.draft_state.fork.get_or_insert_with(|| self.logits_processors.fork());
        let next = fork.after_draft(&self.tokens[self.prompt_len..]);
        self.tokens.truncate(known);
        next.map(|next| self.drafts.push_back(Draft { token, source, chance, next })).is_some()
    }

    /// Releases what was reserved for drafts that were not made.
    pub fn end_drafting(&mut self, cache: &mut KvCacheManager) {
        self.draft_state.fork = None;
        let kept = self.drafts.len().min(self.draft_slots.len());
        self.draft_slots.drain(kept..).for_each(|slot| cache.release_slot(slot));
    }

    /// Compares the token sampled for a position with the next draft, if there is one. Returns that draft's source and
    /// whether it was right.
    pub(super) fn verify(
        &mut self,
        position: usize,
        token: u32,
        cache: &mut KvCacheManager,
        acceptance: &mut Acceptance,
    ) -> Option<(DraftSource, bool)> {
        if let Some((guess, confidence)) = self.draft_state.guesses.pop_front() {
            acceptance.record_head(confidence, guess == token);
            self.draft_state.guesses.retain(|_| guess == token);
        }
        let draft = self.drafts.pop_front()?;
        let accepted = draft.token == token;
        if !accepted {
            self.launched = position;
            self.drafts.clear();
            if let Some(before) = self.draft_slots.front_mut() {
                std::mem::swap(before, &mut self.slot);
            }
        } else if position.is_multiple_of(PAGE_TOKENS)
            && let Some(before) = self.draft_slots.pop_front()
        {
            self.cache_full_pages(cache);
            self.snapshots.pass_page_end(position, before, cache, &self.block_table);
        }
        let spent = self.draft_slots.len().saturating_sub(self.drafts.len());
        self.draft_slots.drain(..spent).for_each(|slot| cache.release_slot(slot));
        Some((draft.source, accepted))
    }
}
