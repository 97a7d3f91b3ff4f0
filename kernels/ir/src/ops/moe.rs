//! A mixture of experts (MoE) with softmax top-k routing.

use crate::{Buf, Matrix, Mlp, Precision, Program, Result, Vector, ensure};

/// Routed experts: `out += scale · (Σ weightₑ · expertₑ(input) + shared)`, from a bf16 buffer to an f32 one.
///
/// The weights are the `top_k` largest of `softmax(router · input + router_bias)`, the lower index winning a tie. The
/// router's arithmetic must not depend on the shape of the batch.
#[derive(Debug, Clone)]
pub struct Moe {
    pub input: Buf,
    pub router: Matrix,
    pub router_bias: Option<Vector>,
    pub top_k: usize,
    /// Rescales the kept weights to sum to 1.
    pub normalize: bool,
    /// Alike in shapes, formats, activation and whether they have biases.
    pub experts: Vec<Mlp>,
    pub shared: Option<SharedExpert>,
    pub scale: f32,
    pub out: Buf,
}

impl Moe {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let count = self.experts.len();
        ensure!(self.router.rows == count, "the router scores {} experts of {count}", self.router.rows);
        ensure!(self.router_bias.iter().all(|bias| bias.len() == count), "the router's bias must have {count} values");
        ensure!((1..=count).contains(&self.top_k), "cannot pick {} of {count} experts", self.top_k);
        let shape = |mlp: &Mlp| {
            let biases = mlp.biases.as_ref().map(|all| all.each_ref().map(|bias| bias.len()));
            (mlp.matrices().map(|matrix| (matrix.format, matrix.rows, matrix.cols)), biases, mlp.activation)
        };
        let first = shape(&self.experts[0]);
        ensure!(self.experts.iter().all(|mlp| shape(mlp) == first), "a layer's experts must share shape and format");
        if let Some(shared) = &self.shared {
            ensure!(shared.gate.rows == 1, "the shared expert's gate must have one row");
            program.expect(self.input, shared.gate.cols, Precision::Bf16)?;
            shared.mlp.check(program, self.input, self.out)?;
        }
        program.expect(self.input, self.router.cols, Precision::Bf16)?;
        self.experts[0].check(program, self.input, self.out)
    }
}

/// `sigmoid(gate · x) · mlp(x)`, where `gate` has one row.
#[derive(Debug, Clone)]
pub struct SharedExpert {
    pub mlp: Mlp,
    pub gate: Matrix,
}
