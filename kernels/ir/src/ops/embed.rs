//! The token embedding.

use crate::operator::{matrices, operands};
use crate::{Buf, Format, Matrix, Noise, Operator, Result, Setting, WeightClass};

/// `out = scale · table[token]`. `out` is f32.
#[derive(Debug, Clone)]
pub struct Embed {
    pub table: Matrix,
    pub scale: f32,
    pub out: Buf,
}

impl Operator for Embed {
    fn name(&self) -> &'static str {
        "embed"
    }

    operands! { |op|
        out: Write, F32, op.table.cols;
    }

    matrices!(|table| WeightClass::Embedding.of([table]));

    fn settings(&self) -> Vec<Setting> {
        vec![Setting::number("the embedding's scale", self.scale)]
    }

    fn tolerance(&self) -> f64 {
        1e-6
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        self.table.shrink(scale)
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        // 131 rows cross a band of scales, and three blocks to a row leave every other row misaligned.
        let table = noise.matrix(format, 131, 3 * format.block_cols().max(32));
        vec![("cell", Self { table, scale: 1.7, out: Buf::UNSET })]
    }
}
