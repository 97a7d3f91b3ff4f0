//! Repeatable made-up data, for holding one instruction set against another.

use spillway_ir::{Format, Matrix, Mlp};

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
    #[cfg(any(test, target_arch = "x86_64"))]
    pub fn bf16_values(&mut self, len: usize) -> Vec<f32> {
        self.values(len).into_iter().map(|value| half::bf16::from_f32(value).to_f32()).collect()
    }

    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Matrix {
        Matrix::random(format, rows, cols, self.bits().into())
    }

    pub fn mlp(&mut self, [gate, up, down]: [Format; 3], width: usize, intermediate: usize) -> Mlp {
        let [gate, up] = [gate, up].map(|format| self.matrix(format, intermediate, width));
        Mlp::new(gate, up, self.matrix(down, width, intermediate))
    }
}
