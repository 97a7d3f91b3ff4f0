//! The matmul with a matrix for each head.

use spillway_ir::{HeadLinear, Result};

use super::{CpuOp, Data, Step};
use crate::formats::BAND_ROWS;
use crate::matmul::{Inputs, Matmul, address};
use crate::memory::{Grid, block};

/// The tokens of one item, whose inputs stay in the cache while the rows pass.
const ITEM_TOKENS: usize = 60;

impl CpuOp for HeadLinear {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| head_linear(self, step, input, out));
        Ok(())
    }
}

fn head_linear(op: &HeadLinear, step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let (matrix, count, height) = (&op.weights.view(), step.batch.tokens.len(), op.head_rows());
    // A run of rows lies within one head and one band.
    let starts = (0..matrix.rows).filter(|row| row % height == 0 || row % BAND_ROWS == 0);
    let bounds = Vec::from_iter(starts.chain([matrix.rows]));
    let (runs, out) = (bounds.len() - 1, Grid::new(out, matrix.rows));
    step.pool.run(runs * count.div_ceil(ITEM_TOKENS), |item, _| {
        let (rows, tokens) = (bounds[item % runs]..bounds[item % runs + 1], block(item / runs, ITEM_TOKENS, count));
        let inputs = Inputs::new(&input[rows.start / height * op.stride..], op.heads * op.stride);
        let next = address(matrix, rows.end);
        // SAFETY: these rows of these tokens belong to this item.
        unsafe { Matmul { matrix, rows, inputs, tokens, out, next }.run(step.isa) };
    });
}
