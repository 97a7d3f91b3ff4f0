//! A request's drafts: making room for them, and taking back the rows of those that are rejected.

use spillway_ir::{Batch, PAGE_TOKENS, SampleRequest, Sequence, Token};

use super::Running;
use crate::engine::cache::Cache;
use crate::engine::drafts::{Pace, Source};
use crate::engine::steering::Next;

pub struct Draft {
    pub token: u32,
    pub source: Source,
    /// How the draw after it is steered.
    pub next: Next,
}

impl Running {
    /// The length of the match that [`Self::propose`] would follow.
    pub fn look_up(&mut self, pace: &mut Pace) -> usize {
        self.lookup.follow(&self.tokens, |length, came_true| pace.judge(Source::Lookup(length), came_true));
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

    /// Adds the row that draws the draft after `level` others. It draws with the target's own noise, so that the two
    /// agree as often as they can.
    pub fn extend_head(&self, batch: &mut Batch, level: usize) {
        let (row, position, state_to) = (batch.tokens.len(), self.launched + level, self.draft_slots[0]);
        batch.tokens.push(self.tokens.get(position).map_or(Token::Slot(self.token_slot), |&id| Token::Id(id)));
        let (pages, state_from) = (self.held.pages.clone(), if level == 0 { self.slot } else { state_to });
        batch.sequences.push(Sequence { rows: 1, position, pages, state_from, state_to });
        batch.sample_requests.push(SampleRequest {
            row,
            sampling: self.sampling,
            forced: None,
            token_slot: Some(self.token_slot),
            top_logprobs: 0,
        });
    }

    /// Keeps the drafts up to the first that could not be drawn, or would end the request.
    pub fn set_drafts(&mut self, source: Source, tokens: Vec<u32>, cache: &mut Cache) {
        let (known, drawn) = (self.tokens.len(), self.drawn());
        self.tokens.extend(tokens.iter().take_while(|token| !self.stops.contains(token)));
        let steered = self.steering.along(&self.tokens[self.prompt_len..], drawn);
        self.drafts.extend(self.tokens.drain(known..).zip(steered).map(|(token, next)| Draft { token, source, next }));
        let kept = self.drafts.len().min(self.draft_slots.len());
        self.draft_slots.drain(kept..).for_each(|slot| cache.release_slot(slot));
    }

    /// Holds the token drawn for a position against the next draft, if there is one. Returns that draft's source and
    /// whether it was right.
    pub(super) fn verify(&mut self, position: usize, token: u32, cache: &mut Cache) -> Option<(Source, bool)> {
        let draft = self.drafts.pop_front()?;
        let accepted = draft.token == token;
        if !accepted {
            self.launched = position;
            self.drafts.clear();
            self.draft_slots.front_mut().into_iter().for_each(|before| std::mem::swap(before, &mut self.slot));
        }
        let spent = self.draft_slots.len().saturating_sub(self.drafts.len());
        self.draft_slots.drain(..spent).for_each(|slot| cache.release_slot(slot));
        Some((draft.source, accepted))
    }
}
