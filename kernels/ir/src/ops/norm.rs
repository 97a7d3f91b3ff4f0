//! RMSNorm.

use crate::{Buf, Precision, Program, Result, Vector};

/// `out = weight · input / sqrt(mean(input²) + eps)`, from an f32 buffer to a bf16 one.
#[derive(Debug, Clone)]
pub struct Norm {
    pub input: Buf,
    pub weight: Vector,
    pub eps: f32,
    pub out: Buf,
}

impl Norm {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        program.expect(self.input, self.weight.len(), Precision::F32)?;
        program.expect(self.out, self.weight.len(), Precision::Bf16)
    }
}
