//! The token embedding.

use crate::{Buf, Matrix, Precision, Program, Result};

/// `out = scale · table[token]`. `out` is f32.
#[derive(Debug, Clone)]
pub struct Embed {
    pub table: Matrix,
    pub scale: f32,
    pub out: Buf,
}

impl Embed {
    pub(super) fn check(&self, program: &Program) -> Result<()> {
        program.expect(self.out, self.table.cols, Precision::F32)
    }
}
