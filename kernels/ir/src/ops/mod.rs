//! The operations a model is written in. Each acts on every row (token) of a batch.

use std::sync::Arc;

use crate::{Buf, Join, KernelKey, Matrix, Mix, Ngram, NgramGate, StreamLinear};

/// A small weight, held in f32 whatever the checkpoint stores.
pub type Vector = Arc<[f32]>;

#[derive(Debug, Clone)]
#[expect(clippy::large_enum_variant, reason = "a program has a few hundred ops, and models write them as literals")]
pub enum Op {
    Embed(Embed),
    Norm(Norm),
    Linear(Linear),
    Feed(Feed),
    Attention(Attention),
    GatedDelta(GatedDelta),
    Moe(Moe),
    Sample(Sample),
    Carry(Carry),
    Join(Join),
    Mix(Mix),
    StreamLinear(StreamLinear),
    Ngram(Ngram),
    NgramGate(NgramGate),
}

/// `out = scale · table[token]`. `out` is wide.
#[derive(Debug, Clone)]
pub struct Embed {
    pub table: Matrix,
    pub scale: f32,
    pub out: Buf,
}

/// `out = weight · input / sqrt(mean(input²) + eps)`, from a wide buffer to an operand.
#[derive(Debug, Clone)]
pub struct Norm {
    pub input: Buf,
    pub weight: Vector,
    pub eps: f32,
    pub out: Buf,
}

/// The products of `weights` with `input`, laid end to end, plus `bias`; from an operand to a wide buffer.
#[derive(Debug, Clone)]
pub struct Linear {
    pub input: Buf,
    /// Parts may differ in format.
    pub weights: Vec<Matrix>,
    pub bias: Option<Vector>,
    pub out: Buf,
    /// With `Some(scale)`, `out += scale · result` instead of `out = result`.
    pub add: Option<f32>,
}

/// How an [`Mlp`] joins its gate g and its up value u.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Activation {
    /// `u · g · sigmoid(g)`
    #[default]
    Silu,
    /// `(u + 1) · g · sigmoid(alpha · g)`, after g is capped at `limit` and u is clamped to `±limit`.
    Clamped { alpha: f32, limit: f32 },
}

/// The weights of `down(activation(gate x, up x))`. The three may differ in format.
#[derive(Debug, Clone)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    /// Added to the products with `gate`, `up` and `down`.
    pub biases: Option<[Vector; 3]>,
    pub activation: Activation,
}

impl Mlp {
    /// With SiLU and no biases.
    pub fn new(gate: Matrix, up: Matrix, down: Matrix) -> Self {
        Self { gate, up, down, biases: None, activation: Activation::Silu }
    }

    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Packed bytes, without block scales.
    pub fn bytes(&self) -> usize {
        self.matrices().iter().map(|matrix| matrix.data.len()).sum()
    }

    /// Where each matrix starts when an expert is one run of bytes, and that run's length. It is whole pages, which is
    /// what can be pinned.
    pub fn run(&self) -> ([usize; 3], usize) {
        let [gate, up, down] = self.matrices().map(|matrix| matrix.data.len().next_multiple_of(256));
        ([0, gate, gate + up], (gate + up + down).next_multiple_of(4096))
    }
}

/// A dense feed-forward block: `out += scale · mlp(input)`, from an operand to a wide buffer.
#[derive(Debug, Clone)]
pub struct Feed {
    pub input: Buf,
    pub mlp: Mlp,
    pub scale: f32,
    pub out: Buf,
}

