//! Follows a grammar whose masks outgrow the limits of a [`Constraint`], at a pace that no step should wait for.

use llguidance::api::ParserLimits;

use crate::{Constraint, Error, Grammars};

/// For one mask. llguidance gets through some 14 million in a second.
const MAX_MASK_FUEL: u64 = 20_000_000;
const MAX_MASK_ITEMS: usize = 20_000_000;

/// llguidance never frees the lexer states that it has built, so after this much fuel it starts afresh.
const MAX_KEPT_FUEL: u64 = 5_000_000;

pub struct SlowConstraint {
    lark: String,
    stop_ids: Vec<u32>,
    pub(crate) limits: ParserLimits,
    /// With the number of tokens that it has taken.
    kept: Option<(Constraint, usize)>,
}

impl SlowConstraint {
    pub fn new(lark: String, stop_ids: Vec<u32>) -> Self {
        let limits = ParserLimits {
            max_items_in_row: MAX_MASK_ITEMS,
            step_max_items: MAX_MASK_ITEMS,
            step_lexer_fuel: MAX_MASK_FUEL,
            max_lexer_states: usize::MAX,
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Self { lark, stop_ids, limits, kept: None }
    }

    /// As [`Constraint::mask`], after `output`, which extends that of the last call. Where even these limits do not
    /// cover the vocabulary, the mask has only markup and single bytes, with which any text can be spelled.
    pub fn mask(&mut self, grammars: &Grammars, output: &[u32]) -> Result<Vec<u32>, Error> {
        let mut constraint = self.after(grammars, output)?;
        let Ok(mask) = constraint.mask() else {
            return self.after(grammars, output)?.mask_among(|id| grammars.is_byte_or_markup(id));
        };
        self.kept = (constraint.fuel_spent <= MAX_KEPT_FUEL).then_some((constraint, output.len()));
        Ok(mask)
    }

    fn after(&mut self, grammars: &Grammars, output: &[u32]) -> Result<Constraint, Error> {
        let take = |(mut constraint, taken): (Constraint, usize)| {
            output[taken..].iter().try_for_each(|&token| constraint.accept(token)).map(|()| constraint)
        };
        // The last mask may have left too little fuel to take a token.
        match self.kept.take().map(take) {
            Some(Ok(constraint)) => Ok(constraint),
            _ => take((grammars.compile_within(&self.lark, &self.stop_ids, self.limits.clone())?, 0)),
        }
    }
}
