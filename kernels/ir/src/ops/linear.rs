//! A linear layer: one matmul, or several on the same input, as in a fused QKV projection.

use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Setting, Vector, WeightClass, ensure};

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
    /// The width of `out`.
    pub fn rows(&self) -> usize {
        self.weights.iter().map(|matrix| matrix.rows).sum()
    }
}

/// Activations arrive as bf16, so matmuls with bf16 weights are exact. Other weights may be rounded to bf16.
pub(super) fn matmul_tolerance(weights: &[Matrix]) -> f64 {
    if weights.iter().all(|matrix| matrix.format == Format::Bf16) { 5e-4 } else { 5e-3 }
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn check(&self) -> Result<()> {
        let alike = self.weights.iter().all(|matrix| matrix.cols == self.weights[0].cols);
        ensure!(alike && !self.weights.is_empty(), "it needs matrices that all take one width");
        let rows = self.rows();
        ensure!(self.bias.as_ref().is_none_or(|bias| bias.len() == rows), "the bias must have {rows} values");
        Ok(())
    }

    operands! { |op|
        input: Read, Bf16, op.weights[0].cols;
        out: if op.add.is_some() { Accumulate } else { Write }, F32, op.rows();
    }

    // Unless a neighbour has a `projection_class`.
    matrices!(|weights| WeightClass::Attention.of(weights));

    fn vectors(&self) -> Vec<&Vector> {
        self.bias.iter().collect()
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.bias.is_some().into()]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::residual_scale(self.add.unwrap_or(0.0))]
    }

    fn tolerance(&self) -> f64 {
        matmul_tolerance(&self.weights)
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        self.weights.iter_mut().try_for_each(|matrix| matrix.shrink(scale))?;
        self.bias = self.bias.as_ref().map(|bias| bias[..self.rows()].into());
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        let (width, odd) = (2 * format.block_cols().max(128), 3 * format.block_cols().max(32));
        vec![
            ("cell", noise.linear(&[(format, 131)], width, true, Some(0.3))),
            ("cell-odd", noise.linear(&[(format, 37), (format, 3)], odd, false, None)),
        ]
    }
}

impl Noise {
    pub fn linear(&mut self, parts: &[(Format, usize)], cols: usize, bias: bool, add: Option<f32>) -> Linear {
        let weights = parts.iter().map(|&(format, rows)| self.matrix(format, rows, cols)).collect();
        let bias = bias.then(|| self.vector(parts.iter().map(|part| part.1).sum(), 0.0, 0.5));
        Linear { input: Buf::UNSET, weights, bias, out: Buf::UNSET, add }
    }
}
