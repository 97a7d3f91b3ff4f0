//! Paged attention: GQA with RoPE, a sliding window, sinks, and an indexer for sparse attention.

use crate::operator::operands;
use crate::{
    Buf, CacheDtype, CacheKind, CacheSpec, Format, Noise, Op, Operator, PAGE_TOKENS, Result, Setting, Vector, ensure,
};

/// The self-test's sequences must outrun a sliding window, and an indexer's budget.
const SHRUNK_WINDOW: usize = 37;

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
}

impl Operator for Attention {
    fn name(&self) -> &'static str {
        if self.indexer.is_some() { "sparse-attention" } else { "attention" }
    }

    fn check(&self) -> Result<()> {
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
        Ok(())
    }

    operands! { |op|
        input: Read, F32, op.input_width();
        out: Write, Bf16, op.heads * op.head_dim;
    }

    fn vectors(&self) -> Vec<&Vector> {
        let norms = self.qk_norm.iter().flat_map(|(query, key)| [query, key]);
        let index_norms = self.indexer.iter().flat_map(|indexer| [&indexer.query_norm, &indexer.key_norm]);
        norms.chain(&self.sinks).chain(index_norms).collect()
    }

    fn caches(&self) -> Vec<CacheSpec> {
        let spec = |kind, dtype, width| CacheSpec { kind, dtype, width, tokens_per_entry: 1, window: self.window };
        let index = self.indexer.as_ref().map(|indexer| spec(CacheKind::IndexKey, CacheDtype::F32, indexer.dim));
        [spec(CacheKind::KeyValue, CacheDtype::Half, 2 * self.kv_width())].into_iter().chain(index).collect()
    }

    fn cache_read_bytes(&self) -> usize {
        match &self.indexer {
            // Beyond its budget, a longer context only gives the indexer more keys to score.
            Some(indexer) => indexer.dim * size_of::<f32>() / indexer.group,
            None => self.caches()[0].entry_bytes(),
        }
    }

    fn specialization(&self) -> Vec<usize> {
        let sizes = [self.heads, self.kv_heads, self.head_dim, self.frequencies.len()];
        let parts = [self.gated, self.qk_norm.is_some(), self.window.is_some(), self.sinks.is_some(), self.drafts];
        let indexer = self.indexer.iter().flat_map(|indexer| [indexer.heads, indexer.dim, indexer.group]);
        sizes.into_iter().chain(parts.map(usize::from)).chain(indexer).collect()
    }

    fn settings(&self) -> Vec<Setting> {
        vec![
            Setting::size("the number of heads", self.heads),
            Setting::size("the number of key heads", self.kv_heads),
            Setting::eps(self.eps),
            Setting::list("the rotary frequencies", self.frequencies.iter().copied()),
            Setting::number("the rotary scale", self.rotary_scale),
            Setting::number("the attention scale", self.scale),
            Setting::number("the sliding window", self.window.map_or(f32::INFINITY, |window| window as f32)),
            Setting::size("the indexer's group", self.indexer.as_ref().map_or(0, |indexer| indexer.group)),
            Setting::size("the indexer's budget", self.indexer.as_ref().map_or(0, |indexer| indexer.budget)),
        ]
    }

    fn tolerance(&self) -> f64 {
        // Queries, keys, values, probabilities and the output are rounded.
        1.5e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // Trained norms and scales suit trained inputs. On noise they make scores so flat that a wrong key goes unseen,
        // or so sharp that rounding a right one fails.
        let mut noise = Noise::new(2);
        let norms = self.qk_norm.iter_mut().flat_map(|(query, key)| [query, key]);
        let index_norms = self.indexer.iter_mut().flat_map(|indexer| [&mut indexer.query_norm, &mut indexer.key_norm]);
        for norm in norms.chain(index_norms) {
            *norm = noise.vector(norm.len(), 1.0, 0.2);
        }
        self.scale = 1.25 / (self.head_dim as f32).sqrt() / self.rotary_scale.powi(2).max(1.0);
        self.window = self.window.map(|window| window.min(SHRUNK_WINDOW));
        if let Some(indexer) = &mut self.indexer {
            indexer.budget = indexer.budget.min(SHRUNK_WINDOW.div_ceil(indexer.group));
        }
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![
            ("dim16-group1", Self { rotary_scale: 1.1, ..noise.attention([3, 3, 16, 16], false, false) }),
            ("dim16-group2-gated", noise.attention([4, 2, 16, 4], true, true)),
        ]
    }
}

impl Noise {
    /// `rotated` dimensions of each head turn.
    pub fn attention(
        &mut self,
        [heads, kv_heads, head_dim, rotated]: [usize; 4],
        gated: bool,
        norm: bool,
    ) -> Attention {
        Attention {
            input: Buf::UNSET,
            heads,
            kv_heads,
            head_dim,
            gated,
            qk_norm: norm.then(|| (self.vector(head_dim, 1.0, 0.2), self.vector(head_dim, 1.0, 0.2))),
            eps: 1e-6,
            frequencies: (0..rotated / 2).map(|j| 1e4f32.powf(-2.0 * j as f32 / rotated as f32)).collect(),
            rotary_scale: 1.0,
            scale: 1.25 / (head_dim as f32).sqrt(),
            window: None,
            sinks: None,
            drafts: false,
            indexer: None,
            out: Buf::UNSET,
        }
    }

    /// Fully rotated heads. Sinks range from those that outweigh every key to those that hardly count.
    pub fn windowed(&mut self, [heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>, sinks: bool) -> Op {
        let sinks = sinks.then(|| self.vector(heads, 3.0, 2.0));
        Op::Attention(Attention {
            window,
            sinks,
            ..self.attention([heads, kv_heads, head_dim, head_dim], false, false)
        })
    }

    pub fn sparse(&mut self, shape: [usize; 4], [heads, dim, group, budget]: [usize; 4]) -> Attention {
        let [query_norm, key_norm] = [(); 2].map(|()| self.vector(dim, 1.0, 0.3));
        let indexer = Some(Indexer { heads, dim, group, budget, query_norm, key_norm });
        Attention { indexer, ..self.attention(shape, true, true) }
    }
}
