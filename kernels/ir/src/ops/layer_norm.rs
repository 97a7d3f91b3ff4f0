//! LayerNorm.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Result, Vector, ensure};

/// `out = weight · (input − mean) / sqrt(variance + eps) + bias`, from an f32 buffer to a bf16 one.
#[derive(Debug, Clone)]
pub struct LayerNorm {
    pub input: Buf,
    pub weight: Vector,
    pub bias: Vector,
    pub eps: f32,
    /// A row is this many runs as long as the weight, each with its own mean and variance.
    pub groups: usize,
    pub out: Buf,
}

impl Operator for LayerNorm {
    fn name(&self) -> &'static str {
        "layer-norm"
    }

    fn check(&self) -> Result<()> {
        ensure!(self.bias.len() == self.weight.len(), "the bias must have {} values", self.weight.len());
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.groups * op.weight.len();
        out: Write, Bf16, op.groups * op.weight.len();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.weight, &self.bias]
    }

    fn tolerance(&self) -> f64 {
        4e-3
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![("odd", noise.layer_norm(67, 4)), ("tiled", noise.layer_norm(1152, 1))]
    }
}

impl Noise {
    pub fn layer_norm(&mut self, width: usize, groups: usize) -> LayerNorm {
        let (weight, bias) = (self.vector(width, 1.0, 0.3), self.vector(width, 0.0, 0.3));
        LayerNorm { input: Buf::UNSET, weight, bias, eps: 0.05, groups, out: Buf::UNSET }
    }
}
