//! The n-gram embedding: its lookup, and the gate through which it joins the streams.

use std::ops::Range;
use std::sync::OnceLock;

use spillway_ir::{BackendConfig, Batch, Ngram, NgramGate, Result, Sequence};

use super::dense::for_rows;
use super::{CpuOp, Data, Kept, Step, downcast, sequences};
use crate::blocks::Blocks;
use crate::math::{add_scaled, rms_norm, sigmoid, silu, sum_of};
use crate::memory::{Grid, Zeroed, carve, whole_lines};

/// One op's part of every state slot: the last `depth` rows of `width` values, oldest first.
struct History {
    /// One more slot than the config has stays zero, for sequences that start.
    slots: Zeroed<f32>,
    blank: usize,
    depth: usize,
    width: usize,
}

impl Blocks for History {
    fn slot(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.slots.part(id, self.blank + 1)]
    }
}

impl History {
    fn new(depth: usize, width: usize, slots: usize) -> Result<Self> {
        Ok(Self { slots: Zeroed::new((slots + 1).saturating_mul(depth * width))?, blank: slots, depth, width })
    }

    fn place(&self, slot: usize, age: usize) -> Range<usize> {
        (slot * self.depth + age) * self.width..(slot * self.depth + age + 1) * self.width
    }

    fn source(&self, sequence: &Sequence) -> usize {
        if sequence.position == 0 { self.blank } else { sequence.state_from as usize }
    }

    /// Gives the values of the token `back` before a row, where `fresh` has those of the batch's own rows.
    fn reader<'a>(&'a self, batch: &'a Batch, fresh: &'a [f32]) -> impl Fn(usize, usize) -> &'a [f32] + Sync {
        let owners: Vec<_> = sequences(batch).flat_map(|owner| std::iter::repeat_n(owner, owner.1.rows)).collect();
        move |row, back| match owners[row] {
            (first, _) if first + back <= row => &fresh[(row - back) * self.width..][..self.width],
            (first, sequence) => &self.slots[self.place(self.source(sequence), self.depth + row - first - back)],
        }
    }

    fn advance(&mut self, batch: &Batch, fresh: &[f32]) {
        for (index, (first, sequence)) in sequences(batch).enumerate() {
            for (rows, slot) in batch.states_written(index) {
                for age in 0..self.depth {
                    let (from, to) = (self.place(self.source(sequence), rows + age), self.place(slot as usize, age));
                    match (rows + age).checked_sub(self.depth) {
                        Some(row) => self.slots[to].copy_from_slice(&fresh[(first + row) * self.width..][..self.width]),
                        None => self.slots.copy_within(from, to.start),
                    }
                }
            }
        }
    }
}

impl CpuOp for Ngram {
    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(History::new(self.depth(), 1, config.state_slots)?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        ngram(self, step, downcast(data.kept), data.token_slots, data.rows.of(self.out))
    }
}

/// The table may be larger than memory, so its rows are read from wherever it lies.
fn ngram(op: &Ngram, step: Step<'_>, history: &mut History, token_slots: &[u32], out: &mut [f32]) -> Result<()> {
    // Ids are kept as their bits plus one, which leaves 0 for a token before the start.
    let fresh: Vec<f32> =
        step.batch.tokens.iter().map(|token| f32::from_bits(token.id(token_slots).wrapping_add(1))).collect();
    let (past, failure) = (history.reader(step.batch, &fresh), OnceLock::new());
    for_rows(step.pool, step.isa, out, op.table.cols, |item, out| {
        let (row, head) = (item / op.heads.len(), item % op.heads.len());
        let (mut hash, mut cut) = (0, false);
        for (back, multiplier) in op.multipliers[..2 + head * op.depth() / op.heads.len()].iter().enumerate() {
            let id = past(row, back)[0].to_bits().checked_sub(1).filter(|_| !cut).unwrap_or(op.boundary);
            (hash, cut) = (hash ^ multiplier.wrapping_mul(id.into()), back > 0 && id == op.boundary);
        }
        let rows = &op.heads[head];
        if let Err(error) = op.table.read_row(rows.start as usize + (hash % rows.len() as u64) as usize, out) {
            failure.get_or_init(|| error);
        }
    });
    drop(past);
    history.advance(step.batch, &fresh);
    failure.into_inner().map_or(Ok(()), Err)
}

impl CpuOp for NgramGate {
    fn scratch_len(&self, rows: usize, _: usize) -> usize {
        whole_lines(rows * self.channels())
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(History::new(self.depth(), self.channels(), config.state_slots)?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| ngram_gate(self, step, downcast(data.kept), input, out));
        Ok(())
    }
}

fn ngram_gate(op: &NgramGate, step: Step<'_>, history: &mut History, input: &[f32], out: &mut [f32]) {
    let Step { pool, isa, batch, mut scratch } = step;
    let (channels, width, normed) = (op.channels(), op.width(), carve(&mut scratch, out.len()));
    let grid = Grid::new(normed, width);
    for_rows(
        pool,
        isa,
        out,
        width,
        #[inline(always)]
        |item, stream| {
            let (input, start) = (&input[item / op.streams * (channels + width)..], item % op.streams * width);
            // SAFETY: each stream of each row is visited once.
            let (key, value, own) = (&input[start..][..width], &input[channels..][..width], unsafe { grid.row(item) });
            own.copy_from_slice(key);
            rms_norm(own, &op.key_norm[start..], op.eps);
            own.iter_mut()
                .zip(stream.iter().zip(&op.query_norm[start..]))
                .for_each(|(own, (x, weight))| *own *= x * weight);
            let score = sum_of(own, |term| term) / (sum_of(stream, |x| x * x) + op.eps * width as f32).sqrt();
            let gate = sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
            own.iter_mut().zip(value).for_each(|(own, value)| *own = gate * value);
            add_scaled(stream, 1.0, own);
            rms_norm(own, &op.conv_norm[start..], op.eps);
        },
    );
    let past = history.reader(batch, normed);
    for_rows(pool, isa, out, channels, |row, out| {
        let inputs: Vec<_> = (0..op.taps).map(|tap| past(row, op.depth() - tap * op.dilation)).collect();
        for (channel, (out, taps)) in out.iter_mut().zip(op.conv.chunks(op.taps)).enumerate() {
            *out += silu(taps.iter().zip(&inputs).map(|(tap, input)| tap * input[channel]).sum());
        }
    });
    drop(past);
    history.advance(batch, normed);
}
