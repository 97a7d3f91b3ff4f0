//! Seeded values and weights for probes.

use spillway_ir::{Format, Matrix, Vector, bell};

pub struct Noise(fastrand::Rng);

impl Noise {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    pub fn seed(&mut self) -> u64 {
        self.0.u64(..)
    }

    pub fn shuffled(&mut self, count: usize) -> Vec<u32> {
        let mut ids: Vec<u32> = (0..count as u32).collect();
        self.0.shuffle(&mut ids);
        ids
    }

    /// Bell-shaped, with mean 0 and variance 1.
    pub fn normal(&mut self) -> f32 {
        bell(self.seed())
    }

    pub fn vector(&mut self, len: usize, mean: f32, deviation: f32) -> Vector {
        (0..len).map(|_| mean + deviation * self.normal()).collect()
    }

    /// A matrix that takes inputs of variance 1 to outputs of about the same.
    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Matrix {
        self.matrices(1, format, rows, cols).remove(0)
    }

    pub fn matrices(&mut self, count: usize, format: Format, rows: usize, cols: usize) -> Vec<Matrix> {
        Matrix::random_many(count, format, rows, cols, self.seed())
    }
}