/// Causal grouped-query attention over the paged cache, from a wide buffer to an operand.
///
/// A row of `input` is all query heads, then all key heads, then all value heads. Queries and keys are normalized per
/// head if weights are given, then rotated; keys and values join the cache, which may hold them in 16 bits. Each
/// attention op of a program has its own part of every page.
#[derive(Debug, Clone)]
pub struct Attention {
    pub input: Buf,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Each query head is followed by `head_dim` gate values, and the result is multiplied by their sigmoid.
    pub gated: bool,
    /// RMS-norm weights for queries and for keys, `head_dim` each.
    pub qk_norm: Option<(Vector, Vector)>,
    pub eps: f32,
    /// With n frequencies, dimensions j and j + n turn by the f32 product `position · frequencies[j]`.
    pub frequencies: Vector,
    /// Multiplies the cosine and the sine.
    pub rotary_scale: f32,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees only this many, itself included.
    pub window: Option<usize>,
    /// For each head, one more logit in the softmax. It is not scaled, and has no value.
    pub sinks: Option<Vector>,
    /// It belongs to a draft head, whose entry for position 0 means nothing, so no later token sees that. A step that
    /// is not drafting may only file its keys and values, and leave `out` undefined.
    pub drafts: bool,
    /// Makes the op sparse. Such an op has no window and does not draft.
    pub indexer: Option<Indexer>,
    pub out: Buf,
}

/// Chooses the tokens that all heads of an [`Attention`] see: those of the `budget` best complete groups, the earlier
/// winning a tie, and those of the group that is not complete yet.
///
/// A row of the op's input ends with `heads` queries and one key. Queries are normalized and rotated as the op's own
/// are. A group's key is the mean of its tokens', normalized, and rotated to its first position. It scores the sum over
/// the queries of `max(query · key, 0)`. All of this is in f32, and keys lie in the op's part of the pages.
#[derive(Debug, Clone)]
pub struct Indexer {
    pub heads: usize,
    pub dim: usize,
    /// Tokens in a group, which divides a page.
    pub group: usize,
    pub budget: usize,
    pub query_norm: Vector,
    pub key_norm: Vector,
}

impl Indexer {
    /// The most tokens that one sees. Up to a sequence of this length, it sees them all.
    pub fn reach(&self) -> usize {
        (self.budget + 1) * self.group - 1
    }
}

impl Attention {
    /// Where the keys start in a row of `input`.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim * if self.gated { 2 } else { 1 }
    }

    /// The earliest position that a token at this one sees.
    pub fn first_seen(&self, position: usize) -> usize {
        let outside = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        outside.max(usize::from(self.drafts && position > 0))
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Where the indexer's queries start in a row of `input`.
    pub fn index_start(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The width of the indexer's key, or 0.
    pub fn index_dim(&self) -> usize {
        self.indexer.as_ref().map_or(0, |indexer| indexer.dim)
    }

    pub fn input_width(&self) -> usize {
        self.index_start() + self.indexer.as_ref().map_or(0, |indexer| (indexer.heads + 1) * indexer.dim)
    }
}

/// A Gated DeltaNet mixer between its projections, from a wide buffer to an operand.
///
/// A row of `input` is `q | k | v | z | b | a`. `q | k | v` pass a causal depthwise convolution and SiLU. Heads of q
/// and k are divided by `sqrt(Σx² + 1e-6)`, and q by `sqrt(key_dim)`. Value head j reads key head
/// [`Self::key_head`]. With `β = sigmoid(b)` and `g = decay · softplus(a + dt_bias)`, the f32 state
/// becomes `S = exp(g) S`, then `S += k (β (v − Sᵀk))ᵀ`. The result is `rms_norm(Sᵀq) · norm · silu(z)`. Each such op
/// of a program has its own part of every state slot.
#[derive(Debug, Clone)]
pub struct GatedDelta {
    pub input: Buf,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Value heads take the key heads in turn, as in GGUF files, instead of in runs.
    pub interleaved: bool,
    /// The result is multiplied by `sigmoid(z)` instead of `silu(z)`.
    pub sigmoid_gate: bool,
    pub taps: usize,
    /// `[channel][tap]`; the last tap weighs the current token.
    pub conv: Vector,
    /// `−exp(A_log)` for each value head.
    pub decay: Vector,
    pub dt_bias: Vector,
    pub norm: Vector,
    pub eps: f32,
    pub out: Buf,
}

impl GatedDelta {
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.interleaved { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }

    /// The width of `q | k | v`.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    pub fn input_width(&self) -> usize {
        self.channels() + self.value_width() + 2 * self.value_heads
    }
}

