//! A Kalman filter over the weights of a linear model, which is online regression for weights that drift.

use std::array::from_fn;

pub type Vector = [f64; 3];

pub struct Kalman {
    pub weights: Vector,
    covariance: [Vector; 3],
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Kalman {
    pub fn new(weights: Vector, deviations: Vector) -> Self {
        let mut filter = Self { weights, covariance: Default::default() };
        filter.drift_apart(deviations);
        filter
    }

    pub fn predict(&self, features: Vector) -> f64 {
        dot(self.weights, features)
    }

    /// The variance of [`Self::predict`].
    pub fn variance(&self, features: Vector) -> f64 {
        dot(self.covariance.map(|row| dot(row, features)), features)
    }

    /// Takes in an observation that was `error` above the prediction, and has noise of this variance.
    pub fn update(&mut self, features: Vector, error: f64, noise: f64) {
        let (spread, total) = (self.covariance.map(|row| dot(row, features)), self.variance(features) + noise);
        self.weights = from_fn(|i| self.weights[i] + spread[i] * error / total);
        self.add_covariance(|i, j| -spread[i] * spread[j] / total);
    }

    /// Each weight may have changed by about this much.
    pub fn drift_apart(&mut self, deviations: Vector) {
        self.add_covariance(|i, j| if i == j { deviations[i].powi(2) } else { 0.0 });
    }

    /// All weights may have changed by about this share.
    pub fn drift_together(&mut self, share: f64) {
        let change = self.weights.map(|weight| weight * share);
        self.add_covariance(|i, j| change[i] * change[j]);
    }

    fn add_covariance(&mut self, entry: impl Fn(usize, usize) -> f64) {
        self.covariance = from_fn(|i| from_fn(|j| self.covariance[i][j] + entry(i, j)));
    }
}
