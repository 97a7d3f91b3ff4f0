//! Mamba2, token by token.

use rayon::prelude::*;
use spillway_ir::{Mamba2, Operator, Result, State};

use super::dense::{Rows, add, dot, rms_norm, silu};
use super::recurrence::{convolve, join_heads, recur, softplus};
use super::{Call, ReferenceOp};

impl ReferenceOp for Mamba2 {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (inputs, len) = (call.rows(self.input), self.state().map_or(0, State::own_len));
        Ok(vec![recur(call.batch, &inputs, call.kept, len, |inputs, slot| mamba2(self, inputs, slot))])
    }
}

/// A slot holds the convolution's past inputs, and then S for each head.
fn mamba2(op: &Mamba2, inputs: &[&[f32]], slot: &mut [f32]) -> Rows {
    let (history, states) = slot.split_at_mut((op.taps - 1) * op.channels());
    let channels = Vec::from_iter(inputs.iter().map(|row| &row[op.width()..][..op.channels()]));
    let mixed = convolve(&channels, &op.conv, Some(&op.conv_bias), history);
    let by_head: Vec<Rows> = (states.par_chunks_mut(op.head_dim * op.state_dim).enumerate())
        .map(|(head, state)| mixed.iter().zip(inputs).map(|(mixed, row)| scan(op, head, mixed, row, state)).collect())
        .collect();
    let size = op.width() / op.groups;
    let normalize = |row: &Vec<f32>| {
        row.chunks(size).zip(op.norm.chunks(size)).flat_map(|(group, weight)| rms_norm(group, weight, op.eps)).collect()
    };
    join_heads(&by_head).iter().map(normalize).collect()
}

/// Advances one head by one token, and returns its gated result.
fn scan(op: &Mamba2, head: usize, mixed: &[f32], input: &[f32], state: &mut [f32]) -> Vec<f32> {
    let [b, c] = op.group_starts(head).map(|start| &mixed[start..][..op.state_dim]);
    let [x, z] = [mixed, input].map(|row| &row[head * op.head_dim..][..op.head_dim]);
    let step = softplus(input[op.width() + op.channels() + head] as f64 + op.dt_bias[head] as f64);
    let keep = (op.decay[head] as f64 * step).exp();
    let outputs = state.chunks_mut(op.state_dim).zip(x).zip(z).map(|((row, &x), &z)| {
        row.iter_mut().for_each(|s| *s = (keep * *s as f64) as f32);
        add(row, step * x as f64, b);
        ((dot(row, c) + op.skip[head] as f64 * x as f64) * silu(z as f64)) as f32
    });
    outputs.collect()
}