/// Routed experts: `out += scale · (Σ weightₑ · expertₑ(input) + shared)`, from an operand to a wide buffer.
///
/// The weights are the `top_k` largest of `softmax(router · input + router_bias)`, the lower index winning a tie. The
/// router's arithmetic must not depend on the shape of the batch.
#[derive(Debug, Clone)]
pub struct Moe {
    pub input: Buf,
    pub router: Matrix,
    pub router_bias: Option<Vector>,
    pub top_k: usize,
    /// Rescales the kept weights to sum to 1.
    pub normalize: bool,
    /// Alike in shapes, formats, activation and whether they have biases.
    pub experts: Vec<Mlp>,
    pub shared: Option<SharedExpert>,
    pub scale: f32,
    pub out: Buf,
}

/// `sigmoid(gate · x) · mlp(x)`, where `gate` has one row.
#[derive(Debug, Clone)]
pub struct SharedExpert {
    pub mlp: Mlp,
    pub gate: Matrix,
}

/// Answers the batch's picks from the logits `scale · head · input`. `input` is an operand.
#[derive(Debug, Clone)]
pub struct Sample {
    pub input: Buf,
    pub head: Matrix,
    pub scale: f32,
    /// Ids from here up are padding: they count in log-probabilities, but are never drawn or listed.
    pub vocabulary: usize,
}

/// Gives each row the `input` of the token before it, or zeros at position 0. `input` has either precision, and `out`
/// is wide. The last row's input is kept in a part of every state slot which all such ops of a program share.
#[derive(Debug, Clone)]
pub struct Carry {
    pub input: Buf,
    pub width: usize,
    pub out: Buf,
}

impl Op {
    /// Whether it keeps something in state slots.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::GatedDelta(_) | Self::Carry(_) | Self::Ngram(_) | Self::NgramGate(_))
    }

    /// Names the kernel that runs this op.
    pub fn key(&self) -> KernelKey {
        let (op, matrices): (_, Vec<&Matrix>) = match self {
            Self::Embed(op) => ("embed", vec![&op.table]),
            Self::Norm(_) => ("norm", vec![]),
            Self::Linear(op) => ("linear", op.weights.iter().collect()),
            Self::Feed(op) => ("feed", op.mlp.matrices().into()),
            Self::Attention(op) if op.indexer.is_some() => ("sparse-attention", vec![]),
            Self::Attention(_) => ("attention", vec![]),
            Self::GatedDelta(_) => ("gated-delta", vec![]),
            Self::Moe(op) => ("experts", op.experts.iter().take(1).flat_map(Mlp::matrices).collect()),
            Self::Sample(op) => ("sample", vec![&op.head]),
            Self::Carry(_) => ("carry", vec![]),
            Self::Join(_) => ("join", vec![]),
            Self::Mix(op) => ("mix", vec![&op.down, &op.up]),
            Self::StreamLinear(op) => ("stream-linear", vec![&op.weights]),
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
            Self::Feed(op) => op.mlp.matrices().into(),
            Self::Moe(op) => {
                let shared =
                    op.shared.iter().flat_map(|shared| shared.mlp.matrices().into_iter().chain([&shared.gate]));
                shared.chain([&op.router]).collect()
            }
            Self::Sample(op) => vec![&op.head],
            Self::Mix(op) => vec![&op.down, &op.up],
            Self::StreamLinear(op) => vec![&op.weights],
            Self::Norm(_) | Self::Attention(_) | Self::GatedDelta(_) | Self::Carry(_) => vec![],
            Self::Join(_) | Self::Ngram(_) | Self::NgramGate(_) => vec![],
        }
    }
}
