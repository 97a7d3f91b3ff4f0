//! One running request: which rows it still needs, and what the tokens sampled from them mean.

mod drafts;
mod images;
mod restore;

use std::collections::VecDeque;

use spillway_ir::{
    Batch, LogitsProcessing, MAX_TOP_LOGPROBS, PAGE_TOKENS, SampleRequest, SampledToken, Sampling, Sequence, Snapshot,
    Token,
};
use spillway_proto::{self as proto, Admit, Alternative, Finish, FinishReason, PrefixRetention, Update};
use tracing::Span;

use self::drafts::{Draft, DraftState};
pub use self::images::TileRows;
use self::images::{PromptTile, RequestImages};
use super::Limits;
use super::offload::Restore;
use crate::kv_cache::{BlockTable, KvCacheManager, Snapshots};
use crate::logits::{GrammarCompiler, LogitsProcessors};
use crate::spec_decode::{Acceptance, DraftSource};

/// A request waits a step for another to compute this many of its tokens.
const MIN_SHARED_TOKENS: usize = 4 * PAGE_TOKENS;

pub struct RunningRequest {
    pub id: u64,
    pub attempt: u32,
    pub rank: u64,
    pub tenant: String,
    pub token_slot: u32,
    /// Its recurrent state.
    pub slot: u32,
    pub has_slot: bool,
    pub block_table: BlockTable,
    /// It has no part in the step that is being launched: in a pipeline, or while it has a `restore`.
    pub deferred: bool,
    /// It was left out of the last step to wait for another's prefix.
    pub awaits_prefix: bool,
    /// Steps in a row that had no room for its penalties and biases.
    pub steps_left_out: u32,
    pub logits_processors: LogitsProcessors,
    pub images: RequestImages,
    pub span: Span,
    /// Those of the next step, or of the one in flight that are yet to be verified.
    pub drafts: VecDeque<Draft>,
    /// With recurrent state, a slot for the state before each draft.
    pub draft_slots: VecDeque<u32>,
    pub restore: Option<Restore>,
    /// Its pages, windows and state have come back from the tiers.
    is_restored: bool,
    draft_state: DraftState,
    snapshots: Snapshots,
    /// The snapshot that its first step starts from.
    resumed_state: Option<u32>,
    /// How far the cache had its tokens, with or without a snapshot and windows.
    matched: usize,
    /// Once its first step is launched: how many of the prompt's tokens it found in the cache.
    cached: Option<usize>,
    reported: bool,
    /// The prompt, then every token sampled and collected.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// How many tokens it came with. Rows up to here are prefill.
    admitted_len: usize,
    /// The prompt's length plus `max_tokens`.
    end: usize,
    /// Rows that are in the cache, or in a step in flight.
    launched: usize,
    /// The first prompt position to score.
    score_from: usize,
    sampling: Sampling,
    stops: Vec<u32>,
    top_logprobs: usize,
}

