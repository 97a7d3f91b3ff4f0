//! Hyper-connections, and the n-gram embedding.

use spillway_ir::{Batch, HyperLinear, HyperPost, HyperPre, Ngram, NgramGate, Result};

use super::dense::{Rows, dot, project, rms_norm, sigmoid, silu};
use super::mixers::runs;

fn stream_norm(x: &[f32], weight: &[f32], streams: usize, eps: f32) -> Vec<f32> {
    let width = x.len() / streams;
    x.chunks(width).zip(weight.chunks(width)).flat_map(|(x, weight)| rms_norm(x, weight, eps)).collect()
}

/// What each stream gets.
pub fn hyper_post(op: &HyperPost, inputs: &[&[f32]], gates: Option<&[&[f32]]>) -> Rows {
    let spread = |(row, input): (usize, &&[f32])| {
        let gate = |stream: usize| gates.map_or(1.0, |gates| gates[row][stream]);
        (0..op.streams * op.width).map(|col| gate(col / op.width) * input[col % op.width]).collect()
    };
    inputs.iter().enumerate().map(spread).collect()
}

/// The block's input, and the gates.
pub fn hyper_pre(op: &HyperPre, inputs: &[&[f32]]) -> (Rows, Rows) {
    let (count, width) = (op.streams as f64, op.width());
    let normed: Rows = inputs.iter().map(|input| stream_norm(input, &op.norm, op.streams, op.eps)).collect();
    let activate = |low: Vec<f32>| low.into_iter().map(|x| silu(x as f64 / count) as f32).collect();
    let low: Rows = project(&op.down, &normed).into_iter().map(activate).collect();
    let blend = |(normed, logits): (&Vec<f32>, Vec<f32>)| {
        let term = |channel: usize| normed[channel] as f64 * sigmoid(logits[channel] as f64);
        (0..width).map(|col| ((col..normed.len()).step_by(width).map(term).sum::<f64>() / count) as f32).collect()
    };
    let gates = |normed: &Vec<f32>| {
        let weights = op.gates.iter().flat_map(|(weights, _)| weights.chunks(normed.len()));
        weights.map(|weights| (2.0 * sigmoid(dot(weights, normed) / count)) as f32).collect()
    };
    (normed.iter().zip(project(&op.up, &low)).map(blend).collect(), normed.iter().map(gates).collect())
}

pub fn hyper_linear(op: &HyperLinear, inputs: &[&[f32]]) -> Rows {
    let normed: Rows = inputs.iter().map(|input| stream_norm(input, &op.norm, op.streams, op.eps)).collect();
    project(&op.weights, &Vec::from_iter(normed.iter().flat_map(|row| row.chunks(op.weights.cols))))
}

/// For each row, the `depth` rows before it and then itself, end to end. Rows before a sequence's start hold `absent`.
fn windows(batch: &Batch, rows: &Rows, depth: usize, absent: f32, slots: &mut [f32]) -> Rows {
    let (width, rows) = (rows[0].len(), Vec::from_iter(rows.iter().map(Vec::as_slice)));
    let (len, mut windows) = (depth * width, Vec::new());
    for (index, (sequence, rows)) in runs(batch, &rows).enumerate() {
        let kept = &slots[sequence.state_from as usize * len..][..len];
        let mut all = if sequence.position == 0 { vec![absent; len] } else { kept.to_vec() };
        all.extend(rows.concat());
        windows.extend((0..rows.len()).map(|row| all[row * width..][..len + width].to_vec()));
        for (rows, slot) in batch.states_written(index) {
            slots[slot as usize * len..][..len].copy_from_slice(&all[rows * width..][..len]);
        }
    }
    windows
}

pub fn ngram(op: &Ngram, batch: &Batch, ids: &[u32], slots: &mut [f32]) -> Result<Rows> {
    let ids: Rows = ids.iter().map(|&id| vec![id as f32]).collect();
    let look_up = |window: Vec<f32>| {
        let mut tokens: Vec<u32> = window.iter().rev().map(|&id| id as u32).collect();
        if let Some(cut) = tokens[1..].iter().position(|&id| id == op.boundary) {
            tokens[1 + cut..].fill(op.boundary);
        }
        let mut result = vec![0.0; op.width()];
        for (index, (head, out)) in op.heads.iter().zip(result.chunks_mut(op.table.cols)).enumerate() {
            let hashed = tokens.iter().zip(&op.multipliers).take(2 + index / (op.heads.len() / op.depth()));
            let hash = hashed.fold(0, |hash, (&id, multiplier)| hash ^ multiplier.wrapping_mul(id.into()));
            op.table.read_row(head.start as usize + (hash % head.len() as u64) as usize, out)?;
        }
        Ok(result)
    };
    windows(batch, &ids, op.depth(), op.boundary as f32, slots).into_iter().map(look_up).collect()
}

/// What the streams get.
pub fn ngram_gate(op: &NgramGate, batch: &Batch, inputs: &[&[f32]], streams: &[&[f32]], slots: &mut [f32]) -> Rows {
    let (channels, width) = (op.channels(), op.width());
    let norm = |x: &[f32], weight: &[f32]| stream_norm(x, weight, op.streams, op.eps);
    let gate = |(input, streams): (&&[f32], &&[f32])| {
        let (keys, value) = input.split_at(channels);
        let (keys, queries) = (norm(keys, &op.key_norm), norm(streams, &op.query_norm));
        let gated = keys.chunks(width).zip(queries.chunks(width)).flat_map(|(key, query)| {
            let score = dot(key, query) / (width as f64).sqrt();
            let gate = sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
            value.iter().map(move |&value| (gate * value as f64) as f32)
        });
        gated.collect()
    };
    let gated: Rows = inputs.iter().zip(streams).map(gate).collect();
    let normed: Rows = gated.iter().map(|gated| norm(gated, &op.conv_norm)).collect();
    let convolve = |(gated, window): (&Vec<f32>, Vec<f32>)| {
        let term =
            |c: usize, tap: usize| op.conv[c * op.taps + tap] as f64 * window[tap * op.dilation * channels + c] as f64;
        (0..channels).map(|c| gated[c] + silu((0..op.taps).map(|tap| term(c, tap)).sum()) as f32).collect()
    };
    gated.iter().zip(windows(batch, &normed, op.depth(), 0.0, slots)).map(convolve).collect()
}
