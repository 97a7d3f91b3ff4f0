//! The pre half of a hyper-connection, which mixes the residual streams into a block's input.

use super::expect_streams;
use crate::{Buf, Matrix, Precision, Program, Result, Vector, ensure};

/// Opens a block: with n the stream norm of `input`, `out` is the mean over the streams of
/// `n · sigmoid(up · silu(down · n / streams))`. `out` is bf16.
#[derive(Debug, Clone)]
pub struct HyperPre {
    pub input: Buf,
    pub streams: usize,
    pub norm: Vector,
    pub eps: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// A row of weights for each stream, and the f32 buffer that gets `2 · sigmoid(weights · n / streams)`.
    pub gates: Option<(Vector, Buf)>,
    pub out: Buf,
}

impl HyperPre {
    /// That of one stream.
    pub fn width(&self) -> usize {
        self.norm.len() / self.streams
    }

    pub(super) fn check(&self, program: &Program) -> Result<()> {
        expect_streams(&self.norm, self.streams)?;
        let (all, rank) = (self.norm.len(), self.down.rows);
        let fits = (self.down.cols, self.up.rows, self.up.cols) == (all, all, rank);
        ensure!(fits, "down and up must take {all} values to {rank} and back");
        if let Some((weights, gates)) = &self.gates {
            ensure!(weights.len() == self.streams * all && *gates != self.input, "each gate needs {all} weights");
            program.expect(*gates, self.streams, Precision::F32)?;
        }
        program.expect(self.input, all, Precision::F32)?;
        program.expect(self.out, self.width(), Precision::Bf16)
    }
}
