//! Paged attention: GQA with RoPE, a sliding window, sinks, and an indexer for sparse attention.

use crate::{Buf, PAGE_TOKENS, Precision, Program, Result, Vector, ensure};

/// Causal grouped-query attention over the paged cache, from an f32 buffer to a bf16 one.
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
    /// is not drafting may only store its keys and values, and leave `out` undefined.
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

    pub(super) fn check(&self, program: &Program) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        ensure!(kv_heads > 0 && heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} key heads");
        ensure!(2 * self.frequencies.len() <= head_dim, "more rotated dimensions than a head's {head_dim}");
        let norms_fit = self.qk_norm.as_ref().is_none_or(|(q, k)| q.len() == head_dim && k.len() == head_dim);
        ensure!(norms_fit, "query and key norms must have {head_dim} values");
        ensure!(self.window != Some(0), "a window cannot be empty");
        ensure!(self.sinks.iter().all(|sinks| sinks.len() == heads), "there must be a sink for each of {heads} heads");
        if let Some(Indexer { heads, dim, group, budget, query_norm, key_norm }) = &self.indexer {
            ensure!(self.window.is_none() && !self.drafts, "sparse attention has no window and does not draft");
            ensure!(*heads > 0 && *budget > 0, "an indexer needs heads and a budget");
            ensure!(PAGE_TOKENS.is_multiple_of(*group), "groups of {group} tokens do not divide a page");
            let fits = *dim >= (2 * self.frequencies.len()).max(1) && [query_norm.len(), key_norm.len()] == [*dim; 2];
            ensure!(fits, "the indexer's norms and rotated dimensions must fit its heads of {dim}");
        }
        program.expect(self.input, self.input_width(), Precision::F32)?;
        program.expect(self.out, heads * head_dim, Precision::Bf16)
    }
}
