//! The ops that only models with a vision tower have.

use spillway_ir::{Gelu, ImageEmbed, LayerNorm, PatchPool, Result};

use super::dense::for_rows;
use super::{CpuOp, Data, Step};
use crate::math::{add_scaled, rms_factor, sigmoid, sum_of};

impl CpuOp for ImageEmbed {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let given = step.batch.image_rows.get(self.part).into_iter().flat_map(|values| values.chunks(self.width));
        for (row, values) in step.batch.image_row_indices().zip(given) {
            let out = &mut data.rows.of(self.out)[row * self.width..][..self.width];
            if self.part == 0 { out.copy_from_slice(values) } else { add_scaled(out, 1.0, values) }
        }
        Ok(())
    }
}

impl CpuOp for LayerNorm {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let width = self.weight.len();
        data.rows.map(self.input, self.out, |input, out| {
            for_rows(
                step.pool,
                step.isa,
                out,
                width,
                #[inline(always)]
                |group, out| {
                    let input = &input[group * width..][..width];
                    let mean = sum_of(input, |value| value) / width as f32;
                    for (out, value) in out.iter_mut().zip(input) {
                        *out = value - mean;
                    }
                    let factor = rms_factor(out, self.eps);
                    for (out, (weight, bias)) in out.iter_mut().zip(self.weight.iter().zip(&*self.bias)) {
                        *out = *out * factor * weight + bias;
                    }
                },
            )
        });
        Ok(())
    }
}

impl CpuOp for Gelu {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let [a, b, c, d, e] = self.terms();
        data.rows.map(self.input, self.out, |input, out| {
            for_rows(
                step.pool,
                step.isa,
                out,
                self.width,
                #[inline(always)]
                |row, out| {
                    for (out, &x) in out.iter_mut().zip(&input[row * self.width..]) {
                        let square = x * x;
                        *out = x * sigmoid(x * (a + square * (b + square * (c + square * (d + square * e)))));
                    }
                },
            )
        });
        Ok(())
    }
}

impl CpuOp for PatchPool {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let (width, all) = (self.weight.len(), self.patches * self.weight.len());
        data.rows.map(self.input, self.out, |input, out| {
            for_rows(step.pool, step.isa, out, width, |row, out| {
                out.fill(0.0);
                for patch in input[row * all..][..all].chunks(width) {
                    add_scaled(out, 1.0 / self.patches as f32, patch);
                }
                for (out, (weight, bias)) in out.iter_mut().zip(self.weight.iter().zip(&*self.bias)) {
                    *out = *out * weight + bias;
                }
            })
        });
        Ok(())
    }
}
