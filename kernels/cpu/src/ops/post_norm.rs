//! The ops that drain a block's result: its norm, and the cast.

use spillway_ir::{Cast, PostNorm, Result};

use super::dense::for_rows;
use super::{CpuOp, Data, Step};
use crate::math::rms_factor;

impl CpuOp for PostNorm {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| post_norm(self, step, input, out));
        data.rows.of(self.input).fill(0.0);
        Ok(())
    }
}

fn post_norm(op: &PostNorm, step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let width = op.weight.len();
    for_rows(
        step.pool,
        step.isa,
        out,
        width,
        #[inline(always)]
        |row, out| {
            let input = &input[row * width..][..width];
            let (factor, scale) = (rms_factor(input, op.eps), op.add.unwrap_or(1.0));
            if op.add.is_none() {
                out.fill(0.0);
            }
            for (out, (value, weight)) in out.iter_mut().zip(input.iter().zip(&*op.weight)) {
                *out = scale * (*out + value * factor * weight);
            }
        },
    );
}

impl CpuOp for Cast {
    fn run(&self, _: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| out.copy_from_slice(input));
        data.rows.of(self.input).fill(0.0);
        Ok(())
    }
}
