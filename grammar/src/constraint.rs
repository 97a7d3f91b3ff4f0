//! Constrained decoding: one output's state in its grammar, and the token mask that follows from it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use crate::{Error, cause};

const DEAD_END: &str = "it has a dead end, where no token can come next";

#[derive(Clone)]
pub struct Constraint {
    /// Not llguidance's `Matcher`, which keeps only the text of a failure.
    parser: TokenParser,
    failure: Option<Error>,
    known: Arc<SimpleVob>,
    stop_ids: Vec<u32>,
    pub(crate) fuel_spent: u64,
}

impl Constraint {
    pub(crate) fn new(parser: TokenParser, known: Arc<SimpleVob>, stop_ids: &[u32]) -> Self {
        let stop_ids = stop_ids.iter().copied().filter(|&id| (id as usize) < known.len()).collect();
        Self { parser, failure: None, known, stop_ids, fuel_spent: 0 }
    }

    /// A bit for each id, lowest bit first, set if the token may come next. A stop token may where the grammar may
    /// end, or where the grammar names it. No bit is set only if the grammar is complete and there is no stop token.
    pub fn mask(&mut self) -> Result<Vec<u32>, Error> {
        let may_end = self.may_end()?;
        if self.parser.stopped() {
            return self.with_stops(vec![0; self.known.len().div_ceil(32)], may_end);
        }
        let allowed = self.run(TokenParser::compute_mask)?;
        let words = allowed.as_slice().iter().zip(self.known.as_slice()).take(self.known.len().div_ceil(32));
        let mask = words.map(|(allowed, known)| allowed & known).collect();
        self.fuel_spent += self.parser.last_step_stats().lexer_cost;
        self.with_stops(mask, may_end)
    }

    /// Tries the candidates one by one, which takes no fuel.
    pub(crate) fn mask_among(&mut self, is_candidate: impl Fn(u32) -> bool) -> Result<Vec<u32>, Error> {
        let may_end = self.may_end()?;
        let mut mask = vec![0; self.known.len().div_ceil(32)];
        for id in self.known.clone().iter().filter(|&id| is_candidate(id)) {
            mask[id as usize / 32] |= u32::from(self.run(|parser| parser.validate_token(id))?) << (id % 32);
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
        if self.stop_ids.contains(&token) && self.may_end()? {
            return Ok(());
        }
        if token as usize >= self.known.len() || !self.run(|parser| parser.validate_token(token))? {
            return Err(Error::Rejected(token));
        }
        self.run(|parser| parser.consume_token(token).and_then(|_| parser.check_stop())).map(drop)
    }

    fn may_end(&mut self) -> Result<bool, Error> {
        self.run(|parser| Ok(parser.is_accepting()))
    }

    /// A parser that has failed or panicked is not used again.
    fn run<T>(&mut self, work: impl FnOnce(&mut TokenParser) -> anyhow::Result<T>) -> Result<T, Error> {
        self.failure.clone().map_or(Ok(()), Err)?;
        catch_unwind(AssertUnwindSafe(|| work(&mut self.parser))).map_err(|error| {
            let is_dead_end = self.parser.stop_reason() == StopReason::NoExtensionBias;
            self.failure.insert(Error::Stuck(if is_dead_end { DEAD_END.into() } else { cause(error) })).clone()
        })
    }
}
