//! The token shift.

use spillway_ir::{Result, TokenShift};

use super::{Call, ReferenceOp, Rows, runs};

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
