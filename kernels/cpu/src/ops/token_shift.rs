//! The token shift: each row's predecessor, for an MTP draft head.

use spillway_ir::{Batch, Result, TokenShift};

use super::{CpuOp, Data, Step, sequences};

impl CpuOp for TokenShift {
    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let (slots, stride) = (data.shared_state, data.rows.program.shared_state_len());
        data.rows.map(self.input, self.out, |input, out| token_shift(self, step.batch, slots, stride, input, out));
        Ok(())
    }
}

/// `slots` has `stride` values for each state slot.
fn token_shift(op: &TokenShift, batch: &Batch, slots: &mut [f32], stride: usize, input: &[f32], out: &mut [f32]) {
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
