//! Hyper-connections: the ops that read and write several residual streams.

use std::slice::from_ref;

use spillway_ir::{HyperLinear, HyperPost, HyperPre, Linear, Matrix};

use super::dense::{self, for_rows, formats, matmul_inputs, multiply};
use super::{CHUNK_ROWS, Step};
use crate::integer;
use crate::math::{add_scaled, dot, rms_norm, sigmoid, silu};
use crate::memory::{carve, whole_lines};

pub fn hyper_post(op: &HyperPost, step: Step<'_>, input: &[f32], gates: Option<&[f32]>, out: &mut [f32]) {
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

pub fn hyper_pre_scratch_len(op: &HyperPre, rows: usize) -> usize {
    let rounded = |matrix: &Matrix| integer::scratch_len(formats([matrix]), rows, matrix.cols);
    2 * whole_lines(rows * op.norm.len()) + whole_lines(rows * op.down.rows) + rounded(&op.down).max(rounded(&op.up))
}

/// Also returns each row's gates, if the op has any.
pub fn hyper_pre(op: &HyperPre, step: Step<'_>, input: &[f32], out: &mut [f32]) -> Vec<f32> {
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
        let Some((weights, _)) = &op.gates else { continue };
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

pub fn hyper_linear_scratch_len(op: &HyperLinear, rows: usize) -> usize {
    whole_lines(rows * op.norm.len()) + dense::linear_scratch_len(&on_streams(op), CHUNK_ROWS.min(rows * op.streams))
}

pub fn hyper_linear(op: &HyperLinear, mut step: Step<'_>, input: &[f32], out: &mut [f32]) {
    let normed = stream_norm(&mut step, input, &op.norm, op.weights.cols, op.eps);
    dense::linear(&on_streams(op), step, normed, out);
}
