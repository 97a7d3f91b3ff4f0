//! What recurrent mixers share: their state slots, and a causal convolution.

use rayon::prelude::*;
use spillway_ir::Batch;

use super::dense::{Rows, silu};
use super::runs;

/// Has `advance(inputs, state)` take each sequence's rows, and keeps its states in `slots`, which are `len` long.
pub fn recur(
    batch: &Batch,
    inputs: &[&[f32]],
    slots: &mut [f32],
    len: usize,
    advance: impl Fn(&[&[f32]], &mut [f32]) -> Rows,
) -> Rows {
    let mut results = Vec::new();
    for (index, (sequence, inputs)) in runs(batch, inputs).enumerate() {
        let from = &slots[sequence.state_from as usize * len..][..len];
        let from = if sequence.position == 0 { vec![0.0; len] } else { from.to_vec() };
        // A snapshot is what the sequence would leave if it ended there. The new state comes last.
        let outputs = batch.states_written(index).map(|(rows, slot)| {
            let state = &mut slots[slot as usize * len..][..len];
            state.copy_from_slice(&from);
            advance(&inputs[..rows], state)
        });
        results.extend(outputs.fold(Vec::new(), |_, last| last));
    }
    results
}

/// The SiLU of a depthwise convolution of each row's channels. `history` has those of the rows before, oldest first, and
/// is brought up to date. `weights` are `[channel][tap]`.
pub fn convolve(inputs: &[&[f32]], weights: &[f32], bias: Option<&[f32]>, history: &mut [f32]) -> Rows {
    let (channels, stream) = (inputs[0].len(), [&*history, &inputs.concat()[..]].concat());
    let taps = weights.len() / channels;
    history.copy_from_slice(&stream[inputs.len() * channels..]);
    let convolve = |row: usize, channel: usize| {
        let term = |tap| weights[channel * taps + tap] as f64 * stream[(row + tap) * channels + channel] as f64;
        silu((0..taps).map(term).sum::<f64>() + bias.map_or(0.0, |bias| bias[channel] as f64)) as f32
    };
    (0..inputs.len()).into_par_iter().map(|row| (0..channels).map(|channel| convolve(row, channel)).collect()).collect()
}

/// Each row's heads, end to end.
pub fn join_heads(by_head: &[Rows]) -> Rows {
    (0..by_head[0].len()).map(|row| by_head.iter().flat_map(|rows| &rows[row]).copied().collect()).collect()
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
