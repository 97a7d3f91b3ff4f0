//! A linear layer: one matmul, or several on the same input, as in a fused QKV projection.

use crate::{Buf, Matrix, Precision, Program, Result, Vector, ensure};

/// The matmuls of `weights` with `input`, laid end to end, plus `bias`; from a bf16 buffer to an f32 one.
#[derive(Debug, Clone)]
pub struct Linear {
    pub input: Buf,
    /// Parts may differ in format.
    pub weights: Vec<Matrix>,
    pub bias: Option<Vector>,
    pub out: Buf,
    /// With `Some(scale)`, `out += scale · result` instead of `out = result`.
    pub add: Option<f32>,
}

impl Linear {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let rows = self.weights.iter().map(|matrix| matrix.rows).sum();
        self.weights.iter().try_for_each(|matrix| program.expect(self.input, matrix.cols, Precision::Bf16))?;
        ensure!(self.bias.as_ref().is_none_or(|bias| bias.len() == rows), "the bias must have {rows} values");
        program.expect(self.out, rows, Precision::F32)
    }
}
