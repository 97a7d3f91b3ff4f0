//! The gated MLP (SwiGLU), as a dense FFN and as an expert.

use crate::{Buf, Matrix, Precision, Program, Result, Vector, ensure};

/// How an [`Mlp`] joins its gate g and its up value u.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Activation {
    /// `u · g · sigmoid(g)`
    #[default]
    Silu,
    /// `(u + 1) · g · sigmoid(alpha · g)`, after g is capped at `limit` and u is clamped to `±limit`.
    Clamped { alpha: f32, limit: f32 },
}

/// The weights of `down(activation(gate x, up x))`. The three may differ in format.
#[derive(Debug, Clone)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// Added to the outputs of `gate`, `up` and `down`.
    pub biases: Option<[Vector; 3]>,
    pub activation: Activation,
}

impl Mlp {
    /// With SiLU and no biases.
    pub fn new(gate: Matrix, up: Matrix, down: Matrix) -> Self {
        Self { gate, up, down, biases: None, activation: Activation::Silu }
    }

    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Packed bytes, without block scales.
    pub fn bytes(&self) -> usize {
        self.matrices().iter().map(|matrix| matrix.data.len()).sum()
    }

    /// Where each matrix starts when an expert is one run of bytes, and that run's length. It is whole pages, which is
    /// what can be pinned.
    pub fn packed_layout(&self) -> ([usize; 3], usize) {
        let [gate, up, down] = self.matrices().map(|matrix| matrix.data.len().next_multiple_of(256));
        ([0, gate, gate + up], (gate + up + down).next_multiple_of(4096))
    }

    pub(super) fn check(&self, program: &Program, input: Buf, out: Buf) -> Result<()> {
        let Self { gate, up, down, biases, .. } = self;
        ensure!((gate.rows, gate.cols) == (up.rows, up.cols), "gate and up must have one shape");
        let rows = [gate.rows, up.rows, down.rows];
        ensure!(
            biases.iter().all(|all| all.each_ref().map(|bias| bias.len()) == rows),
            "biases must have {rows:?} values"
        );
        ensure!(down.cols == up.rows, "down takes {} inputs, but up gives {}", down.cols, up.rows);
        program.expect(input, up.cols, Precision::Bf16)?;
        program.expect(out, down.rows, Precision::F32)
    }
}

/// A dense feed-forward network (FFN): `out += scale · mlp(input)`, from a bf16 buffer to an f32 one.
#[derive(Debug, Clone)]
pub struct Ffn {
    pub input: Buf,
    pub mlp: Mlp,
    pub scale: f32,
    pub out: Buf,
}

impl Ffn {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        self.mlp.check(program, self.input, self.out)
    }
}
