//! A linear layer on each residual stream of a hyper-connection.

use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Vector, WeightClass, ensure};

/// Adds `weights · n` to each stream of `out`, where n is that stream's part of the stream norm of `input`.
#[derive(Debug, Clone)]
pub struct HyperLinear {
    pub input: Buf,
    pub streams: usize,
    pub norm: Vector,
    pub eps: f32,
    pub weights: Matrix,
    pub out: Buf,
}

impl Operator for HyperLinear {
    fn name(&self) -> &'static str {
        "stream-linear"
    }

    fn check(&self) -> Result<()> {
        ensure!(self.norm.len() == self.streams * self.weights.cols, "the norm must cover {} streams", self.streams);
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.norm.len();
        out: Accumulate, F32, op.streams * op.weights.rows;
    }

    matrices!(|weights| WeightClass::DraftHead.of([weights]));

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.norm]
    }

    fn tolerance(&self) -> f64 {
        // The normalized streams and the weights are rounded.
        8e-3
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        self.weights.shrink(scale)
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        vec![("cell", noise.hyper_linear(format, [2, 37, format.block_cols().max(128)]))]
    }
}

impl Noise {
    pub fn hyper_linear(&mut self, format: Format, [streams, rows, cols]: [usize; 3]) -> HyperLinear {
        let (norm, weights) = (self.vector(streams * cols, 1.0, 0.3), self.matrix(format, rows, cols));
        HyperLinear { input: Buf::UNSET, streams, norm, eps: 1e-6, weights, out: Buf::UNSET }
    }
}
