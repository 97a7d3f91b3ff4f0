//! A linear layer on each residual stream of a hyper-connection.

use crate::{Buf, Matrix, Precision, Program, Result, Vector, ensure};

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

impl HyperLinear {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        ensure!(self.input != self.out, "it cannot write its input");
        ensure!(self.norm.len() == self.streams * self.weights.cols, "the norm must cover {} streams", self.streams);
        program.expect(self.input, self.norm.len(), Precision::F32)?;
        program.expect(self.out, self.streams * self.weights.rows, Precision::F32)
    }
}
