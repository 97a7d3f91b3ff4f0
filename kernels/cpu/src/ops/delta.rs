//! The Gated DeltaNet mixer, token by token.

use spillway_ir::{BackendConfig, GatedDelta, Result};

use super::recurrence::{Convolution, Recurrence};
use super::{CpuOp, Data, Kept, Step, downcast};
use crate::math::{add_scaled, rms_norm, sigmoid, softplus, sum_of};
use crate::memory::{Grid, carve, whole_lines};

impl CpuOp for GatedDelta {
    fn scratch_len(&self, rows: usize, threads: usize) -> usize {
        whole_lines(rows * self.channels()) + threads * whole_lines(self.value_dim)
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        // A head's memory is `[key dimension][value dimension]`.
        let heads = [self.value_heads, self.key_dim * self.value_dim];
        Ok(Box::new(Recurrence::new([self.taps, self.channels()], heads, config.state_slots)?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| gated_delta(self, step, downcast(data.kept), input, out));
        Ok(())
    }
}

fn gated_delta(op: &GatedDelta, step: Step<'_>, state: &mut Recurrence, input: &[f32], out: &mut [f32]) {
    let Step { pool, isa, batch, mut scratch } = step;
    let (channels, width) = (op.channels(), op.input_width());
    let mixed = carve(&mut scratch, batch.tokens.len() * channels);
    let conv = Convolution { weights: &op.conv, bias: None, cols: 0..channels, width };
    state.convolve((pool, isa, batch), &conv, input, mixed);

    let scratch = Grid::new(scratch, whole_lines(op.value_dim));
    state.scan(
        (pool, isa, batch),
        out,
        #[inline(always)]
        |row, head, thread, memory, out| {
            // SAFETY: a thread runs one item at a time.
            let change = unsafe { scratch.part(thread, 0..op.value_dim) };
            advance(op, head, &mixed[row * channels..], &input[row * width..], memory, change, out);
        },
    );
}

/// Takes one token into one head's memory, and writes the head's result.
#[inline(always)]
fn advance(
    op: &GatedDelta,
    head: usize,
    mixed: &[f32],
    input: &[f32],
    memory: &mut [f32],
    change: &mut [f32],
    out: &mut [f32],
) {
    let (key_start, key_width) = (op.key_head(head) * op.key_dim, op.key_heads * op.key_dim);
    let (query, key) = (&mixed[key_start..][..op.key_dim], &mixed[key_width + key_start..][..op.key_dim]);
    let value = &mixed[2 * key_width + head * op.value_dim..][..op.value_dim];
    let (gates, scalars) = input[op.channels()..].split_at(op.value_width());
    let key_scale = 1.0 / (sum_of(key, |x| x * x) + 1e-6).sqrt();
    let query_scale = 1.0 / ((sum_of(query, |x| x * x) + 1e-6) * op.key_dim as f32).sqrt();
    let (beta, rate) = (sigmoid(scalars[head]), scalars[op.value_heads + head] + op.dt_bias[head]);
    let decay = (op.decay[head] * softplus(rate)).exp();

    change.fill(0.0);
    for (memory, &key) in memory.chunks_exact(op.value_dim).zip(key) {
        add_scaled(change, key, memory);
    }
    for (change, value) in change.iter_mut().zip(value) {
        *change = key_scale * beta * (value - *change * key_scale * decay);
    }
    out.fill(0.0);
    for (memory, (key, query)) in memory.chunks_exact_mut(op.value_dim).zip(key.iter().zip(query)) {
        let query = query * query_scale;
        for ((memory, change), out) in memory.iter_mut().zip(&*change).zip(out.iter_mut()) {
            *memory = *memory * decay + key * change;
            *out += query * *memory;
        }
    }
    rms_norm(out, &op.norm, op.eps);
    for (out, &gate) in out.iter_mut().zip(&gates[head * op.value_dim..]) {
        *out *= sigmoid(gate) * if op.sigmoid_gate { 1.0 } else { gate };
    }
}
