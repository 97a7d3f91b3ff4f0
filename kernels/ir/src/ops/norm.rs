//! RMSNorm.

use crate::operator::operands;
use crate::{Buf, Format, Noise, Operator, Setting, Vector};

/// `out = weight · input / sqrt(mean(input²) + eps)`, from an f32 buffer to a bf16 one.
#[derive(Debug, Clone)]
pub struct Norm {
    pub input: Buf,
    pub weight: Vector,
    pub eps: f32,
    pub out: Buf,
}

impl Operator for Norm {
    fn name(&self) -> &'static str {
        "norm"
    }

    operands! { |op|
        input: Read, F32, op.weight.len();
        out: Write, Bf16, op.weight.len();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.weight]
    }

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::eps(self.eps)]
    }

    fn tolerance(&self) -> f64 {
        4e-3
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![("odd", noise.norm(67)), ("tiled", noise.norm(2048))]
    }
}

impl Noise {
    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { input: Buf::UNSET, weight: self.vector(width, 1.0, 0.3), eps: 1e-5, out: Buf::UNSET }
    }
}
