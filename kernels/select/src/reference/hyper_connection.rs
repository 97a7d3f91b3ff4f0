//! Hyper-connections, and the n-gram embedding.

use spillway_ir::{Batch, HyperLinear, HyperPost, HyperPre, Ngram, NgramGate, Result};

use super::dense::{Rows, dot, project, rms_norm, sigmoid, silu};
use super::{Call, ReferenceOp, runs};

fn stream_norm(x: &[f32], weight: &[f32], streams: usize, eps: f32) -> Vec<f32> {
    let width = x.len() / streams;
    x.chunks(width).zip(weight.chunks(width)).flat_map(|(x, weight)| rms_norm(x, weight, eps)).collect()
}

impl ReferenceOp for HyperPost {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (inputs, gates) = (call.rows(self.input), self.gates.map(|gates| call.rows(gates)));
        let spread = |(row, input): (usize, &&[f32])| {
            let gate = |stream: usize| gates.as_ref().map_or(1.0, |gates| gates[row][stream]);
            (0..self.streams * self.width).map(|col| gate(col / self.width) * input[col % self.width]).collect()
        };
        Ok(vec![inputs.iter().enumerate().map(spread).collect()])
    }
}

impl ReferenceOp for HyperPre {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let inputs = call.rows(self.input);
        let (count, width) = (self.streams as f64, self.width());
        let normed: Rows = inputs.iter().map(|input| stream_norm(input, &self.norm, self.streams, self.eps)).collect();
        let activate = |low: Vec<f32>| low.into_iter().map(|x| silu(x as f64 / count) as f32).collect();
        let low: Rows = project(&self.down, &normed).into_iter().map(activate).collect();
        let blend = |(normed, logits): (&Vec<f32>, Vec<f32>)| {
            let term = |channel: usize| normed[channel] as f64 * sigmoid(logits[channel] as f64);
            (0..width).map(|col| ((col..normed.len()).step_by(width).map(term).sum::<f64>() / count) as f32).collect()
        };
        let gates = |normed: &Vec<f32>| {
            let weights = self.gate_weights.iter().flat_map(|weights| weights.chunks(normed.len()));
            weights.map(|weights| (2.0 * sigmoid(dot(weights, normed) / count)) as f32).collect()
        };
        Ok(vec![normed.iter().zip(project(&self.up, &low)).map(blend).collect(), normed.iter().map(gates).collect()])
    }
}

impl ReferenceOp for HyperLinear {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let inputs = call.rows(self.input);
        let normed: Rows = inputs.iter().map(|input| stream_norm(input, &self.norm, self.streams, self.eps)).collect();
        Ok(vec![project(&self.weights, &Vec::from_iter(normed.iter().flat_map(|row| row.chunks(self.weights.cols))))])
    }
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

impl ReferenceOp for Ngram {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (ids, batch, slots) = (call.token_ids(), call.batch, call.kept);
        let ids: Rows = ids.iter().map(|&id| vec![id as f32]).collect();
        let look_up = |window: Vec<f32>| {
            let mut tokens: Vec<u32> = window.iter().rev().map(|&id| id as u32).collect();
            if let Some(cut) = tokens[1..].iter().position(|&id| id == self.boundary) {
                tokens[1 + cut..].fill(self.boundary);
            }
            let mut result = vec![0.0; self.width()];
            for (index, (head, out)) in self.heads.iter().zip(result.chunks_mut(self.table.cols)).enumerate() {
                let hashed = tokens.iter().zip(&self.multipliers).take(2 + index / (self.heads.len() / self.depth()));
                let hash = hashed.fold(0, |hash, (&id, multiplier)| hash ^ multiplier.wrapping_mul(id.into()));
                self.table.read_row(head.start as usize + (hash % head.len() as u64) as usize, out)?;
            }
            Ok(result)
        };
        let windows = windows(batch, &ids, self.depth(), self.boundary as f32, slots);
        Ok(vec![windows.into_iter().map(look_up).collect::<Result<_>>()?])
    }
}

impl ReferenceOp for NgramGate {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (inputs, streams, batch, slots) = (call.rows(self.input), &call.rows(self.out), call.batch, call.kept);
        let (channels, width) = (self.channels(), self.width());
        let norm = |x: &[f32], weight: &[f32]| stream_norm(x, weight, self.streams, self.eps);
        let gate = |(input, streams): (&&[f32], &&[f32])| {
            let (keys, value) = input.split_at(channels);
            let (keys, queries) = (norm(keys, &self.key_norm), norm(streams, &self.query_norm));
            let gated = keys.chunks(width).zip(queries.chunks(width)).flat_map(|(key, query)| {
                let score = dot(key, query) / (width as f64).sqrt();
                let gate = sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
                value.iter().map(move |&value| (gate * value as f64) as f32)
            });
            gated.collect()
        };
        let gated: Rows = inputs.iter().zip(streams).map(gate).collect();
        let normed: Rows = gated.iter().map(|gated| norm(gated, &self.conv_norm)).collect();
        let convolve = |(gated, window): (&Vec<f32>, Vec<f32>)| {
            let term = |c: usize, tap: usize| {
                self.conv[c * self.taps + tap] as f64 * window[tap * self.dilation * channels + c] as f64
            };
            (0..channels).map(|c| gated[c] + silu((0..self.taps).map(|tap| term(c, tap)).sum()) as f32).collect()
        };
        Ok(vec![gated.iter().zip(windows(batch, &normed, self.depth(), 0.0, slots)).map(convolve).collect()])
    }
}
