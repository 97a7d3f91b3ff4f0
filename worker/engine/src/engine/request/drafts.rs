//! A request's drafts in speculative decoding: making room, verifying, and rolling back those that are rejected.

use spillway_ir::{Batch, PAGE_TOKENS, SampleRequest, Sequence, Token};

use super::RunningRequest;
use crate::kv_cache::KvCacheManager;
use crate::logits::NextSample;
use crate::spec_decode::{DraftLength, DraftSource};

pub struct Draft {
    pub token: u32,
    pub source: DraftSource,
    /// The logits processing of the token after it.
    pub next: NextSample,
}

impl RunningRequest {
    /// The length of the match that [`Self::propose`] would follow.
    pub fn look_up(&mut self, draft_length: &mut DraftLength) -> usize {
        self.lookup.follow(&self.tokens, |length, was_right| {
            draft_length.record(DraftSource::PromptLookup(length), was_right)
        });
        self.lookup.length
    }

    pub fn propose(&self, count: usize) -> Vec<u32> {
        self.lookup.propose(&self.tokens, count)
    }

    /// Drafts stop at the end of a page. They then need no pages of their own, and a snapshot can be kept there.
    pub fn room_for_drafts(&self) -> usize {
        let room = (PAGE_TOKENS - 1 - self.launched % PAGE_TOKENS).min(self.end.saturating_sub(self.launched + 2));
        if self.drafts.is_empty() { room } else { 0 }
    }

    /// Adds the row that samples the draft after `level` others. It samples with the target's own noise, so that the
    /// two agree as often as they can.
    pub fn extend_head(&mut self, batch: &mut Batch, level: usize, cache: &mut KvCacheManager) {
        let (row, position, state_to) = (batch.tokens.len(), self.launched + level, self.draft_slots[0]);
        batch.tokens.push(self.tokens.get(position).map_or(Token::Slot(self.token_slot), |&id| Token::Id(id)));
        let state_from = if level == 0 { self.slot } else { state_to };
        let sequence = cache.sequence(&mut self.block_table, position..position + 1);
        batch.sequences.push(Sequence { state_from, state_to, ..sequence });
        batch.sample_requests.push(SampleRequest {
            row,
            sampling: self.sampling,
            forced: None,
            token_slot: Some(self.token_slot),
            top_logprobs: 0,
        });
    }

    /// Keeps the drafts up to the first that could not be sampled, or would end the request.
    pub fn set_drafts(&mut self, source: DraftSource, tokens: Vec<u32>, cache: &mut KvCacheManager) {
        let (known, generated) = (self.tokens.len(), self.generated());
        self.tokens.extend(tokens.iter().take_while(|token| !self.stops.contains(token)));
        let next_samples = self.logits_processors.after_drafts(&self.tokens[self.prompt_len..], generated);
        self.drafts.extend(self.tokens.drain(known..).zip(next_samples).map(|(token, next)| Draft {
            token,
            source,
            next,
        }));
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
    ) -> Option<(DraftSource, bool)> {
        let draft = self.drafts.pop_front()?;
        let accepted = draft.token == token;
        if !accepted {
            self.launched = position;
            self.drafts.clear();
            if let Some(before) = self.draft_slots.front_mut() {
                std::mem::swap(before, &mut self.slot);
            }
        }
        let spent = self.draft_slots.len().saturating_sub(self.drafts.len());
        self.draft_slots.drain(..spent).for_each(|slot| cache.release_slot(slot));
        Some((draft.source, accepted))
    }
}
