//! A linear layer with a matrix for each head (a batched GEMM), as on either side of absorbed MLA.

use crate::operator::{matrices, operands};
use crate::{Buf, FP8_BLOCK, Format, Matrix, Noise, Operator, Precision, Result, WeightClass, ensure};

/// Each head of `input` times its own matrix. `out` is bf16.
#[derive(Debug, Clone)]
pub struct HeadLinear {
    pub input: Buf,
    /// That of `input`.
    pub precision: Precision,
    pub heads: usize,
    /// The width of a head of `input`, of which the matrix takes the leading columns.
    pub stride: usize,
    /// The heads' matrices, one below the other. No two share a scale.
    pub weights: Matrix,
    pub out: Buf,
}

impl HeadLinear {
    /// The width of a head of `out`.
    pub fn head_rows(&self) -> usize {
        self.weights.rows / self.heads
    }
}

impl Operator for HeadLinear {
    fn name(&self) -> &'static str {
        "head-linear"
    }

    fn check(&self) -> Result<()> {
        let Matrix { format, rows, cols, ref scales, .. } = self.weights;
        ensure!(self.heads > 0 && rows.is_multiple_of(self.heads), "{rows} rows are not {} heads", self.heads);
        ensure!(cols <= self.stride, "a head of {} values lacks some of {cols} columns", self.stride);
        ensure!(self.heads * format.scale_count(self.head_rows(), cols) == scales.len(), "heads cannot share scales");
        Ok(())
    }

    operands! { |op|
        input: Read, op.precision, op.heads * op.stride;
        out: Write, Bf16, op.weights.rows;
    }

    matrices!(|weights| WeightClass::Attention.of([weights]));

    fn specialization(&self) -> Vec<usize> {
        vec![self.heads]
    }

    fn tolerance(&self) -> f64 {
        // The input, the weights and the output are rounded.
        9e-3
    }

    fn shrink(&mut self, scale: usize) -> Result<()> {
        let heads = self.heads.min(3 * scale);
        self.weights.keep_rows(heads * self.head_rows())?;
        self.heads = heads;
        Ok(())
    }

    fn examples(noise: &mut Noise, format: Format) -> Vec<(&'static str, Self)> {
        let cols = format.block_cols().max(64);
        let rows = if format.scale_count(1, cols) > 0 { FP8_BLOCK } else { 32 };
        vec![("cell", noise.head_linear(format, [2, rows, cols], cols + 8, Precision::F32))]
    }
}

impl Noise {
    pub fn head_linear(
        &mut self,
        format: Format,
        [heads, rows, cols]: [usize; 3],
        stride: usize,
        precision: Precision,
    ) -> HeadLinear {
        let weights = self.matrix(format, heads * rows, cols);
        HeadLinear { input: Buf::UNSET, precision, heads, stride, weights, out: Buf::UNSET }
    }
}
