//! The token shift: each row's predecessor, for an MTP draft head.

use spillway_ir::{Batch, TokenShift};

use super::sequences;

/// `slots` has `stride` values for each state slot.
pub fn token_shift(op: &TokenShift, batch: &Batch, slots: &mut [f32], stride: usize, input: &[f32], out: &mut [f32]) {
    let (row, slot) =
        (|row: usize| row * op.width, |slot: u32| slot as usize * stride..slot as usize * stride + op.width);
    for (index, (first, sequence)) in sequences(batch).enumerate() {
        let (earliest, rest) = out[row(first)..row(first + sequence.rows)].split_at_mut(op.width);
        match sequence.position {
            0 => earliest.fill(0.0),
            _ => earliest.copy_from_slice(&slots[slot(sequence.state_from)]),
        }
        rest.copy_from_slice(&input[row(first)..row(first + sequence.rows - 1)]);
        for (rows, to) in batch.states_written(index) {
            slots[slot(to)].copy_from_slice(&input[row(first + rows - 1)..row(first + rows)]);
        }
    }
}
