//! Embedding, norm, linear and FFN ops.

use std::ops::Range;

use spillway_ir::{Embed, Ffn, Format, Linear, Matrix, Mlp, Norm, Result, ensure};

use super::{CHUNK_ROWS, CpuOp, Data, Step};
use crate::experts::{self, ExpertTask};
use crate::integer;
use crate::math::{add_scaled, rms_norm};
use crate::matmul::{Inputs, Matmul, address, item_rows};
use crate::memory::{Grid, block, carve, whole_lines};
use crate::pool::Pool;
use crate::simd::{Isa, vectorized};

/// Rows in one item of a job that does little for each.
const LIGHT_ROWS: usize = 8;

/// Calls `work(row, values)` for each row of `out`. Mark `work` as `#[inline(always)]` to have it vectorized.
pub fn for_rows(pool: &mut Pool, isa: Isa, out: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = out.len() / width;
    let out = Grid::new(out, width);
    pool.run(rows.div_ceil(LIGHT_ROWS), |item, _| {
        vectorized!(isa, |_| for row in block(item, LIGHT_ROWS, rows) {
            // SAFETY: each row belongs to one item.
            work(row, unsafe { out.row(row) });
        })
    });
}

pub fn formats<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> impl Iterator<Item = Format> {
    matrices.into_iter().map(|matrix| matrix.format)
}

/// The inputs for [`multiply`], rounded into `scratch` if the weights' kernels take them so.
pub fn matmul_inputs<'a>(
    pool: &mut Pool,
    isa: Isa,
    weights: &[Matrix],
    input: &'a [f32],
    scratch: &'a mut [f32],
) -> Inputs<'a> {
    let inputs = Inputs::new(input, weights[0].cols);
    Inputs { rounded: integer::round(pool, isa, formats(weights), inputs, inputs.stride, scratch), ..inputs }
}

/// Writes the matmuls of `weights` with each row of `inputs` end to end, and calls `finish(token, cols, outputs)` once
/// for each part of the result.
pub fn multiply(
    pool: &mut Pool,
    isa: Isa,
    weights: &[Matrix],
    inputs: Inputs<'_>,
    out: &mut [f32],
    finish: impl Fn(usize, Range<usize>, &mut [f32]) + Sync,
) {
    let width = weights.iter().map(|matrix| matrix.rows).sum();
    let (tokens, out) = (inputs.values.len() / inputs.stride, Grid::new(out, width));
    let size = item_rows(&weights[0].view(), width, tokens, pool.threads());
    let items = |matrix: &Matrix| matrix.rows.div_ceil(size);
    pool.run(weights.iter().map(items).sum(), |mut item, _| {
        let (mut part, mut offset) = (0, 0);
        while item >= items(&weights[part]) {
            (item, offset, part) = (item - items(&weights[part]), offset + weights[part].rows, part + 1);
        }
        let matrix = &weights[part].view();
        let rows = block(item, size, matrix.rows);
        let next = match weights.get(part + 1) {
            Some(following) if rows.end == matrix.rows => address(&following.view(), 0),
            _ => address(matrix, rows.end),
        };
        let cols = offset + rows.start..offset + rows.end;
        // SAFETY: each column of the result belongs to one item.
        unsafe {
            Matmul { matrix, rows, inputs, tokens: 0..tokens, out: out.at(0, offset), next }.run(isa);
            (0..tokens).for_each(|token| finish(token, cols.clone(), out.part(token, cols.clone())));
        }
    });
}

impl CpuOp for Embed {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let id = |row: usize| step.batch.tokens[row].id(data.token_slots) as usize;
        for id in (0..step.batch.tokens.len()).map(id) {
            ensure!(id < self.table.rows, "token {id} is not among the {} embeddings", self.table.rows);
        }
        for_rows(step.pool, step.isa, data.rows.of(self.out), self.table.cols, |row, out| {
            self.table.view().decode_row(id(row), out);
            crate::math::scale(out, self.scale);
        });
        Ok(())
    }
}

impl CpuOp for Norm {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| norm(self, step, input, out));
        Ok(())
    }
}

fn norm(op: &Norm, step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let width = op.weight.len();
    for_rows(
        step.pool,
        step.isa,
        out,
        width,
        #[inline(always)]
        |row, out| {
            out.copy_from_slice(&input[row * width..][..width]);
            rms_norm(out, &op.weight, op.eps);
        },
    );
}

impl CpuOp for Linear {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        let rows = rows.min(CHUNK_ROWS);
        let sums = self.add.map_or(0, |_| whole_lines(rows * self.rows()));
        sums + integer::scratch_len(formats(&self.weights), rows, self.weights[0].cols)
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| linear(self, step, input, out));
        Ok(())
    }
}

pub fn linear(op: &Linear, step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let width = op.rows();
    let add_bias = |cols: Range<usize>, outputs: &mut [f32]| {
        if let Some(bias) = &op.bias {
            add_scaled(outputs, 1.0, &bias[cols]);
        }
    };
    for (input, out) in input.chunks(CHUNK_ROWS * op.weights[0].cols).zip(out.chunks_mut(CHUNK_ROWS * width)) {
        let mut scratch = &mut *step.scratch;
        let outputs = carve(&mut scratch, op.add.map_or(0, |_| out.len()));
        let inputs = matmul_inputs(step.pool, step.isa, &op.weights, input, scratch);
        if let Some(scale) = op.add {
            let out = Grid::new(out, width);
            multiply(step.pool, step.isa, &op.weights, inputs, outputs, |token, cols, outputs| {
                add_bias(cols.clone(), outputs);
                // SAFETY: each part of the result is finished once.
                add_scaled(unsafe { out.part(token, cols) }, scale, outputs);
            });
        } else {
            multiply(step.pool, step.isa, &op.weights, inputs, out, |_, cols, outputs| add_bias(cols, outputs));
        }
    }
}

pub fn mlp_scratch_len(mlp: &Mlp, rows: usize) -> usize {
    whole_lines(rows * mlp.down.rows) + experts::scratch_len(formats(mlp.matrices()), rows, mlp.up.cols, mlp.up.rows)
}

/// `out += weight(row) · mlp(input)` for a chunk of rows.
pub fn add_mlp(mlp: &Mlp, step: Step<'_>, input: &[f32], out: &mut [f32], weight: impl Fn(usize) -> f32 + Sync) {
    let Step { pool, isa, mut scratch, .. } = step;
    let (results, width) = (carve(&mut scratch, out.len()), mlp.down.rows);
    let tasks = [ExpertTask::new(mlp, 0..out.len() / width)];
    // SAFETY: there is only one task.
    unsafe { experts::run(pool, &isa, &tasks, Inputs::new(input, mlp.up.cols), scratch, results) };
    for_rows(
        pool,
        isa,
        out,
        width,
        #[inline(always)]
        |row, out| add_scaled(out, weight(row), &results[row * width..]),
    );
}

impl CpuOp for Ffn {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        mlp_scratch_len(&self.mlp, rows.min(CHUNK_ROWS))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| ffn(self, step, input, out));
        Ok(())
    }
}

fn ffn(op: &Ffn, step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let chunks = input.chunks(CHUNK_ROWS * op.mlp.up.cols).zip(out.chunks_mut(CHUNK_ROWS * op.mlp.down.rows));
    for (input, out) in chunks {
        add_mlp(&op.mlp, Step { pool: step.pool, scratch: step.scratch, ..step }, input, out, |_| op.scale);
    }
}
