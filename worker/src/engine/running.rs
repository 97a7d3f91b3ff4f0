//! One admitted request: which rows it still needs, and what their answers mean.

use spillway_backend::{Batch, MAX_TOP_LOGPROBS, PAGE_TOKENS, Pick, Picked, Sampling, Sequence, Token};
use spillway_proto::{self as proto, Admit, Alternative, EndReason, Ending, Update};

use super::Limits;

pub struct Running {
    pub id: u64,
    pub attempt: u32,
    pub rank: u64,
    /// Its recurrent state and its lane.
    pub slot: u32,
    pub pages: Vec<u32>,
    /// The prompt, then every token drawn and collected.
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

impl Running {
    /// The request with no slot or pages yet, or how it ends without running.
    pub fn new(admit: Admit, limits: &Limits) -> Result<Self, Ending> {
        let request = admit.request.unwrap_or_default();
        let prompt_len = request.prompt.len();
        let end = prompt_len + request.max_tokens as usize;
        let tokens = [request.prompt, request.generated].concat();
        let invalid = |message| Err(Ending::new(EndReason::Invalid, message));
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= limits.vocabulary) {
            return invalid(format!("token id {id} is outside the vocabulary of {}", limits.vocabulary));
        }
        if prompt_len == 0 || request.top_logprobs as usize > MAX_TOP_LOGPROBS {
            return invalid(format!("a request needs a prompt, and at most {MAX_TOP_LOGPROBS} top logprobs"));
        }
        if end > limits.context {
            let message =
                format!("the prompt and max_tokens come to {end} tokens, but the context is {}", limits.context);
            return Err(Ending::new(EndReason::TooLong, message));
        }
        let score_from = request.score_prompt_from.map_or(prompt_len, |from| from.max(1) as usize);
        let only_scores = tokens.len() == prompt_len && score_from < prompt_len;
        if tokens.len() >= end && !only_scores {
            return Err(Ending::new(EndReason::Length, ""));
        }
        let sampling =
            request.sampling.map_or(Sampling::GREEDY, |proto::Sampling { temperature, top_k, top_p, seed, .. }| {
                Sampling { temperature, top_k, top_p, seed }
            });
        Ok(Self {
            id: admit.request_id,
            attempt: admit.attempt,
            rank: admit.rank,
            slot: 0,
            pages: Vec::new(),
            admitted_len: tokens.len(),
            tokens,
            prompt_len,
            end,
            launched: 0,
            score_from,
            sampling,
            stops: request.stop_token_ids,
            top_logprobs: request.top_logprobs as usize,
        })
    }

    pub fn is_prefilling(&self) -> bool {
        self.launched < self.admitted_len && self.rows_ready() > 0
    }

    /// Rows that can be launched now. Past the known tokens, a step in flight is drawing one more. The last token of
    /// all needs no row.
    pub fn rows_ready(&self) -> usize {
        self.tokens.len().max(self.launched + 1).min(self.end - 1) - self.launched
    }

    /// Pages for every row that is ready.
    pub fn pages_needed(&self) -> usize {
        (self.launched + self.rows_ready()).div_ceil(PAGE_TOKENS)
    }

    /// Adds rows to a batch, and returns the positions of the tokens that its new picks will answer with.
    pub fn extend(&mut self, batch: &mut Batch, rows: usize) -> impl Iterator<Item = usize> + use<> {
        let (start, first_row) = (self.launched, batch.tokens.len());
        self.launched += rows;
        let token = |position| self.tokens.get(position).map_or(Token::Lane(self.slot), |&id| Token::Id(id));
        batch.tokens.extend((start..self.launched).map(token));
        let (pages, slot) = (self.pages.clone(), self.slot);
        batch.sequences.push(Sequence { rows, position: start, pages, state_from: slot, state_to: slot });

        let scored = self.score_from.max(start + 1)..self.prompt_len.min(self.launched + 1);
        let positions = scored.chain((self.launched >= self.tokens.len()).then_some(self.launched));
        batch.picks.extend(positions.clone().map(|position| {
            let forced = (position < self.prompt_len).then(|| self.tokens[position]);
            Pick {
                row: first_row + (position - 1 - start),
                sampling: if forced.is_some() { Sampling::GREEDY } else { self.sampling },
                forced,
                lane: forced.is_none().then_some(slot),
                top_logprobs: self.top_logprobs,
            }
        }));
        positions
    }

    /// Takes in the answer for a position. It may end the request.
    pub fn accept(&mut self, position: usize, picked: Picked, update: &mut Update) {
        if !(picked.logprob.is_finite() && picked.top.iter().all(|(_, logprob)| logprob.is_finite())) {
            let mut ending = Ending::new(EndReason::Failed, format!("the logits for token {position} are not finite"));
            ending.remedy = NOT_FINITE_REMEDY.into();
            update.ending = Some(ending);
            return;
        }
        let top = picked.top.into_iter().map(|(id, logprob)| Alternative { id, logprob }).collect();
        let token = proto::Token { index: position as u32, id: picked.token, logprob: picked.logprob, top };
        let drawn = position >= self.prompt_len;
        if drawn {
            self.tokens.push(picked.token);
            update.tokens.push(proto::Token { index: (position - self.prompt_len) as u32, ..token });
        } else {
            update.prompt_scores.push(token);
        }
        if drawn && self.stops.contains(&picked.token) {
            update.ending = Some(Ending::new(EndReason::Stop, ""));
        } else if position + 1 == self.end {
            update.ending = Some(Ending::new(EndReason::Length, ""));
        }
    }
}

pub const NOT_FINITE_REMEDY: &str = "download the checkpoint again, and run `spillway parity` to check the kernels";
