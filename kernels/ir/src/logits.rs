//! The inputs of the logits processors: penalties, logit bias, the grammar's mask and min-p. They change what is
//! sampled, and leave the reported log-probabilities the model's own.

use crate::{BackendConfig, MAX_VERIFIED_ROWS, Result, SHORT_ROWS, ensure};

/// An adjusted logit stays within plus and minus this.
pub const MAX_ADJUSTED_LOGIT: f32 = 1e30;
/// The adjustments that a step has room for, for each sequence, beyond one whole vocabulary.
const ADJUSTMENTS_PER_SEQUENCE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LogitAdjustment {
    pub id: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub penalty: f32,
    /// Added after that.
    pub bias: f32,
}

impl LogitAdjustment {
    pub fn apply(&self, logit: f32) -> f32 {
        let penalized = if logit > 0.0 { logit / self.penalty } else { logit * self.penalty };
        (penalized + self.bias).clamp(-MAX_ADJUSTED_LOGIT, MAX_ADJUSTED_LOGIT)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LogitsProcessing {
    /// An index into the batch's sample requests.
    pub sample_request: usize,
    /// At most one for each id.
    pub adjustments: Vec<LogitAdjustment>,
    /// A bit for each id that may be sampled, the lowest bit first, and at least one set. `None` allows all.
    pub allowed: Option<Vec<u32>>,
    /// Of what top-k and top-p keep, keeps those at least this share as likely as the likeliest, after temperature.
    pub min_p: f32,
}

impl LogitsProcessing {
    /// The most sample requests with logits processing in one step: one for each sequence, and some for drafts.
    pub fn max_per_step(config: &BackendConfig) -> usize {
        (config.sequences * SHORT_ROWS).min(MAX_VERIFIED_ROWS).max(config.sequences)
    }

    /// The most adjustments in one step, where `vocabulary` ids may be sampled.
    pub fn max_adjustments(config: &BackendConfig, vocabulary: usize) -> usize {
        vocabulary
            .saturating_mul(Self::max_per_step(config))
            .min(vocabulary + ADJUSTMENTS_PER_SEQUENCE * config.sequences)
    }

    /// Whether a mask allows any of the first `vocabulary` ids.
    pub fn allows_any(mask: &[u32], vocabulary: usize) -> bool {
        let first = mask.iter().position(|&word| word != 0);
        first.is_some_and(|word| 32 * word + (mask[word].trailing_zeros() as usize) < vocabulary)
    }

    pub fn mask_has(mask: &[u32], id: u32) -> bool {
        mask[id as usize / 32] >> (id % 32) & 1 == 1
    }

    pub fn allows(&self, id: u32) -> bool {
        self.allowed.as_ref().is_none_or(|mask| Self::mask_has(mask, id))
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        let sound = |adjustment: &LogitAdjustment| {
            (adjustment.id as usize) < vocabulary
                && adjustment.penalty > 0.0
                && (adjustment.penalty + adjustment.bias).is_finite()
        };
        ensure!(
            self.adjustments.iter().all(sound),
            "an adjustment of sample request {} is out of range",
            self.sample_request
        );
        let whole = |mask: &Vec<u32>| mask.len() == vocabulary.div_ceil(32) && Self::allows_any(mask, vocabulary);
        ensure!(
            self.allowed.as_ref().is_none_or(whole),
            "sample request {} needs a whole mask that allows an id",
            self.sample_request
        );
        ensure!((0.0..=1.0).contains(&self.min_p), "min-p must be from 0 to 1, not {}", self.min_p);
        Ok(())
    }
}
