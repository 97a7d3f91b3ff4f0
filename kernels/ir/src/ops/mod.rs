//! The ops that a model is written in, one to a file. Each acts on every row (token) of a batch.
//!
//! With hyper-connections, the hidden state is several residual streams, laid end to end in one f32 buffer. A stream
//! norm is an RMSNorm of each stream on its own, with a weight that covers all streams.

mod attention;
mod embed;
mod ffn;
mod gated_delta;
mod hyper_linear;
mod hyper_post;
mod hyper_pre;
mod linear;
mod moe;
mod ngram;
mod ngram_gate;
mod norm;
mod sample;
mod token_shift;

use std::sync::Arc;

pub use self::attention::{Attention, Indexer};
pub use self::embed::Embed;
pub use self::ffn::{Activation, Ffn, Mlp};
pub use self::gated_delta::GatedDelta;
pub use self::hyper_linear::HyperLinear;
pub use self::hyper_post::HyperPost;
pub use self::hyper_pre::HyperPre;
pub use self::linear::Linear;
pub use self::moe::{Moe, SharedExpert};
pub use self::ngram::Ngram;
pub use self::ngram_gate::NgramGate;
pub use self::norm::Norm;
pub use self::sample::Sample;
pub use self::token_shift::TokenShift;
use crate::{KernelKey, Matrix, Program, Result, ensure};

/// A small weight, held in f32 whatever the checkpoint stores.
pub type Vector = Arc<[f32]>;

#[derive(Debug, Clone)]
#[expect(clippy::large_enum_variant, reason = "a program has a few hundred ops, and models write them as literals")]
pub enum Op {
    Embed(Embed),
    Norm(Norm),
    Linear(Linear),
    Ffn(Ffn),
    Attention(Attention),
    GatedDelta(GatedDelta),
    Moe(Moe),
    Sample(Sample),
    TokenShift(TokenShift),
    HyperPost(HyperPost),
    HyperPre(HyperPre),
    HyperLinear(HyperLinear),
    Ngram(Ngram),
    NgramGate(NgramGate),
}

impl Op {
    /// Whether it keeps something in state slots.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::GatedDelta(_) | Self::TokenShift(_) | Self::Ngram(_) | Self::NgramGate(_))
    }

    /// Names the kernel that runs this op.
    pub fn key(&self) -> KernelKey {
        let (op, matrices): (_, Vec<&Matrix>) = match self {
            Self::Embed(op) => ("embed", vec![&op.table]),
            Self::Norm(_) => ("norm", vec![]),
            Self::Linear(op) => ("linear", op.weights.iter().collect()),
            Self::Ffn(op) => ("feed", op.mlp.matrices().into()),
            Self::Attention(op) if op.indexer.is_some() => ("sparse-attention", vec![]),
            Self::Attention(_) => ("attention", vec![]),
            Self::GatedDelta(_) => ("gated-delta", vec![]),
            Self::Moe(op) => ("experts", op.experts.iter().take(1).flat_map(Mlp::matrices).collect()),
            Self::Sample(op) => ("sample", vec![&op.head]),
            Self::TokenShift(_) => ("carry", vec![]),
            Self::HyperPost(_) => ("join", vec![]),
            Self::HyperPre(op) => ("mix", vec![&op.down, &op.up]),
            Self::HyperLinear(op) => ("stream-linear", vec![&op.weights]),
            Self::Ngram(op) => ("ngram", vec![&op.table]),
            Self::NgramGate(_) => ("ngram-gate", vec![]),
        };
        let mut formats: Vec<&str> = matrices.iter().map(|matrix| matrix.format.name()).collect();
        formats.sort_unstable();
        formats.dedup();
        KernelKey { op, format: if formats.is_empty() { "f32".into() } else { formats.join("+") } }
    }

    /// Every matrix but those of routed experts and an n-gram table.
    pub fn dense_matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Linear(op) => op.weights.iter().collect(),
            Self::Ffn(op) => op.mlp.matrices().into(),
            Self::Moe(op) => {
                let shared =
                    op.shared.iter().flat_map(|shared| shared.mlp.matrices().into_iter().chain([&shared.gate]));
                shared.chain([&op.router]).collect()
            }
            Self::Sample(op) => vec![&op.head],
            Self::HyperPre(op) => vec![&op.down, &op.up],
            Self::HyperLinear(op) => vec![&op.weights],
            Self::Norm(_) | Self::Attention(_) | Self::GatedDelta(_) | Self::TokenShift(_) => vec![],
            Self::HyperPost(_) | Self::Ngram(_) | Self::NgramGate(_) => vec![],
        }
    }

    /// Checks the op's shapes against each other and against its buffers.
    pub(crate) fn check(&self, program: &Program) -> Result<()> {
        match self {
            Self::Embed(op) => op.check(program),
            Self::Norm(op) => op.check(program),
            Self::Linear(op) => op.check(program),
            Self::Ffn(op) => op.check(program),
            Self::Attention(op) => op.check(program),
            Self::GatedDelta(op) => op.check(program),
            Self::Moe(op) => op.check(program),
            Self::Sample(op) => op.check(program),
            Self::TokenShift(op) => op.check(program),
            Self::HyperPost(op) => op.check(program),
            Self::HyperPre(op) => op.check(program),
            Self::HyperLinear(op) => op.check(program),
            Self::Ngram(op) => op.check(program),
            Self::NgramGate(op) => op.check(program),
        }
    }
}

fn expect_streams(norm: &Vector, streams: usize) -> Result<()> {
    ensure!(streams > 0 && norm.len().is_multiple_of(streams), "{} values are not {streams} streams", norm.len());
    Ok(())
}
