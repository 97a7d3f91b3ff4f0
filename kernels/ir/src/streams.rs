//! The ops of a model whose hidden state is several residual streams, laid end to end in one wide buffer.
//!
//! A stream norm divides each stream by `sqrt(mean(x²) + eps)` on its own, and then multiplies by a weight that covers
//! all streams.

use std::ops::Range;

use crate::Precision::{Operand, Wide};
use crate::{Buf, Matrix, Program, Result, Vector, ensure};

/// Closes a block: adds `gates[c] · input` to each stream c of `out`, or without gates sets every stream to `input`.
/// It leaves zeros in `input`, for the next block to add to. All three buffers are wide.
#[derive(Debug, Clone)]
pub struct Join {
    pub input: Buf,
    /// That of one stream.
    pub width: usize,
    pub streams: usize,
    pub gates: Option<Buf>,
    pub out: Buf,
}

/// Opens a block: with n the stream norm of `input`, `out` is the mean over the streams of
/// `n · sigmoid(up · silu(down · n / streams))`. `out` is an operand.
#[derive(Debug, Clone)]
pub struct Mix {
    pub input: Buf,
    pub streams: usize,
    pub norm: Vector,
    pub eps: f32,
    pub down: Matrix,
    pub up: Matrix,
    /// A row of weights for each stream, and the wide buffer that gets `2 · sigmoid(weights · n / streams)`.
    pub gates: Option<(Vector, Buf)>,
    pub out: Buf,
}

impl Mix {
    /// That of one stream.
    pub fn width(&self) -> usize {
        self.norm.len() / self.streams
    }
}

/// Adds `weights · n` to each stream of `out`, where n is that stream's part of the stream norm of `input`.
#[derive(Debug, Clone)]
pub struct StreamLinear {
    pub input: Buf,
    pub streams: usize,
    pub norm: Vector,
    pub eps: f32,
    pub weights: Matrix,
    pub out: Buf,
}

/// Looks up a row of `table` for each head, by a hash of the latest tokens, and lays them end to end in an operand.
///
/// The hash of n tokens is the xor of each one's product with its multiplier, the current token's first. The heads are
/// shared out evenly among the hashes of 2 tokens, 3 tokens and so on. Before the start of a sequence, and before an
/// earlier `boundary`, every token reads as `boundary`. Each such op has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct Ngram {
    pub table: Matrix,
    pub multipliers: Vec<u64>,
    /// A head reads the row `start + hash mod len` of its range.
    pub heads: Vec<Range<u32>>,
    pub boundary: u32,
    pub out: Buf,
}

impl Ngram {
    /// How many earlier tokens count.
    pub fn depth(&self) -> usize {
        self.multipliers.len() - 1
    }

    pub fn width(&self) -> usize {
        self.heads.len() * self.table.cols
    }
}

/// Adds an n-gram's value to the streams in `out`, as far as each one agrees with its key.
///
/// A row of `input` is a key for each stream and then one value v. With s the product of a stream's normalized key and
/// normalized self over `sqrt(width)`, it gets `G = sigmoid(sign(s) · sqrt(max(|s|, 1e-6))) · v`, and SiLU of a causal
/// depthwise convolution over the stream norm of G. Each such op has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct NgramGate {
    pub input: Buf,
    pub streams: usize,
    pub key_norm: Vector,
    pub query_norm: Vector,
    pub conv_norm: Vector,
    pub eps: f32,
    pub taps: usize,
    /// Tokens from one tap to the next.
    pub dilation: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub conv: Vector,
    pub out: Buf,
}

impl NgramGate {
    /// The width of all streams.
    pub fn channels(&self) -> usize {
        self.key_norm.len()
    }

    /// That of one stream.
    pub fn width(&self) -> usize {
        self.channels() / self.streams
    }

    /// How many earlier tokens the convolution reaches back.
    pub fn depth(&self) -> usize {
        (self.taps - 1) * self.dilation
    }
}

fn expect_streams(norm: &Vector, streams: usize) -> Result<()> {
    ensure!(streams > 0 && norm.len().is_multiple_of(streams), "{} values are not {streams} streams", norm.len());
    Ok(())
}

impl Program {
    pub(crate) fn check_join(&self, op: &Join) -> Result<()> {
        let apart = op.input != op.out && op.gates.is_none_or(|gates| gates != op.input && gates != op.out);
        ensure!(apart, "the result, the gates and the streams must be different buffers");
        op.gates.iter().try_for_each(|&gates| self.expect(gates, op.streams, Wide))?;
        self.expect(op.input, op.width, Wide)?;
        self.expect(op.out, op.streams * op.width, Wide)
    }

    pub(crate) fn check_mix(&self, op: &Mix) -> Result<()> {
        expect_streams(&op.norm, op.streams)?;
        let (all, rank) = (op.norm.len(), op.down.rows);
        let fits = (op.down.cols, op.up.rows, op.up.cols) == (all, all, rank);
        ensure!(fits, "down and up must take {all} values to {rank} and back");
        if let Some((weights, gates)) = &op.gates {
            ensure!(weights.len() == op.streams * all && *gates != op.input, "each gate needs {all} weights");
            self.expect(*gates, op.streams, Wide)?;
        }
        self.expect(op.input, all, Wide)?;
        self.expect(op.out, op.width(), Operand)
    }

    pub(crate) fn check_stream_linear(&self, op: &StreamLinear) -> Result<()> {
        ensure!(op.input != op.out, "it cannot write its input");
        ensure!(op.norm.len() == op.streams * op.weights.cols, "the norm must cover {} streams", op.streams);
        self.expect(op.input, op.norm.len(), Wide)?;
        self.expect(op.out, op.streams * op.weights.rows, Wide)
    }

    pub(crate) fn check_ngram(&self, op: &Ngram) -> Result<()> {
        let (tokens, heads, rows) = (op.multipliers.len(), op.heads.len(), op.table.rows);
        ensure!(tokens > 1 && heads.is_multiple_of(tokens - 1), "{heads} heads cannot share hashes of {tokens} tokens");
        let within = op.heads.iter().all(|head| !head.is_empty() && head.end as usize <= rows);
        ensure!(within, "every head needs some of the table's {rows} rows");
        self.expect(op.out, op.width(), Operand)
    }

    pub(crate) fn check_ngram_gate(&self, op: &NgramGate) -> Result<()> {
        expect_streams(&op.key_norm, op.streams)?;
        ensure!(op.taps > 0 && op.dilation > 0, "the convolution cannot be empty");
        let (found, all) = ([op.query_norm.len(), op.conv_norm.len(), op.conv.len()], op.channels());
        ensure!(found == [all, all, all * op.taps], "norms and a convolution of {found:?} do not fit {all} channels");
        self.expect(op.input, all + op.width(), Wide)?;
        self.expect(op.out, all, Wide)
    }
}
