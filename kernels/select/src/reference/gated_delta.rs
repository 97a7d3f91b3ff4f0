//! Gated DeltaNet, token by token.

use rayon::prelude::*;
use spillway_ir::{Batch, GatedDelta, Result, Sequence};

use super::dense::{Rows, add, dot, rms_norm, sigmoid, silu};
use super::{Call, ReferenceOp, runs};

/// The convolution's past inputs, oldest first, which lead a state slot.
fn history_len(op: &GatedDelta) -> usize {
    (op.taps - 1) * op.channels()
}

/// After the history comes `Sᵀ` for each value head.
fn slot_len(op: &GatedDelta) -> usize {
    history_len(op) + op.value_width() * op.key_dim
}

impl ReferenceOp for GatedDelta {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![gated_delta(self, call.batch, &call.rows(self.input), call.kept)])
    }
}

fn gated_delta(op: &GatedDelta, batch: &Batch, inputs: &[&[f32]], slots: &mut [f32]) -> Rows {
    let (channels, len) = (op.channels(), slot_len(op));
    // A snapshot is what the sequence would leave if it ended there.
    for snapshot in &batch.snapshots {
        if let Some((sequence, inputs)) = runs(batch, inputs).nth(snapshot.sequence) {
            let shorter = Sequence { rows: snapshot.rows, state_to: snapshot.slot, ..sequence.clone() };
            gated_delta(op, &Batch { sequences: vec![shorter], ..Batch::default() }, inputs, slots);
        }
    }
    let mut results = Vec::new();
    for (sequence, inputs) in runs(batch, inputs) {
        let from = &slots[sequence.state_from as usize * len..][..len];
        let mut slot = if sequence.position == 0 { vec![0.0; len] } else { from.to_vec() };
        let (history, states) = slot.split_at_mut(history_len(op));

        let mut stream = history.to_vec();
        inputs.iter().for_each(|input| stream.extend(&input[..channels]));
        history.copy_from_slice(&stream[inputs.len() * channels..]);
        let convolve = |row: usize, channel: usize| {
            let term = |tap| op.conv[channel * op.taps + tap] as f64 * stream[(row + tap) * channels + channel] as f64;
            silu((0..op.taps).map(term).sum()) as f32
        };
        let mixed: Rows =
            (0..inputs.len()).into_par_iter().map(|row| (0..channels).map(|c| convolve(row, c)).collect()).collect();

        let by_head: Vec<Rows> = (states.par_chunks_mut(op.value_dim * op.key_dim).enumerate())
            .map(|(head, state)| mixed.iter().zip(inputs).map(|(qkv, row)| delta(op, head, qkv, row, state)).collect())
            .collect();
        results.extend((0..inputs.len()).map(|row| by_head.iter().flat_map(|rows| &rows[row]).copied().collect()));
        slots[sequence.state_to as usize * len..][..len].copy_from_slice(&slot);
    }
    results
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
    let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
    let keep = (op.decay[head] as f64 * softplus).exp();

    let read = state.chunks_mut(op.key_dim).zip(v).map(|(column, &v)| {
        column.iter_mut().for_each(|s| *s = (keep * *s as f64) as f32);
        add(column, beta * (v as f64 - dot(column, &k)), &k);
        dot(column, &q) as f32
    });
    let normed = rms_norm(&read.collect::<Vec<_>>(), &op.norm, op.eps);
    let gate = if op.sigmoid_gate { sigmoid } else { silu };
    normed.iter().zip(&z[head * op.value_dim..]).map(|(&x, &z)| (x as f64 * gate(z as f64)) as f32).collect()
}
