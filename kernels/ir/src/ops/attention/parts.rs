//! The parts that an [`Attention`](crate::Attention) is composed of.

use crate::{Noise, PAGE_TOKENS, Result, Vector, ensure};

/// An RMSNorm of the queries and of the keys.
#[derive(Debug, Clone)]
pub struct QkNorm {
    pub query: Vector,
    pub key: Vector,
    pub eps: f32,
    /// One norm spans all query heads, and one all key heads. Otherwise each head has its own, with the same weights.
    pub across_heads: bool,
    /// Each value head is normalized too, without weights.
    pub values: bool,
}

impl QkNorm {
    pub fn per_head(query: Vector, key: Vector, eps: f32) -> Self {
        Self { query, key, eps, across_heads: false, values: false }
    }

    pub(super) fn check(&self, dim: usize, heads: [usize; 2]) -> Result<()> {
        let wanted = heads.map(|heads| if self.across_heads { heads * dim } else { dim });
        ensure!([self.query.len(), self.key.len()] == wanted, "query and key norms must have {wanted:?} values");
        Ok(())
    }

    pub(super) fn seeded(noise: &mut Noise, dim: usize, deviation: f32, eps: f32) -> Self {
        Self::per_head(noise.vector(dim, 1.0, deviation), noise.vector(dim, 1.0, deviation), eps)
    }
}

/// Where the logits of an attention's output gates lie in its input. Each output is multiplied by the sigmoid of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputGate {
    /// Each query head is followed by its own.
    Interleaved,
    /// They follow the last query head.
    Apart,
}

/// Llama 4's attention temperature: a query at position p is multiplied by `1 + beta · ln(1 + floor(p / period))`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Temperature {
    pub beta: f32,
    pub period: usize,
}

impl Temperature {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

/// Rotary position embedding (RoPE) in the NeoX layout. With no frequencies, nothing turns.
#[derive(Debug, Clone)]
pub struct Rope {
    /// With n frequencies, dimensions j and j + n turn by the f32 product `position · frequencies[j]`, at the
    /// [RoPE position](crate::Batch::rope_axes) of the token.
    pub frequencies: Vector,
    /// Multiplies the cosine and the sine.
    pub scale: f32,
}

impl Rope {
    pub(super) fn check(&self, dim: usize) -> Result<()> {
        ensure!(2 * self.frequencies.len() <= dim, "more rotated dimensions than a head's {dim}");
        Ok(())
    }
}

/// How attention treats the tokens of [images](crate::Sequence::images). By default they are like text.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ImageAttention {
    /// M-RoPE: for each frequency, which of [time, row and column](crate::Sequence::rope_axes) it follows. Without
    /// any, all follow time.
    pub axes: Vec<u8>,
    /// A token also sees the later ones of its image, as far as the step has them.
    pub bidirectional: bool,
}

impl ImageAttention {
    /// The position that turns a pair of dimensions.
    #[inline(always)]
    pub fn position(&self, pair: usize, axes: [usize; 3]) -> usize {
        axes[self.axes.get(pair).map_or(0, |&axis| axis.into())]
    }

    pub(super) fn check(&self, rope: &Rope) -> Result<()> {
        let fits = self.axes.len() == rope.frequencies.len() && self.axes.iter().all(|&axis| axis < 3);
        ensure!(fits || self.axes.is_empty(), "each of {} frequencies needs an axis", rope.frequencies.len());
        Ok(())
    }
}

/// The cache write: the keys and values that each token adds to the paged cache, which may hold them in 16 bits.
#[derive(Debug, Clone, Copy)]
pub struct KvHeads {
    pub heads: usize,
    /// The size of a key head, and so of a query head.
    pub key_dim: usize,
    /// The size of a value head, and so of an output head.
    pub value_dim: usize,
}

impl KvHeads {
    pub fn key_width(self) -> usize {
        self.heads * self.key_dim
    }

    /// That of a token's keys and values together.
    pub fn width(self) -> usize {
        self.heads * (self.key_dim + self.value_dim)
    }
}

/// Chooses the tokens that all heads of an attention op see: those of the `budget` best complete groups, the earlier
/// winning a tie, and those of the group that is not complete yet.
///
/// A row of the op's input ends with `heads` queries and one key. Queries are normalized and rotated as the op's own
/// are. A group's key is the mean of its tokens', normalized, and rotated to its first position. It scores the sum over
/// the queries of `max(query · key, 0)`. All of this is in f32, and keys lie in the op's part of the pages.
#[derive(Debug, Clone)]
pub struct Indexer {
    pub heads: usize,
    pub dim: usize,
    /// Tokens in a group, which divides a page. Those `by_head` may also be whole pages.
    pub group: usize,
    pub budget: usize,
    /// MiniMax's form. Each key head has one query, and a choice of its own. Every token's key is normalized and
    /// rotated, and a group scores the largest `query · key`. A token sees its own group even if it completes that.
    pub by_head: bool,
    pub norm: QkNorm,
}

impl Indexer {
    /// The most tokens that one sees. Up to a sequence of this length, it sees them all.
    pub fn reach(&self) -> usize {
        (self.budget + 1) * self.group - usize::from(!self.by_head)
    }

    /// The groups that compete for the budget of a token at this position.
    pub fn rivals(&self, position: usize) -> usize {
        (position + usize::from(!self.by_head)) / self.group
    }

    /// The choices that are made for each token.
    pub fn choices(&self) -> usize {
        if self.by_head { self.heads } else { 1 }
    }

    /// The tokens of a group that lie in one page.
    pub fn run(&self) -> usize {
        self.group.min(PAGE_TOKENS)
    }

    pub(super) fn check(&self, rope: &Rope) -> Result<()> {
        ensure!(self.heads > 0 && self.dim > 0 && self.budget > 0, "an indexer needs heads and a budget");
        let fits = PAGE_TOKENS.is_multiple_of(self.group) || self.by_head && self.group.is_multiple_of(PAGE_TOKENS);
        ensure!(self.group > 0 && fits, "groups of {} tokens do not divide a page", self.group);
        ensure!(!self.norm.across_heads && !self.norm.values, "an indexer's norm is of single queries and keys");
        self.norm.check(self.dim, [1, 1])?;
        rope.check(self.dim)
    }
}
