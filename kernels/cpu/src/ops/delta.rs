//! The Gated DeltaNet mixer, token by token.

use spillway_ir::{BackendConfig, GatedDelta, Result, Sequence};

use super::{CpuOp, Data, Kept, Step, downcast, sequences};
use crate::math::{add_scaled, rms_norm, sigmoid, silu, sum_of};
use crate::memory::{Grid, Zeroed, block, carve, whole_lines};
use crate::simd::vectorized;

/// Channels in one item of the convolution.
const ITEM_CHANNELS: usize = 256;

/// One op's part of every state slot.
struct DeltaState {
    /// `[slot][age][channel]`: the convolution's last `taps − 1` inputs, oldest first.
    history: Zeroed<f32>,
    /// `[slot][value head][key dimension][value dimension]`
    memory: Zeroed<f32>,
}

fn history_len(op: &GatedDelta) -> usize {
    op.taps.saturating_sub(1) * op.channels()
}

fn memory_len(op: &GatedDelta) -> usize {
    op.key_dim * op.value_width()
}

impl DeltaState {
    fn new(op: &GatedDelta, slots: usize) -> Result<Self> {
        let history = Zeroed::new(slots.saturating_mul(history_len(op)))?;
        Ok(Self { history, memory: Zeroed::new(slots.saturating_mul(memory_len(op)))? })
    }
}

impl CpuOp for GatedDelta {
    fn scratch_len(&self, rows: usize, threads: usize) -> usize {
        whole_lines(rows * self.channels()) + threads * whole_lines(self.value_dim)
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(DeltaState::new(self, config.state_slots)?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| gated_delta(self, step, downcast(data.kept), input, out));
        Ok(())
    }
}

fn gated_delta(op: &GatedDelta, step: Step<'_>, state: &mut DeltaState, input: &[f32], out: &mut [f32]) {
    let Step { pool, isa, batch, mut scratch } = step;
    let sequences: Vec<_> = sequences(batch).collect();
    let (channels, width) = (op.channels(), op.input_width());

    let mixed = carve(&mut scratch, batch.tokens.len() * channels);
    let (grid, history) = (Grid::new(mixed, channels), Grid::new(&mut state.history, history_len(op)));
    pool.run(channels.div_ceil(ITEM_CHANNELS) * sequences.len(), |item, _| {
        let ((first, sequence), snapshots) =
            (sequences[item % sequences.len()], batch.snapshots_of(item % sequences.len()));
        let cols = block(item / sequences.len(), ITEM_CHANNELS, channels);
        let (ages, conv) = (op.taps - 1, &op.conv[cols.start * op.taps..]);
        let aged = |age: usize| age * channels + cols.start..age * channels + cols.end;
        // SAFETY: these channels of the sequence's rows and of the slots that it writes belong to this item, and the
        // slices of one age are never alive together.
        vectorized!(isa, |_| unsafe {
            (0..ages).for_each(|age| begin(history, sequence, aged(age)));
            let past = |age| history.part(sequence.state_to as usize, aged(age));
            // The inputs since the oldest in the history.
            let inputs = |time: usize| match time.checked_sub(ages) {
                Some(row) => &input[(first + row) * width..][cols.clone()],
                None => &*past(time),
            };
            for row in 0..sequence.rows {
                let mixed = grid.part(first + row, cols.clone());
                mixed.fill(0.0);
                for tap in 0..op.taps {
                    for ((mixed, input), taps) in mixed.iter_mut().zip(inputs(row + tap)).zip(conv.chunks(op.taps)) {
                        *mixed += taps[tap] * input;
                    }
                }
                for mixed in mixed {
                    *mixed = silu(*mixed);
                }
            }
            for snapshot in snapshots {
                let kept = |age| history.part(snapshot.slot as usize, aged(age));
                (0..ages).for_each(|age| kept(age).copy_from_slice(inputs(snapshot.rows + age)));
            }
            (0..ages).for_each(|age| past(age).copy_from_slice(inputs(sequence.rows + age)));
        })
    });

    let (slots, out) = (Grid::new(&mut state.memory, memory_len(op)), Grid::new(out, op.value_width()));
    let (scratch, size) = (Grid::new(scratch, whole_lines(op.value_dim)), op.key_dim * op.value_dim);
    pool.run(op.value_heads * sequences.len(), |item, thread| {
        let ((first, sequence), head) = (sequences[item % sequences.len()], item / sequences.len());
        let mut snapshots = batch.snapshots_of(item % sequences.len()).peekable();
        // SAFETY: this head of the sequence's rows and of the slots that it writes belongs to this item, and a thread
        // runs one item at a time.
        vectorized!(isa, |_| unsafe {
            begin(slots, sequence, head * size..(head + 1) * size);
            let part = |slot: u32| slots.part(slot as usize, head * size..(head + 1) * size);
            let memory = part(sequence.state_to);
            for row in first..first + sequence.rows {
                let (mixed, input) = (&mixed[row * channels..], &input[row * width..]);
                let out = out.part(row, head * op.value_dim..(head + 1) * op.value_dim);
                advance(op, head, mixed, input, memory, scratch.part(thread, 0..op.value_dim), out);
                if let Some(snapshot) = snapshots.next_if(|snapshot| first + snapshot.rows == row + 1) {
                    part(snapshot.slot).copy_from_slice(memory);
                }
            }
        })
    });
}

/// Puts part of the state that a sequence starts from into its new slot.
///
/// # Safety
///
/// Nothing else may use that part of the new slot, or write that part of the old one.
unsafe fn begin(slots: Grid<'_>, sequence: &Sequence, part: std::ops::Range<usize>) {
    // SAFETY: the caller has the new slot's part to itself, and the old one is read only if it is another.
    unsafe {
        let new = slots.part(sequence.state_to as usize, part.clone());
        if sequence.position == 0 {
            new.fill(0.0);
        } else if sequence.state_from != sequence.state_to {
            new.copy_from_slice(slots.read(sequence.state_from as usize, part));
        }
    }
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
    let softplus = if rate > 20.0 { rate } else { rate.exp().ln_1p() };
    let decay = (op.decay[head] * softplus).exp();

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
