//! Changes to one pick's logits. They steer the draw, and leave the reported log-probabilities the model's own.

use crate::{Layout, MAX_VERIFIED_ROWS, Result, ensure};

/// A nudged logit stays within plus and minus this.
pub const MAX_NUDGED: f32 = 1e30;
/// The nudges that a step has room for, for each sequence, beyond one whole vocabulary.
const NUDGES_PER_SEQUENCE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Nudge {
    pub id: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub penalty: f32,
    /// Added after that.
    pub bias: f32,
}

impl Nudge {
    pub fn apply(&self, logit: f32) -> f32 {
        let penalized = if logit > 0.0 { logit / self.penalty } else { logit * self.penalty };
        (penalized + self.bias).clamp(-MAX_NUDGED, MAX_NUDGED)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shaping {
    /// An index into the batch's picks.
    pub pick: usize,
    /// At most one for each id.
    pub nudges: Vec<Nudge>,
    /// A bit for each id that may be drawn, the lowest bit first, and at least one set. `None` allows all.
    pub allowed: Option<Vec<u32>>,
    /// Of what top-k and top-p keep, keeps those at least this share as likely as the likeliest, after temperature.
    pub min_p: f32,
}

impl Shaping {
    /// The most shapings in one step: one for each sequence, and some for drafts.
    pub fn most(layout: &Layout) -> usize {
        layout.sequences + MAX_VERIFIED_ROWS
    }

    /// The most nudges in one step, where `vocabulary` ids may be drawn.
    pub fn most_nudges(layout: &Layout, vocabulary: usize) -> usize {
        vocabulary.saturating_mul(Self::most(layout)).min(vocabulary + NUDGES_PER_SEQUENCE * layout.sequences)
    }

    /// Whether a mask allows any of the first `vocabulary` ids.
    pub fn allows_any(mask: &[u32], vocabulary: usize) -> bool {
        let first = mask.iter().position(|&word| word != 0);
        first.is_some_and(|word| 32 * word + (mask[word].trailing_zeros() as usize) < vocabulary)
    }

    pub fn allows(&self, id: u32) -> bool {
        self.allowed.as_ref().is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1)
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        let sound = |nudge: &Nudge| {
            (nudge.id as usize) < vocabulary && nudge.penalty > 0.0 && (nudge.penalty + nudge.bias).is_finite()
        };
        ensure!(self.nudges.iter().all(sound), "a nudge of pick {} is out of range", self.pick);
        let whole = |mask: &Vec<u32>| mask.len() == vocabulary.div_ceil(32) && Self::allows_any(mask, vocabulary);
        ensure!(self.allowed.as_ref().is_none_or(whole), "pick {} needs a whole mask that allows an id", self.pick);
        ensure!((0.0..=1.0).contains(&self.min_p), "min-p must be from 0 to 1, not {}", self.min_p);
        Ok(())
    }
}
