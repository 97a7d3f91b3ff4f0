//! Gated DeltaNet, token by token.

use rayon::prelude::*;
use spillway_ir::{GatedDelta, Operator, Result, State};

use super::dense::{Rows, add, dot, rms_norm, sigmoid, silu};
use super::recurrence::{convolve, join_heads, recur, softplus};
use super::{Call, ReferenceOp};

impl ReferenceOp for GatedDelta {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (inputs, len) = (call.rows(self.input), self.state().map_or(0, State::own_len));
        Ok(vec![recur(call.batch, &inputs, call.kept, len, |inputs, slot| gated_delta(self, inputs, slot))])
    }
}

/// A slot holds the convolution's past inputs, and then `Sᵀ` for each value head.
fn gated_delta(op: &GatedDelta, inputs: &[&[f32]], slot: &mut [f32]) -> Rows {
    let (history, states) = slot.split_at_mut((op.taps - 1) * op.channels());
    let mixed = convolve(&Vec::from_iter(inputs.iter().map(|row| &row[..op.channels()])), &op.conv, None, history);
    let by_head: Vec<Rows> = (states.par_chunks_mut(op.value_dim * op.key_dim).enumerate())
        .map(|(head, state)| mixed.iter().zip(inputs).map(|(qkv, row)| delta(op, head, qkv, row, state)).collect())
        .collect();
    join_heads(&by_head)
}

/// Advances one value head by one token.
fn delta(op: &GatedDelta, head: usize, qkv: &[f32], input: &[f32], state: &mut [f32]) -> Vec<f32> {
    let unit = |index: usize, scale: f64| -> Vec<f32> {
        let x = &qkv[index * op.key_dim..][..op.key_dim];
        let length = (dot(x, x) + 1e-6).sqrt();
        x.iter().map(|&x| (scale * x as f64 / length) as f32).collect()
    };
    let key_head = op.key_head(head);
    let (q, k) = (unit(key_head, (op.key_dim as f64).sqrt().recip()), unit(op.key_heads + key_head, 1.0));
    let v = &qkv[2 * op.key_heads * op.key_dim + head * op.value_dim..][..op.value_dim];
    let (z, gates) = input[op.channels()..].split_at(op.value_width());
    let beta = sigmoid(gates[head] as f64);
    let step = gates[op.value_heads + head] as f64 + op.dt_bias[head] as f64;
    let keep = (op.decay[head] as f64 * softplus(step)).exp();

    let read = state.chunks_mut(op.key_dim).zip(v).map(|(column, &v)| {
        column.iter_mut().for_each(|s| *s = (keep * *s as f64) as f32);
        add(column, beta * (v as f64 - dot(column, &k)), &k);
        dot(column, &q) as f32
    });
    let normed = rms_norm(&read.collect::<Vec<_>>(), &op.norm, op.eps);
    let gate = if op.sigmoid_gate { sigmoid } else { silu };
    normed.iter().zip(&z[head * op.value_dim..]).map(|(&x, &z)| (x as f64 * gate(z as f64)) as f32).collect()
}
