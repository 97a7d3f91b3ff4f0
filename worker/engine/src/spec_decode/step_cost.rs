//! What drafts add to the time of a decode step, fitted to the steps that have run.
//!
//! With offloaded experts, most of a row's cost is the misses that it brings, so the fit follows the hit rate.

use super::kalman::{Kalman, Vector};

/// A step in which every request decodes.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepShape {
    pub sequences: usize,
    pub drafts: usize,
    /// How many of them should be accepted.
    pub expected: f64,
}

/// The passes of the MTP head since the last step, one for each level of drafts.
#[derive(Debug, Clone, Copy, Default)]
pub struct HeadTime {
    pub levels: usize,
    pub seconds: f64,
}

/// What drafting costs, in the tokens that the same time gives on average. Whatever promises more raises the tokens a
/// second (Dinkelbach's method for a ratio).
#[derive(Debug, Clone, Copy)]
pub struct Prices {
    /// Of verifying one draft.
    pub row: f64,
    /// Of one pass of the head, for all requests.
    pub level: f64,
    /// Of having drafts at all, for all requests.
    pub entry: f64,
    pub max_depth: usize,
}

/// A step with drafts cannot be launched ahead, and a gain of less than this share could be noise.
const MIN_GAIN: f64 = 0.03;

/// This many outliers in a row mean that the costs have changed.
const CHANGE_POINT: u32 = 3;

/// For one number of sequences.
pub struct StepCost {
    sequences: f64,
    /// The seconds of a plain step, and those added by having drafts and by each draft.
    time: Kalman,
    /// The variance of a step's time, over its square.
    noise: f64,
    /// Steps in a row that were far from their prediction.
    outliers: u32,
    level_seconds: f64,
    /// Moving averages over the steps.
    features: Vector,
    levels: f64,
    accepted: f64,
}

fn follow(average: &mut f64, value: f64) {
    *average += 0.05 * (value - *average);
}

impl StepCost {
    /// From the time of one plain step.
    pub fn new(sequences: usize, seconds: f64) -> Self {
        let sequences = sequences as f64;
        let weights = [seconds, 0.0, seconds / (sequences + 4.0)];
        Self {
            sequences,
            time: Kalman::new(weights, Self::doubt(weights, sequences)),
            noise: 0.01,
            outliers: 0,
            level_seconds: 0.05 * seconds,
            features: [1.0, 0.0, 0.0],
            levels: 0.0,
            accepted: 0.0,
        }
    }

    fn doubt([plain, ..]: Vector, sequences: f64) -> Vector {
        [0.3 * plain, 0.1 * plain, plain / (sequences + 2.0)]
    }

    /// Lets new observations of drafts outweigh those from long ago.
    pub fn doubt_drafts(&mut self) {
        let [_, entry, row] = Self::doubt(self.time.weights, self.sequences);
        self.time.drift_apart([0.0, entry, row]);
    }

    /// `seconds` are those of the step alone.
    pub fn observe(&mut self, shape: StepShape, seconds: f64, head: HeadTime) {
        let features = [1.0, f64::from(shape.drafts > 0), shape.drafts as f64];
        self.time.drift_together(0.03);
        self.time.drift_apart(Self::doubt(self.time.weights, self.sequences).map(|doubt| 0.01 * doubt));
        let predicted = self.time.predict(features);
        let noise = self.noise * predicted.powi(2);
        // One slow step on a busy machine says little.
        let limit = 3.0 * (self.time.variance(features) + noise).sqrt();
        let error = (seconds - predicted).max(-limit).min(limit);
        self.time.update(features, error, noise);
        self.outliers = if error.abs() < limit { 0 } else { self.outliers + 1 };
        if self.outliers >= CHANGE_POINT {
            self.doubt_drafts();
        }
        let [plain, entry, row] = self.time.weights;
        let plain = plain.max(0.05 * seconds.min(predicted));
        self.time.weights = [plain, entry.max(0.0), row.max(0.002 * plain / self.sequences)];
        follow(&mut self.noise, (error / predicted).powi(2).clamp(1e-4, 1.0));

        if head.levels > 0 {
            let ratio = (head.seconds / head.levels as f64 / self.level_seconds).clamp(0.5, 2.0);
            self.level_seconds = (self.level_seconds * ratio.powf(0.25)).max(1e-3 * plain);
        }
        self.features.iter_mut().zip(features).for_each(|(average, value)| follow(average, value));
        follow(&mut self.levels, head.levels as f64);
        follow(&mut self.accepted, shape.expected);
    }

    pub fn prices(&self, max_depth: usize) -> Prices {
        let [plain, entry, row] = self.time.weights;
        let seconds = self.time.predict(self.features) + self.levels * self.level_seconds;
        let rate = ((self.sequences + self.accepted) / seconds).max(self.sequences / plain);
        Prices {
            row: rate * row,
            level: rate * self.level_seconds,
            entry: rate * entry + MIN_GAIN * self.sequences,
            max_depth,
        }
    }
}
