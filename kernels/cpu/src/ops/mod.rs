//! The kernels of each op. Each gets the batch's rows of its input and output buffers.

pub mod attention;
pub mod delta;
pub mod dense;
pub mod hyper_connection;
mod indexer;
pub mod kv;
pub mod moe;
pub mod ngram;
mod rope;
pub mod sample;
mod sampler;
pub mod token_shift;

use spillway_ir::{BackendConfig, Batch, Op};

use crate::memory::whole_lines;
use crate::pool::Pool;
use crate::simd::Isa;

/// Rows that a matrix op takes at a time, which bounds its scratch memory.
pub const CHUNK_ROWS: usize = 512;

/// What every kernel runs with.
pub struct Step<'a> {
    pub pool: &'a mut Pool,
    pub isa: Isa,
    pub batch: &'a Batch,
    /// At least [`scratch_len`] values, left over from other ops.
    pub scratch: &'a mut [f32],
}

pub fn scratch_len(op: &Op, config: &BackendConfig, threads: usize) -> usize {
    let (rows, chunk) = (config.max_num_batched_tokens, config.max_num_batched_tokens.min(CHUNK_ROWS));
    match op {
        Op::Embed(_) | Op::Norm(_) | Op::TokenShift(_) | Op::HyperPost(_) | Op::Ngram(_) => 0,
        Op::HyperPre(op) => hyper_connection::hyper_pre_scratch_len(op, chunk),
        Op::HyperLinear(op) => hyper_connection::hyper_linear_scratch_len(op, rows),
        Op::NgramGate(op) => whole_lines(rows * op.channels()),
        Op::Linear(op) => dense::linear_scratch_len(op, chunk),
        Op::Ffn(op) => dense::mlp_scratch_len(&op.mlp, chunk),
        Op::Attention(op) => attention::scratch_len(op, rows, threads),
        Op::GatedDelta(op) => delta::scratch_len(op, rows, threads),
        Op::Moe(op) => moe::scratch_len(op, chunk),
        Op::Sample(op) => sample::scratch_len(op, rows, threads),
    }
}

/// Each sequence of a batch with its first row.
fn sequences(batch: &Batch) -> impl Iterator<Item = (usize, &spillway_ir::Sequence)> {
    batch.sequences.iter().scan(0, |row, sequence| Some((std::mem::replace(row, *row + sequence.rows), sequence)))
}
