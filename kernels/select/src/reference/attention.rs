//! Paged attention.

use rayon::prelude::*;
use spillway_ir::{Attention, Batch, CacheDtype, KvHeads, PAGE_TOKENS, Result, Sequence, e4m3, to_e4m3};

use super::dense::{Rows, dot, rms_norm, sigmoid, softmax};
use super::{Call, ReferenceOp, indexer, runs};

impl ReferenceOp for Attention {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        Ok(vec![attention(self, call.batch, &call.rows(self.input), call.kept)])
    }
}

/// `cache` holds, for each token of each page, all keys and then all values. The indexer's keys follow.
fn attention(op: &Attention, batch: &Batch, inputs: &[&[f32]], cache: &mut [f32]) -> Rows {
    let (KvHeads { key_dim, value_dim, .. }, width) = (op.kv, op.kv.width());
    let query_norm = op.qk_norm.as_ref().map(|norm| &norm.query[..]);
    let (cache, index) = cache.split_at_mut(cache.len() / (width + op.index_dim()) * width);
    let rankings = op.indexer.as_ref().map(|own| (own, indexer::rank(op, own, batch, inputs, index)));
    let mut results = Vec::new();
    for (sequence, inputs) in runs(batch, inputs) {
        let block_table = sequence.block_table(op.window);
        let entry = |position: usize| {
            (block_table.page(position / PAGE_TOKENS) as usize * PAGE_TOKENS + position % PAGE_TOKENS) * width
        };
        for (position, input) in (sequence.position..).zip(inputs) {
            let stored = keys_and_values(op, sequence, position, input).into_iter().map(|value| as_cached(op, value));
            cache[entry(position)..][..width].copy_from_slice(&Vec::from_iter(stored));
        }
        let attend = |position: usize, seen: &[usize], head: usize, query: &[f32], input: &[f32]| {
            let query = rotate(op, query, None, sequence.rope_axes(position));
            let position = sequence.rope_position(position);
            let gate = op.gate_start(head).map_or(&[][..], |start| &input[start..][..value_dim]);
            let scale = op.scale as f64 * op.temperature.map_or(1.0, |temperature| temperature.at(position) as f64);
            let kv_head = head / (op.heads / op.kv.heads);
            let score = |past| scale * dot(&query, &cache[entry(past) + kv_head * key_dim..][..key_dim]);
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
            let seen: Vec<Vec<usize>> = match &rankings {
                Some((own, rankings)) => {
                    rankings[first + row].iter().map(|it| indexer::seen(own, it, position)).collect()
                }
                None if op.images.bidirectional => {
                    vec![(op.first_seen(position)..=sequence.last_seen(position)).collect()]
                }
                None => vec![(op.first_seen(position)..=position).collect()],
            };
            let queries = Vec::from_iter((0..op.heads).map(|head| &input[head * op.query_stride()..][..key_dim]));
            let queries = normalized(op, &queries.concat(), query_norm);
            let heads = queries.chunks(key_dim).enumerate();
            heads
                .flat_map(|(head, query)| attend(position, &seen[head * seen.len() / op.heads], head, query, input))
                .collect()
        }));
    }
    results
}

/// What a token adds to the cache, before any rounding.
pub fn keys_and_values(op: &Attention, sequence: &Sequence, position: usize, input: &[f32]) -> Vec<f32> {
    let (KvHeads { key_dim, value_dim, .. }, key_norm) = (op.kv, op.qk_norm.as_ref().map(|norm| &norm.key[..]));
    let ones = op.qk_norm.as_ref().filter(|norm| norm.values).map(|_| vec![1.0; value_dim]);
    let keys = normalized(op, &input[op.query_width()..][..op.kv.key_width()], key_norm);
    let keys = keys.chunks(key_dim).flat_map(|key| rotate(op, key, None, sequence.rope_axes(position)));
    let values = normalized(op, &input[op.value_start()..op.index_start()], ones.as_deref());
    keys.chain(values).collect()
}

/// FP8's rounding is far beyond any tolerance, so it is part of what the op means.
pub fn as_cached(op: &Attention, value: f32) -> f32 {
    if op.kv_dtype == CacheDtype::Fp8 { e4m3(to_e4m3(value)) } else { value }
}

/// Some heads, with each run that the weight spans normalized.
fn normalized(op: &Attention, heads: &[f32], weight: Option<&[f32]>) -> Vec<f32> {
    let Some((weight, norm)) = weight.zip(op.qk_norm.as_ref()) else { return heads.to_vec() };
    heads.chunks(weight.len()).flat_map(|run| rms_norm(run, weight, norm.eps)).collect()
}

/// Normalizes and turns one head of a query or key. `norm` is a weight and an epsilon.
pub fn rotate(op: &Attention, head: &[f32], norm: Option<(&[f32], f32)>, axes: [usize; 3]) -> Vec<f32> {
    let mut head = norm.map_or_else(|| head.to_vec(), |(weight, eps)| rms_norm(head, weight, eps));
    let half = op.rope.frequencies.len();
    for (j, frequency) in op.rope.frequencies.iter().enumerate() {
        let (sin, cos) = ((op.images.position(j, axes) as f32 * frequency) as f64).sin_cos();
        let (a, b) = (head[j] as f64, head[j + half] as f64);
        head[j] = (op.rope.scale as f64 * (a * cos - b * sin)) as f32;
        head[j + half] = (op.rope.scale as f64 * (b * cos + a * sin)) as f32;
    }
    head
}
