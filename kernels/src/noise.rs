//! Seeded values and weights for probes.

use half::{bf16, f16};
use spillway_backend::{Blob, FP8_BLOCK, Format, Matrix, Vector};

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
        let bits = self.seed();
        let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        (sum as f32 - 131_070.0) / 37_837.0
    }

    pub fn vector(&mut self, len: usize, mean: f32, deviation: f32) -> Vector {
        (0..len).map(|_| mean + deviation * self.normal()).collect()
    }

    /// A matrix that takes inputs of variance 1 to outputs of about the same.
    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Matrix {
        self.matrices(1, format, rows, cols).remove(0)
    }

    /// Such matrices, each a row further into the same bytes, so that hundreds cost as little as one.
    pub fn matrices(&mut self, count: usize, format: Format, rows: usize, cols: usize) -> Vec<Matrix> {
        let deviation = (cols as f32).sqrt().recip();
        // Every third column of FP8 blocks holds only the smallest codes, so that subnormals weigh as much as the rest.
        let tiny = |block: usize| block % 3 == 1;
        let len = (rows + count - 1) * cols;
        let bytes = Blob::from(match format {
            Format::Fp8Block => (0..len)
                .map(|index| match self.0.u8(..) {
                    code if tiny(index % cols / FP8_BLOCK) => code & 0x8f,
                    code if code & 0x7f == 0x7f => 0,
                    code => code,
                })
                .collect(),
            _ => encode(format, (0..len).map(|_| deviation * self.normal())),
        });
        let width = format.row_bytes(cols);
        let window = |index: usize| {
            let scales = (0..format.scale_count(rows, cols)).map(|block| {
                let typical_code = if tiny(block % cols.div_ceil(FP8_BLOCK)) { 0.017 } else { 100.0 };
                (0.5 + self.0.f32()) * deviation / typical_code
            });
            let data = bytes.slice(index * width..(index + rows) * width).expect("the bytes cover every window");
            Matrix { format, rows, cols, data, scales: scales.collect() }
        };
        (0..count).map(window).collect()
    }
}

/// The bytes of values in a float format.
pub fn encode(format: Format, values: impl Iterator<Item = f32>) -> Vec<u8> {
    match format {
        Format::F32 => values.flat_map(f32::to_le_bytes).collect(),
        Format::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        Format::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => unreachable!("{format:?} is not a float format"),
    }
}
