//! One output's way through its grammar.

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
}

impl Constraint {
    pub(crate) fn new(matcher: Matcher, known: Arc<SimpleVob>, stop_ids: &[u32]) -> Self {
        let stop_ids = stop_ids.iter().copied().filter(|&id| (id as usize) < known.len()).collect();
        Self { matcher, known, stop_ids }
    }

    /// A bit for each id, lowest bit first, set if the token may come next. A stop token may where the grammar may
    /// end, or where the grammar names it. No bit is set only if the grammar is complete and there is no stop token.
    pub fn mask(&mut self) -> Result<Vec<u32>, Error> {
        let may_end = self.matcher.is_accepting().map_err(stuck)?;
        let allowed = self.matcher.compute_mask_or_eos().map_err(stuck)?;
        let words = allowed.as_slice().iter().zip(self.known.as_slice()).take(self.known.len().div_ceil(32));
        let mut mask: Vec<_> = words.map(|(allowed, known)| allowed & known).collect();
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

    /// Whether nothing but a stop token may follow.
    pub fn is_complete(&mut self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

fn stuck(error: impl ToString) -> Error {
    let cause = cause(error);
    // llguidance gives only the name of its reason to stop.
    Error::Stuck(if cause.contains("NoExtension") { DEAD_END.into() } else { cause })
}
