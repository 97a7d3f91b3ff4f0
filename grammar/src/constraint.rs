//! Constrained decoding: one output's state in its grammar, and the token mask that follows from it.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use crate::{Error, cause};

const DEAD_END: &str = "it has a dead end, where no token can come next";

#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    known: Arc<SimpleVob>,
    stop_ids: Vec<u32>,
    pub(crate) fuel_spent: u64,
}

impl Constraint {
    pub(crate) fn new(matcher: Matcher, known: Arc<SimpleVob>, stop_ids: &[u32]) -> Self {
        let stop_ids = stop_ids.iter().copied().filter(|&id| (id as usize) < known.len()).collect();
        Self { matcher, known, stop_ids, fuel_spent: 0 }
    }

    /// A bit for each id, lowest bit first, set if the token may come next. A stop token may where the grammar may
    /// end, or where the grammar names it. No bit is set only if the grammar is complete and there is no stop token.
    pub fn mask(&mut self) -> Result<Vec<u32>, Error> {
        let may_end = self.matcher.is_accepting().map_err(stuck)?;
        let allowed = self.matcher.compute_mask_or_eos().map_err(stuck)?;
        let words = allowed.as_slice().iter().zip(self.known.as_slice()).take(self.known.len().div_ceil(32));
        let mask = words.map(|(allowed, known)| allowed & known).collect();
        self.fuel_spent += self.matcher.last_step_stats().map_or(0, |stats| stats.lexer_cost);
        self.with_stops(mask, may_end)
    }

    /// Tries the candidates one by one, which takes no fuel.
    pub(crate) fn mask_among(&mut self, is_candidate: impl Fn(u32) -> bool) -> Result<Vec<u32>, Error> {
        let may_end = self.matcher.is_accepting().map_err(stuck)?;
        let mut mask = vec![0; self.known.len().div_ceil(32)];
        for id in self.known.iter().filter(|&id| is_candidate(id)) {
            mask[id as usize / 32] |= (self.matcher.validate_tokens(&[id]).map_err(stuck)? as u32) << (id % 32);
        }
        self.with_stops(mask, may_end)
    }

    fn with_stops(&self, mut mask: Vec<u32>, may_end: bool) -> Result<Vec<u32>, Error> {
        if may_end {
            self.stop_ids.iter().for_each(|&id| mask[id as usize / 32] |= 1 << (id % 32));
        } else if mask.iter().all(|&word| word == 0) {
            return Err(Error::Stuck(DEAD_END.into()));
        }
        Ok(mask)
    }

    /// Moves past a token that the mask allows.
    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        if self.stop_ids.contains(&token) && self.matcher.is_accepting().map_err(stuck)? {
            return Ok(());
        }
        match (token as usize) < self.known.len() && self.matcher.try_consume_tokens(&[token]).map_err(stuck)? == 1 {
            true => Ok(()),
            false => Err(Error::Rejected(token)),
        }
    }
}

fn stuck(error: impl ToString) -> Error {
    let cause = cause(error);
    // llguidance gives only the name of its reason to stop.
    Error::Stuck(if cause.contains("NoExtension") { DEAD_END.into() } else { cause })
}
