//! What recurrent mixers share: their state slots, a causal convolution, and the walk of each head over its tokens.

use std::ops::Range;

use spillway_ir::{Batch, Result, Sequence};

use super::sequences;
use crate::blocks::Blocks;
use crate::math::silu;
use crate::memory::{Grid, Zeroed, block};
use crate::pool::Pool;
use crate::simd::{Isa, vectorized};

/// Channels in one item of the convolution.
const ITEM_CHANNELS: usize = 256;

/// A causal depthwise convolution of some columns of each row, and its SiLU.
pub struct Convolution<'a> {
    /// `[channel][tap]`
    pub weights: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub cols: Range<usize>,
    /// That of a row of the input.
    pub width: usize,
}

/// One op's part of every state slot.
pub struct Recurrence {
    slots: usize,
    taps: usize,
    channels: usize,
    heads: usize,
    /// The values of one head's memory.
    size: usize,
    /// `[slot][age][channel]`: the convolution's last `taps − 1` inputs, oldest first.
    history: Zeroed<f32>,
    /// `[slot][head][size]`
    memory: Zeroed<f32>,
}

impl Blocks for Recurrence {
    fn slot(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.history.part(id, self.slots), self.memory.part(id, self.slots)]
    }
}

impl Recurrence {
    pub fn new([taps, channels]: [usize; 2], [heads, size]: [usize; 2], slots: usize) -> Result<Self> {
        let history = Zeroed::new(slots.saturating_mul((taps - 1) * channels))?;
        Ok(Self {
            slots,
            taps,
            channels,
            heads,
            size,
            history,
            memory: Zeroed::new(slots.saturating_mul(heads * size))?,
        })
    }

    /// Writes each row's channels to `mixed`.
    pub fn convolve(
        &mut self,
        (pool, isa, batch): (&mut Pool, Isa, &Batch),
        conv: &Convolution<'_>,
        input: &[f32],
        mixed: &mut [f32],
    ) {
        let (sequences, taps, channels) = (Vec::from_iter(sequences(batch)), self.taps, self.channels);
        let (grid, history) = (Grid::new(mixed, channels), Grid::new(&mut self.history, (taps - 1) * channels));
        pool.run(channels.div_ceil(ITEM_CHANNELS) * sequences.len(), |item, _| {
            let ((first, sequence), snapshots) =
                (sequences[item % sequences.len()], batch.snapshots_of(item % sequences.len()));
            let cols = block(item / sequences.len(), ITEM_CHANNELS, channels);
            let (ages, weights) = (taps - 1, &conv.weights[cols.start * taps..]);
            let aged = |age: usize| age * channels + cols.start..age * channels + cols.end;
            // SAFETY: these channels of the sequence's rows and of the slots that it writes belong to this item, and
            // the slices of one age are never alive together.
            vectorized!(isa, |_| unsafe {
                (0..ages).for_each(|age| begin(history, sequence, aged(age)));
                let past = |age| history.part(sequence.state_to as usize, aged(age));
                // The inputs since the oldest in the history.
                let inputs = |time: usize| match time.checked_sub(ages) {
                    Some(row) => &input[(first + row) * conv.width..][conv.cols.clone()][cols.clone()],
                    None => &*past(time),
                };
                for row in 0..sequence.rows {
                    let mixed = grid.part(first + row, cols.clone());
                    match conv.bias {
                        Some(bias) => mixed.copy_from_slice(&bias[cols.clone()]),
                        None => mixed.fill(0.0),
                    }
                    for tap in 0..taps {
                        for ((mixed, input), own) in mixed.iter_mut().zip(inputs(row + tap)).zip(weights.chunks(taps)) {
                            *mixed += own[tap] * input;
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
    }

    /// Calls `advance(row, head, thread, memory, out)` for each head's rows in order, where `out` is the head's part of
    /// that row. Mark it as `#[inline(always)]` to have it vectorized.
    pub fn scan(
        &mut self,
        (pool, isa, batch): (&mut Pool, Isa, &Batch),
        out: &mut [f32],
        advance: impl Fn(usize, usize, usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let (sequences, size, width) = (Vec::from_iter(sequences(batch)), self.size, out.len() / batch.tokens.len());
        let (slots, out) = (Grid::new(&mut self.memory, self.heads * size), Grid::new(out, width));
        let dim = width / self.heads;
        pool.run(self.heads * sequences.len(), |item, thread| {
            let ((first, sequence), head) = (sequences[item % sequences.len()], item / sequences.len());
            let mut snapshots = batch.snapshots_of(item % sequences.len()).peekable();
            // SAFETY: this head of the sequence's rows and of the slots that it writes belongs to this item.
            vectorized!(isa, |_| unsafe {
                begin(slots, sequence, head * size..(head + 1) * size);
                let part = |slot: u32| slots.part(slot as usize, head * size..(head + 1) * size);
                let memory = part(sequence.state_to);
                for row in first..first + sequence.rows {
                    advance(row, head, thread, memory, out.part(row, head * dim..(head + 1) * dim));
                    if let Some(snapshot) = snapshots.next_if(|snapshot| first + snapshot.rows == row + 1) {
                        part(snapshot.slot).copy_from_slice(memory);
                    }
                }
            })
        });
    }
}

/// Puts part of the state that a sequence starts from into its new slot.
///
/// # Safety
///
/// Nothing else may use that part of the new slot, or write that part of the old one.
unsafe fn begin(slots: Grid<'_>, sequence: &Sequence, part: Range<usize>) {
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
