//! The average pooling of a token's patches, with the standardization that follows it in Gemma 4.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Vector, ensure};

/// `out = weight · (mean of the patches) + bias`, between f32 buffers. The patches lie side by side in `input`.
#[derive(Debug, Clone)]
pub struct PatchPool {
    pub input: Buf,
    pub patches: usize,
    pub weight: Vector,
    pub bias: Vector,
    pub out: Buf,
}

impl Operator for PatchPool {
    fn name(&self) -> &'static str {
        "patch-pool"
    }

    fn check(&self) -> Result<()> {
        ensure!(self.bias.len() == self.weight.len(), "the bias must have {} values", self.weight.len());
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.patches * op.weight.len();
        out: Write, F32, op.weight.len();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.weight, &self.bias]
    }

    fn tolerance(&self) -> f64 {
        1e-5
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let (weight, bias) = (noise.vector(300, 1.0, 0.3), noise.vector(300, 0.0, 0.3));
        vec![("odd", Self { input: Buf::UNSET, patches: 9, weight, bias, out: Buf::UNSET })]
    }
}
