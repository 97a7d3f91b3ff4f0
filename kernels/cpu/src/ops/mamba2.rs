//! The Mamba2 mixer, token by token.

use spillway_ir::{BackendConfig, Mamba2, Result};

use super::dense::for_rows;
use super::recurrence::{Convolution, Recurrence};
use super::{CpuOp, Data, Kept, Step, downcast};
use crate::math::{rms_norm, silu, softplus};
use crate::memory::{carve, whole_lines};

impl CpuOp for Mamba2 {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        whole_lines(rows * self.channels())
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        // A head's memory is `[state dimension][head dimension]`, so that its result needs no sums across lanes.
        let heads = [self.heads, self.state_dim * self.head_dim];
        Ok(Box::new(Recurrence::new([self.taps, self.channels()], heads, config.state_slots)?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| mamba2(self, step, downcast(data.kept), input, out));
        Ok(())
    }
}

fn mamba2(op: &Mamba2, step: Step<'_>, state: &mut Recurrence, input: &[f32], out: &mut [f32]) {
    let Step { pool, isa, batch, mut scratch } = step;
    let (channels, width) = (op.channels(), op.input_width());
    let mixed = carve(&mut scratch, batch.tokens.len() * channels);
    let cols = op.width()..op.width() + channels;
    let conv = Convolution { weights: &op.conv, bias: Some(&op.conv_bias), cols, width };
    state.convolve((pool, isa, batch), &conv, input, mixed);
    state.scan(
        (pool, isa, batch),
        out,
        #[inline(always)]
        |row, head, _, memory, out| advance(op, head, &mixed[row * channels..], &input[row * width..], memory, out),
    );
    let size = op.width() / op.groups;
    for_rows(
        pool,
        isa,
        out,
        size,
        #[inline(always)]
        |group, out| rms_norm(out, &op.norm[group % op.groups * size..], op.eps),
    );
}

/// Takes one token into one head's memory, and writes the head's gated result.
#[inline(always)]
fn advance(op: &Mamba2, head: usize, mixed: &[f32], input: &[f32], memory: &mut [f32], out: &mut [f32]) {
    let [b, c] = op.group_starts(head).map(|start| &mixed[start..][..op.state_dim]);
    let [x, z] = [mixed, input].map(|row| &row[head * op.head_dim..][..op.head_dim]);
    let step = softplus(input[op.width() + op.channels() + head] + op.dt_bias[head]);
    let decay = (op.decay[head] * step).exp();

    out.fill(0.0);
    for (memory, (b, c)) in memory.chunks_exact_mut(op.head_dim).zip(b.iter().zip(c)) {
        let gain = step * b;
        for ((memory, x), out) in memory.iter_mut().zip(x).zip(out.iter_mut()) {
            *memory = *memory * decay + gain * x;
            *out += c * *memory;
        }
    }
    for (out, (x, &z)) in out.iter_mut().zip(x.iter().zip(z)) {
        *out = (*out + op.skip[head] * x) * silu(z);
    }
}