impl RunningRequest {
    /// The request with no last-token slot, state slot or pages yet, or how it ends without running.
    pub fn new(admit: Admit, limits: &Limits, compiler: Option<&GrammarCompiler>) -> Result<Self, Finish> {
        let request = admit.request.unwrap_or_default();
        let prompt_len = request.prompt.len();
        let end = prompt_len + request.max_tokens as usize;
        let tokens = [&request.prompt[..], &request.generated].concat();
        let invalid = |message| Err(Finish::new(FinishReason::Invalid, message));
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= limits.vocabulary) {
            return invalid(format!("token id {id} is outside the vocabulary of {}", limits.vocabulary));
        }
        if prompt_len == 0 || request.top_logprobs as usize > MAX_TOP_LOGPROBS {
            return invalid(format!("a request needs a prompt, and at most {MAX_TOP_LOGPROBS} top logprobs"));
        }
        if end > limits.context {
            let message =
                format!("the prompt and max_tokens come to {end} tokens, but the context is {}", limits.context);
            return Err(Finish::new(FinishReason::TooLong, message));
        }
        let score_from = request.score_prompt_from.map_or(prompt_len, |from| from.max(1) as usize);
        let only_scores = tokens.len() == prompt_len && score_from < prompt_len;
        if tokens.len() >= end && !only_scores {
            return Err(Finish::new(FinishReason::Length, ""));
        }
        let sampling =
            request.sampling.map_or(Sampling::GREEDY, |proto::Sampling { temperature, top_k, top_p, seed, .. }| {
                Sampling { temperature, top_k, top_p, seed }
            });
        let origin = request.origin.clone().unwrap_or_default();
        let span = spillway_telemetry::request_span("worker", &origin.request_id, &origin.traceparent);
        span.record("attempt", i64::from(admit.attempt)).record("prompt_tokens", prompt_len as i64);
        let block_table = BlockTable::new(&request, limits.reuses_prefixes);
        let takes_snapshots = limits.recurrent && block_table.retention != PrefixRetention::None;
        Ok(Self {
            id: admit.request_id,
            attempt: admit.attempt,
            rank: admit.rank,
            token_slot: 0,
            slot: 0,
            has_slot: false,
            block_table,
            deferred: false,
            awaits_prefix: false,
            steps_left_out: 0,
            logits_processors: LogitsProcessors::new(&request, limits.unpadded_vocab, compiler)?,
            images: RequestImages::new(&request, limits).map_err(|why| Finish::new(FinishReason::Invalid, why))?,
            span,
            snapshots: if takes_snapshots { Snapshots::new(prompt_len) } else { Snapshots::default() },
            drafts: VecDeque::new(),
            draft_slots: VecDeque::new(),
            draft_state: DraftState::default(),
            restore: None,
            is_restored: false,
            resumed_state: None,
            matched: 0,
            cached: None,
            reported: false,
            admitted_len: tokens.len(),
            tokens,
            prompt_len,
            end,
            launched: 0,
            score_from,
            sampling,
            stops: request.stop_token_ids,
            tenant: request.tenant,
            top_logprobs: request.top_logprobs as usize,
        })
    }

    /// There are as many state slots as requests, and snapshots yield. So only drafts in flight can make it wait for
    /// one, and no more are made while it does.
    pub fn find_slot(&mut self, cache: &mut KvCacheManager) {
        if !self.has_slot
            && let Some(slot) = cache.take_slot(&[])
        {
            (self.slot, self.has_slot) = (slot, true);
        }
    }

    pub fn has_started(&self) -> bool {
        self.cached.is_some()
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The tokens whose rows may come from the cache: not the last, nor any whose logits score the prompt.
    fn reusable(&self) -> &[u32] {
        let first_answer = if self.score_from < self.prompt_len { self.score_from } else { self.tokens.len() };
        &self.tokens[..first_answer - 1]
    }

    /// Before its first step: trades its pages for the longest prefix that the cache has now.
    pub fn match_prefix(&mut self, cache: &mut KvCacheManager) {
        if self.keeps_restored(cache) {
            return;
        }
        let length = self.reusable().len();
        let hit = cache.match_prefix(&mut self.block_table, &self.tokens[..length]);
        (self.launched, self.resumed_state, self.matched) = (hit.position, hit.state, hit.matched);
    }

    /// Whether `other`, which is in the step, has so much of this prompt to come that it pays to start only after that.
    pub fn should_await(&self, other: &Self) -> bool {
        let needed = (self.launched + MIN_SHARED_TOKENS).max((other.block_table.shared + 1) * PAGE_TOKENS);
        self.block_table.keys.agree(&other.block_table.keys, needed / PAGE_TOKENS)
            && self.reusable().get(..needed).is_some_and(|start| other.tokens.starts_with(start))
    }

    /// Whether its next row cannot be launched before the step in flight is read.
    pub fn awaits_token(&self) -> bool {
        let needs_token =
            self.launched >= self.tokens.len() && self.logits_processors.needs_all_of(self.generated() + 1);
        !self.drafts.is_empty() || (needs_token && self.rows_ready() > 0)
    }

    /// Whether a step in flight has the last of its known tokens.
    pub fn is_sampling(&self) -> bool {
        self.launched >= self.tokens.len() || self.rows_ready() == 0
    }

    pub fn is_prefilling(&self) -> bool {
        self.launched < self.admitted_len && self.rows_ready() > 0
    }

    /// Rows that can be launched now. Past the known tokens, a step in flight is sampling one more. The last token of
    /// all needs no row.
    pub fn rows_ready(&self) -> usize {
        (self.tokens.len() + self.drafts.len()).max(self.launched + 1).min(self.end - 1) - self.launched
    }

    /// Pages for every row that is ready.
    pub fn pages_needed(&self) -> usize {
        (self.launched + self.rows_ready()).div_ceil(PAGE_TOKENS)
    }

    /// Whether the tower's rows are there for any step that it may take next.
    pub fn has_images_ready(&self) -> bool {
        self.images.are_ready(self.launched)
    }

    /// See [`RequestImages::lacking`].
    pub fn lacking_tiles(&mut self, all: bool) -> impl Iterator<Item = &mut PromptTile> {
        self.images.lacking(self.launched, all)
    }

    /// If a chunk of `rows` lies within an image that must not be split: the rows to that one's end.
    pub fn rows_to_finish_image(&self, rows: usize) -> Option<usize> {
        let span = self.images.split_by(self.launched + rows).filter(|span| rows > 0 && span.start <= self.launched)?;
        Some(span.end() - self.launched)
    }

    /// How many of its ready rows to run, of at most `limit`. Images may leave none. Each page after the first is taken from `spare_pages`.
    pub fn rows_within(&self, limit: usize, spare_pages: &mut usize) -> usize {
        let (offset, ready) = (self.launched % PAGE_TOKENS, self.rows_ready());
        if !self.drafts.is_empty() {
            // They have their pages, and a state slot each.
            return ready;
        }
        if !self.has_images_ready() {
            return 0;
        }
        let limit = limit.min(spare_pages.saturating_mul(PAGE_TOKENS).saturating_add(PAGE_TOKENS - offset));
        let rows = self.snapshots.cut(&self.block_table, self.launched, ready.min(limit), limit < ready);
        let rows =
            self.images.split_by(self.launched + rows).map_or(rows, |span| span.start.saturating_sub(self.launched));
        *spare_pages -= (offset + rows).saturating_sub(1) / PAGE_TOKENS;
        rows
    }

    /// Adds rows to a batch, and returns the positions of the tokens that its new sample requests will answer with.
    pub fn extend(
        &mut self,
        batch: &mut Batch,
        rows: usize,
        cache: &mut KvCacheManager,
    ) -> impl Iterator<Item = usize> + use<> {
        let (start, first_row) = (self.launched, batch.tokens.len());
        self.launched += rows;
        if !self.has_started() {
            self.cached = Some(start.min(self.prompt_len));
            self.span.record("cached_tokens", self.cached.map(|cached| cached as i64));
            // Requests have parted here once, so more may.
            self.block_table.add_reuse_point(self.matched);
        }
        let known =
            self.tokens[start.min(self.tokens.len())..].iter().chain(self.drafts.iter().map(|draft| &draft.token));
        batch.tokens.extend(known.map(|&id| Token::Id(id)).chain([Token::Slot(self.token_slot)]).take(rows));
        let (state_from, state_to) = (self.resumed_state.take().unwrap_or(self.slot), self.slot);
        let sequence = self.images.describe(cache.sequence(&mut self.block_table, start..self.launched));
        self.images.add_rows(batch, start..self.launched);
        batch.sequences.push(Sequence { state_from, state_to, ..sequence });
        self.snapshots.plan(batch, cache, &self.block_table);
        self.slot = batch.sequences.last().map_or(self.slot, |sequence| sequence.state_to);
        let sequence = batch.sequences.len() - 1;
        batch.snapshots.extend((1..).zip(&self.draft_slots).map(|(rows, &slot)| Snapshot { sequence, rows, slot }));

        let scored = self.score_from.max(start + 1)..self.prompt_len.min(self.launched + 1);
        let positions = scored.chain(self.tokens.len().max(start + 1)..=self.launched);
        for position in positions.clone() {
            let after_draft = position.checked_sub(self.tokens.len() + 1).and_then(|index| self.drafts.get_mut(index));
            let (forced, processing) = match (after_draft, position.checked_sub(self.prompt_len)) {
                (Some(draft), _) => std::mem::take(&mut draft.next),
                (None, Some(generated)) => self.logits_processors.next(generated),
                (None, None) => (Some(self.tokens[position]), None),
            };
            batch.logits_processing.extend(
                processing
                    .map(|processing| LogitsProcessing { sample_request: batch.sample_requests.len(), ..processing }),
            );
            batch.sample_requests.push(SampleRequest {
                row: first_row + (position - 1 - start),
                sampling: if forced.is_some() { Sampling::GREEDY } else { self.sampling },
                forced,
                token_slot: (position >= self.prompt_len).then_some(self.token_slot),
                top_logprobs: self.top_logprobs,
            });
        }
        positions
    }

    /// Shares the pages and snapshots of the rows launched so far, as far as their tokens are known.
    pub fn cache_full_pages(&mut self, cache: &mut KvCacheManager) {
        cache.cache_full_pages(&mut self.block_table, &self.tokens[..self.launched.min(self.tokens.len())]);
        self.snapshots.commit(cache, &self.block_table);
    }

    /// Once its rows are launched: releases the sliding windows' pages that no later row reads, even after a rollback.
    pub fn slide_windows(&mut self, cache: &mut KvCacheManager) {
        cache.slide_windows(&mut self.block_table, self.launched - self.drafts.len()..self.launched);
    }

    /// An empty update. The attempt's first says what was cached.
    pub fn update(&mut self) -> Update {
        let cached_tokens = self.cached.filter(|_| !std::mem::replace(&mut self.reported, true));
        Update {
            request_id: self.id,
            attempt: self.attempt,
            cached_tokens: cached_tokens.map(|count| count as u32),
            ..Default::default()
        }
    }

    /// The prompt's tokens, and those of them that were cached.
    pub fn reuse(&self) -> (usize, usize) {
        (self.prompt_len, self.cached.unwrap_or(0))
    }

    /// Whether the row that answers for a position was rolled back, as it followed a rejected draft.
    pub fn was_rolled_back(&self, position: usize) -> bool {
        position > self.launched
    }

    /// Takes in the answer for a position, which may end the request. If there was a draft for it, returns that one's
    /// source and whether it was right.
    pub fn accept(
        &mut self,
        position: usize,
        sampled: SampledToken,
        update: &mut Update,
        cache: &mut KvCacheManager,
        acceptance: &mut Acceptance,
    ) -> Option<(DraftSource, bool)> {
        if !(sampled.logprob.is_finite() && sampled.top.iter().all(|(_, logprob)| logprob.is_finite())) {
            let mut finish =
                Finish::new(FinishReason::Failed, format!("the logits for token {position} are not finite"));
            finish.remedy = NOT_FINITE_REMEDY.into();
            update.finish = Some(finish);
            return None;
        }
        let verified = self.verify(position, sampled.token, cache, acceptance);
        let top = sampled.top.into_iter().map(|(id, logprob)| Alternative { id, logprob }).collect();
        let token = proto::Token { index: position as u32, id: sampled.token, logprob: sampled.logprob, top };
        let is_output = position >= self.prompt_len;
        if is_output {
            self.tokens.push(sampled.token);
            update.tokens.push(proto::Token { index: (position - self.prompt_len) as u32, ..token });
        } else {
            update.prompt_scores.push(token);
        }
        if is_output && self.stops.contains(&sampled.token) {
            update.finish = Some(Finish::new(FinishReason::Stop, ""));
        } else if position + 1 == self.end {
            update.finish = Some(Finish::new(FinishReason::Length, ""));
        } else if is_output {
            update.finish = self.logits_processors.observe(&self.tokens[self.prompt_len..]).err();
        }
        verified
    }
}

pub const NOT_FINITE_REMEDY: &str = "download the checkpoint again, and run `spillway parity` to check the kernels";
