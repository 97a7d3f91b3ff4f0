//! Hyper-connections: the ops that read and write several residual streams.

use std::slice::from_ref;

use spillway_ir::{HyperLinear, HyperPost, HyperPre, Linear, Matrix, Result};

use super::dense::{self, for_rows, formats, matmul_inputs, multiply};
use super::{CHUNK_ROWS, CpuOp, Data, Step};
use crate::integer;
use crate::math::{add_scaled, dot, rms_norm, sigmoid, silu};
use crate::memory::{carve, whole_lines};

impl CpuOp for HyperPost {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let gates = self.gates.map(|gates| data.rows.of(gates).to_vec());
        data.rows.map(self.input, self.out, |input, out| hyper_post(self, step, input, gates.as_deref(), out));
        data.rows.of(self.input).fill(0.0);
        Ok(())
    }
}

fn hyper_post(op: &HyperPost, step: Step<'_>, input: &[f32], gates: Option<&[f32]>, out: &mut [f32]) {
    for_rows(
        step.pool,
        step.isa,
        out,
        op.width,
        #[inline(always)]
        |stream, out| {
            let result = &input[stream / op.streams * op.width..][..op.width];
            match gates {
                Some(gates) => add_scaled(out, gates[stream], result),
                None => out.copy_from_slice(result),
            }
        },
    );
}

/// Takes the stream norm of `input` into the front of the step's scratch, and leaves the step the rest.
fn stream_norm<'a>(step: &mut Step<'a>, input: &[f32], weight: &[f32], width: usize, eps: f32) -> &'a [f32] {
    let normed = carve(&mut step.scratch, input.len());
    for_rows(
        step.pool,
        step.isa,
        normed,
        width,
        #[inline(always)]
        |stream, out| {
            out.copy_from_slice(&input[stream * width..][..width]);
            rms_norm(out, &weight[stream * width % weight.len()..], eps);
        },
    );
    normed
}

/// Like [`stream_norm`], for `finish` of each matmul with a matrix.
fn matmul<'a>(step: &mut Step<'a>, matrix: &Matrix, input: &[f32], finish: impl Fn(f32) -> f32 + Sync) -> &'a [f32] {
    let out = carve(&mut step.scratch, input.len() / matrix.cols * matrix.rows);
    let inputs = matmul_inputs(step.pool, step.isa, from_ref(matrix), input, step.scratch);
    multiply(step.pool, step.isa, from_ref(matrix), inputs, out, |_, _, outputs| {
        outputs.iter_mut().for_each(|value| *value = finish(*value));
    });
    out
}

impl CpuOp for HyperPre {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        let rows = rows.min(CHUNK_ROWS);
        let rounded = |matrix: &Matrix| integer::scratch_len(formats([matrix]), rows, matrix.cols);
        2 * whole_lines(rows * self.norm.len())
            + whole_lines(rows * self.down.rows)
            + rounded(&self.down).max(rounded(&self.up))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let gates = data.rows.map(self.input, self.out, |input, out| hyper_pre(self, step, input, out));
        if let Some(buf) = self.gates {
            data.rows.of(buf).copy_from_slice(&gates);
        }
        Ok(())
    }
}

/// Also returns each row's gates, if the op has any.
fn hyper_pre(op: &HyperPre, step: Step<'_>, input: &[f32], out: &mut [f32]) -> Vec<f32> {
    let (all, width, share, mut gates) = (op.norm.len(), op.width(), 1.0 / op.streams as f32, Vec::new());
    for (input, out) in input.chunks(CHUNK_ROWS * all).zip(out.chunks_mut(CHUNK_ROWS * width)) {
        let step = &mut Step { pool: step.pool, scratch: step.scratch, ..step };
        let normed = stream_norm(step, input, &op.norm, width, op.eps);
        let low = matmul(step, &op.down, normed, |low| silu(low * share));
        let weights = matmul(step, &op.up, low, sigmoid);
        for_rows(
            step.pool,
            step.isa,
            out,
            width,
            #[inline(always)]
            |row, out| {
                out.fill(0.0);
                for start in (row * all..(row + 1) * all).step_by(width) {
                    for ((out, normed), weight) in out.iter_mut().zip(&normed[start..]).zip(&weights[start..]) {
                        *out += share * weight * normed;
                    }
                }
            },
        );
        let Some(weights) = &op.gate_weights else { continue };
        let done = gates.len();
        gates.resize(done + input.len() / width, 0.0);
        for_rows(
            step.pool,
            step.isa,
            &mut gates[done..],
            op.streams,
            #[inline(always)]
            |row, gates| {
                for (gate, weights) in gates.iter_mut().zip(weights.chunks(all)) {
                    *gate = 2.0 * sigmoid(share * dot(weights, &normed[row * all..][..all]));
                }
            },
        );
    }
    gates
}

/// The matmul, which takes each stream as a row.
fn on_streams(op: &HyperLinear) -> Linear {
    Linear { input: op.input, weights: vec![op.weights.clone()], bias: None, out: op.out, add: Some(1.0) }
}

impl CpuOp for HyperLinear {
    fn scratch_len(&self, rows: usize, threads: usize) -> usize {
        whole_lines(rows * self.norm.len()) + on_streams(self).scratch_len(rows * self.streams, threads)
    }

    fn run(&self, mut step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| {
            let normed = stream_norm(&mut step, input, &self.norm, self.weights.cols, self.eps);
            dense::linear(&on_streams(self), step, normed, out);
        });
        Ok(())
    }
}
