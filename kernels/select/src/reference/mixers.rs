//! Attention, Gated DeltaNet and the token shift: the ops that keep something from one token to the next.

use rayon::prelude::*;
use spillway_ir::{Attention, Batch, GatedDelta, KvHeads, PAGE_TOKENS, Result, Sequence, TokenShift};

use super::dense::{Rows, add, dot, rms_norm, sigmoid, silu, softmax};
use super::indexer;
use super::{Call, ReferenceOp};

/// Each sequence with its own rows.
pub fn runs<'a>(batch: &'a Batch, mut rows: &'a [&'a [f32]]) -> impl Iterator<Item = (&'a Sequence, &'a [&'a [f32]])> {
    batch.sequences.iter().map(move |sequence| {
        let own;
        (own, rows) = rows.split_at(sequence.rows);
        (sequence, own)
    })
}

impl ReferenceOp for Attention {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![attention(self, call.batch, &call.rows(self.input), call.kept)])
    }
}

/// `cache` holds, for each token of each page, all keys and then all values. The indexer's keys follow.
fn attention(op: &Attention, batch: &Batch, inputs: &[&[f32]], cache: &mut [f32]) -> Rows {
    let (KvHeads { key_dim, value_dim, .. }, width) = (op.kv, op.kv.width());
    let norms = op.qk_norm.as_ref().map(|norm| ((&norm.query[..], norm.eps), (&norm.key[..], norm.eps)));
    let (query_norm, key_norm) = norms.unzip();
    let (cache, index) = cache.split_at_mut(cache.len() / (width + op.index_dim()) * width);
    let rankings = op.indexer.as_ref().map(|own| (own, indexer::rank(op, own, batch, inputs, index)));
    let mut results = Vec::new();
    for (sequence, inputs) in runs(batch, inputs) {
        let block_table = sequence.block_table(op.window);
        let entry = |position: usize| {
            (block_table.page(position / PAGE_TOKENS) as usize * PAGE_TOKENS + position % PAGE_TOKENS) * width
        };
        for (position, input) in (sequence.position..).zip(inputs) {
            let (keys, values) = input[op.query_width()..op.index_start()].split_at(op.kv.key_width());
            let keys: Vec<f32> = keys
                .chunks(key_dim)
                .flat_map(|key| rotate(op, key, key_norm, sequence.rope_position(position)))
                .collect();
            cache[entry(position)..][..width].copy_from_slice(&[&keys, values].concat());
        }
        let attend = |position: usize, seen: &[usize], head: usize, input: &[f32]| {
            let (query, gate) = input.split_at(key_dim);
            let query = rotate(op, query, query_norm, sequence.rope_position(position));
            let kv_head = head / (op.heads / op.kv.heads);
            let score = |past| op.scale as f64 * dot(&query, &cache[entry(past) + kv_head * key_dim..][..key_dim]);
            let sink = op.sinks.as_ref().map(|sinks| sinks[head] as f64);
            let weights = softmax(&seen.iter().copied().map(score).chain(sink).collect::<Vec<_>>());
            let mut result = vec![0.0; value_dim];
            for (&past, weight) in seen.iter().zip(weights) {
                let values = &cache[entry(past) + op.kv.key_width() + kv_head * value_dim..][..value_dim];
                result.iter_mut().zip(values).for_each(|(result, &value)| *result += weight * value as f64);
            }
            result.iter_mut().zip(gate).for_each(|(result, &gate)| *result *= sigmoid(gate as f64));
            result.into_iter().map(|value| value as f32)
        };
        let first = results.len();
        results.par_extend(inputs.par_iter().enumerate().map(|(row, input)| {
            let position = sequence.position + row;
            let seen = match &rankings {
                Some((own, rankings)) => indexer::seen(own, &rankings[first + row], position),
                None => (op.first_seen(position)..=position).collect(),
            };
            let heads = input[..op.query_width()].chunks(op.query_width() / op.heads).enumerate();
            heads.flat_map(|(head, input)| attend(position, &seen, head, input)).collect()
        }));
    }
    results
}

/// Normalizes and turns one head of a query or key. `norm` is a weight and an epsilon.
pub fn rotate(op: &Attention, head: &[f32], norm: Option<(&[f32], f32)>, position: usize) -> Vec<f32> {
    let mut head = norm.map_or_else(|| head.to_vec(), |(weight, eps)| rms_norm(head, weight, eps));
    let half = op.rope.frequencies.len();
    for (j, frequency) in op.rope.frequencies.iter().enumerate() {
        let (sin, cos) = ((position as f32 * frequency) as f64).sin_cos();
        let (a, b) = (head[j] as f64, head[j + half] as f64);
        head[j] = (op.rope.scale as f64 * (a * cos - b * sin)) as f32;
        head[j + half] = (op.rope.scale as f64 * (b * cos + a * sin)) as f32;
    }
    head
}

impl ReferenceOp for TokenShift {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (batch, inputs, slots) = (call.batch, &call.rows(self.input), call.kept);
        let stride = slots.len() / call.config.state_slots;
        let mut results = Vec::new();
        for (index, (sequence, inputs)) in runs(batch, inputs).enumerate() {
            let kept = &slots[sequence.state_from as usize * stride..][..self.width];
            results.push(if sequence.position == 0 { vec![0.0; self.width] } else { kept.to_vec() });
            results.extend(inputs[..sequence.rows - 1].iter().map(|input| input.to_vec()));
            for (rows, slot) in batch.states_written(index) {
                slots[slot as usize * stride..][..self.width].copy_from_slice(inputs[rows - 1]);
            }
        }
        Ok(vec![results])
    }
}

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
