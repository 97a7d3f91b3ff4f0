//! Repeatable made-up data, for holding one instruction set against another.

use half::{bf16, f16};
use spillway_backend::{Format, Matrix};

#[derive(Default)]
pub struct Noise(u64);

impl Noise {
    fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// Values between −1 and 1.
    pub fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bits().cast_signed() as f32 / i32::MAX as f32).collect()
    }

    /// The same, rounded to bf16.
    pub fn bf16_values(&mut self, len: usize) -> Vec<f32> {
        self.values(len).into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
    }

    /// A matrix of values between −1 and 1.
    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Matrix {
        let values = self.values(rows * cols).into_iter();
        let data: Vec<u8> = match format {
            Format::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Format::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Format::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            // With bit 6 of every byte clear, no packed float is large or NaN.
            _ => (0..rows * format.row_bytes(cols)).map(|_| self.bits() as u8 & 0xbf).collect(),
        };
        let scales = self.values(format.scale_count(rows, cols)).iter().map(|value| value.abs() / 2.0).collect();
        Matrix { format, rows, cols, data: data.into(), scales }
    }
}
