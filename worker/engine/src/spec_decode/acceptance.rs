//! The chance that a draft is accepted, if those before it are. It is calibrated on the drafts that were verified.

use spillway_ir::{SampledToken, Sampling, gumbel};

use super::kalman::{Kalman, Vector};
use super::prompt_lookup::LONG_MATCH;

/// How many of the head's last drafts stand for those to come.
const RECENT: usize = 32;
/// The doubt about the head's weights at first, and the share of it that each observation brings back.
const DOUBT: Vector = [1.0, 0.4, 0.3];
const DRIFT: f64 = 0.03;

/// What is known of a head's draft before it is verified.
#[derive(Debug, Clone, Copy)]
pub struct Confidence(Vector);

impl Confidence {
    /// Of the draft after `level` others, sampled from the row at `position`.
    ///
    /// The model samples with the same Gumbel noise, so it differs only if its logits overturn the draft's lead. That
    /// lead is the draft's log-odds plus its noise.
    pub fn new(draft: &SampledToken, sampling: Sampling, position: usize, level: usize) -> Self {
        let logprob = f64::from(draft.logprob).min(-1e-6);
        let noise = sampling.temperature * gumbel(sampling.seed, position, draft.token);
        let lead = logprob - (-logprob.exp_m1()).ln() + f64::from(noise);
        Self([1.0, if draft.logprob.is_finite() { lead.clamp(-4.0, 7.0) } else { -4.0 }, level.min(3) as f64])
    }

    /// Of a token that the model is forced to take.
    pub const CERTAIN: Self = Self([1.0, 7.0, 0.0]);
}

pub struct Acceptance {
    /// A logistic regression on [`Confidence`].
    head: Kalman,
    recent: [Confidence; RECENT],
    next: usize,
    /// For ever longer matches of prompt lookup, a moving average and the weight of all that it holds.
    lookup: [(f64, f64); 4],
}

impl Default for Acceptance {
    fn default() -> Self {
        Self {
            head: Kalman::new([0.0, 0.7, -0.2], DOUBT),
            recent: std::array::from_fn(|index| Confidence([1.0, (index % 4) as f64, 0.0])),
            next: 0,
            lookup: [0.3, 0.4, 0.6, 0.85].map(|chance| (chance, 4.0)),
        }
    }
}

fn match_class(length: usize) -> usize {
    match length {
        ..=2 => 0,
        3 => 1,
        4..LONG_MATCH => 2,
        _ => 3,
    }
}

impl Acceptance {
    pub fn of_head(&self, Confidence(features): Confidence) -> f64 {
        1.0 / (1.0 + (-self.head.predict(features)).exp())
    }

    /// The chances of some typical drafts of the head.
    pub fn outlook(&self) -> [f64; RECENT] {
        self.recent.map(|confidence| self.of_head(confidence))
    }

    pub fn record_head(&mut self, confidence: Confidence, accepted: bool) {
        (self.recent[self.next], self.next) = (confidence, (self.next + 1) % RECENT);
        // A head that is always right, or always wrong, must not take the weights out of reach.
        let (chance, target) = (self.of_head(confidence), if accepted { 0.995 } else { 0.005 });
        let slope = (chance * (1.0 - chance)).max(0.01);
        self.head.drift_apart(DOUBT.map(|doubt| doubt * DRIFT));
        self.head.update(confidence.0, (target - chance) / slope, 1.0 / slope);
    }

    /// Lets new observations outweigh those from long ago.
    pub fn doubt_head(&mut self) {
        self.head = Kalman::new(self.head.weights, DOUBT);
    }

    /// Of the token that follows a match of this length.
    pub fn of_lookup(&self, length: usize) -> f64 {
        self.lookup[match_class(length)].0
    }

    pub fn record_lookup(&mut self, length: usize, accepted: bool) {
        let (chance, weight) = &mut self.lookup[match_class(length)];
        *weight = 0.98 * *weight + 1.0;
        *chance += (f64::from(u8::from(accepted)) - *chance) / *weight;
    }
}
