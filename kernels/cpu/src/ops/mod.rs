//! The kernel of each op, behind [`CpuOp`].

mod attention;
mod delta;
mod dense;
mod head_linear;
mod hyper_connection;
mod indexer;
mod kv;
mod latent_attention;
mod mamba2;
mod moe;
mod ngram;
mod post_norm;
mod recurrence;
mod rope;
mod sample;
mod sampler;
mod token_indexer;
mod token_shift;
mod vision;

pub use dense::{for_rows, multiply};

use std::any::Any;

use spillway_ir::{BackendConfig, Batch, Buf, Op, Program, Result, SampledToken, dispatch};

use crate::blocks::Blocks;
use crate::memory::Zeroed;
use crate::pool::Pool;
use crate::simd::Isa;

/// Rows that a matrix op takes at a time, which bounds its scratch memory.
pub const CHUNK_ROWS: usize = 512;

/// What every kernel runs with.
pub struct Step<'a> {
    pub pool: &'a mut Pool,
    pub isa: Isa,
    pub batch: &'a Batch,
    /// At least [`CpuOp::scratch_len`] values, left over from other ops.
    pub scratch: &'a mut [f32],
}

/// What an op keeps between steps: its parts of the KV cache and of the state slots.
pub type Kept = Box<dyn Blocks>;

/// An op as the CPU runs it.
pub trait CpuOp {
    /// The f32 values of scratch memory that it needs for a step of this many rows.
    fn scratch_len(&self, _rows: usize, _threads: usize) -> usize {
        0
    }

    /// Its part of the KV cache.
    fn cache_bytes(&self, _: &BackendConfig) -> usize {
        0
    }

    fn allocate(&self, _config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(()))
    }

    fn run(&self, step: Step<'_>, data: Data<'_>) -> Result<()>;
}

pub fn cpu_op(op: &Op) -> &dyn CpuOp {
    dispatch!(op, |op| op)
}

/// What an op reads and writes.
pub struct Data<'a> {
    pub rows: Rows<'a>,
    pub kept: &'a mut Kept,
    /// For each state slot, the values that ops share.
    pub shared_state: &'a mut [f32],
    pub token_slots: &'a [u32],
    pub answers: &'a mut Vec<SampledToken>,
}

/// What [`CpuOp::allocate`] returned.
fn downcast<T: 'static>(kept: &mut Kept) -> &mut T {
    (&mut **kept as &mut dyn Any).downcast_mut().expect("an op gets back what it allocated")
}

/// The rows of the buffers that a batch uses.
pub struct Rows<'a> {
    pub program: &'a Program,
    pub buffers: &'a mut [Zeroed<f32>],
    pub count: usize,
}

impl Rows<'_> {
    fn len(&self, buf: Buf) -> usize {
        self.count * self.program.buffers[buf.0].width
    }

    fn of(&mut self, buf: Buf) -> &mut [f32] {
        let len = self.len(buf);
        &mut self.buffers[buf.0][..len]
    }

    fn map<T>(&mut self, input: Buf, out: Buf, kernel: impl FnOnce(&[f32], &mut [f32]) -> T) -> T {
        let (input_len, out_len) = (self.len(input), self.len(out));
        let [input, out] = self.buffers.get_disjoint_mut([input.0, out.0]).expect("an op's buffers differ");
        kernel(&input[..input_len], &mut out[..out_len])
    }

    /// The same for several inputs, which may be one buffer.
    fn map_all<T, const N: usize>(
        &mut self,
        inputs: [Buf; N],
        out: Buf,
        kernel: impl FnOnce([&[f32]; N], &mut [f32]) -> T,
    ) -> T {
        let (inputs, out_len) = (inputs.map(|buf| (buf.0, self.len(buf))), self.len(out));
        let (before, rest) = self.buffers.split_at_mut(out.0);
        let (written, after) = rest.split_first_mut().expect("the program has the buffer");
        let read = |(at, len): (usize, usize)| &before.get(at).unwrap_or_else(|| &after[at - out.0 - 1])[..len];
        kernel(inputs.map(read), &mut written[..out_len])
    }
}

/// Each sequence of a batch with its first row.
fn sequences(batch: &Batch) -> impl Iterator<Item = (usize, &spillway_ir::Sequence)> {
    batch.sequences.iter().scan(0, |row, sequence| Some((std::mem::replace(row, *row + sequence.rows), sequence)))
}
