//! Multi-head latent attention (MLA) in its absorbed form, over a cache of latents.

use crate::operator::operands;
use crate::{Buf, CacheDtype, CacheKind, CacheSpec, Format, Noise, Operator, Result, Rope, Setting, Vector, ensure};

/// The self-test's sequences must outrun a selection.
pub(super) const SHRUNK_BUDGET: usize = 37;
/// No kernel is compiled for the number of heads. These leave a tile partial, and end a token partway through one.
const SHRUNK_HEADS: usize = 20;

/// RoPE, with the layout of the dimensions that turn together.
#[derive(Debug, Clone)]
pub struct PairedRope {
    pub rope: Rope,
    /// Dimensions 2j and 2j + 1 are a pair, as in GPT-J. Otherwise the layout is NeoX's.
    pub interleaved: bool,
}

impl PairedRope {
    /// How many dimensions turn.
    pub fn dims(&self) -> usize {
        2 * self.rope.frequencies.len()
    }

    /// The two dimensions that turn by the frequency of this index.
    #[inline(always)]
    pub fn pair(&self, index: usize) -> [usize; 2] {
        if self.interleaved { [2 * index, 2 * index + 1] } else { [index, index + self.rope.frequencies.len()] }
    }

    pub(super) fn settings(&self) -> [Setting; 3] {
        [
            Setting::list("the rotary frequencies", self.rope.frequencies.iter().copied()),
            Setting::number("the rotary scale", self.rope.scale),
            Setting::number("the interleaving of rotary pairs", self.interleaved),
        ]
    }

    pub(super) fn seeded(dims: usize, interleaved: bool) -> Self {
        let frequencies = (0..dims / 2).map(|j| 1e4f32.powf(-2.0 * j as f32 / dims as f32)).collect();
        Self { rope: Rope { frequencies, scale: 1.0 }, interleaved }
    }
}

/// Causal attention in which all heads share one cache entry a token: its normalized latent, and its rotary key.
///
/// A head scores `absorbed · latent + rotary query · rotary key`, and its result is the weighted sum of the latents. A
/// [`HeadLinear`](crate::HeadLinear) on either side stands in for expanding latents to keys and values.
#[derive(Debug, Clone)]
pub struct LatentAttention {
    /// Bf16: each head's query in the space of the latents.
    pub absorbed: Buf,
    /// F32: heads of `query_dim`, each of which ends with its rotary query.
    pub queries: Buf,
    /// F32: the latent before its norm, and then the rotary key.
    pub latents: Buf,
    /// F32: the `budget` positions that a [`TokenIndexer`](crate::TokenIndexer) chose. A row sees only those, or the
    /// first `position + 1` of them if that is fewer. A position beyond the row's own stands for that.
    pub selection: Option<Buf>,
    pub budget: usize,
    pub heads: usize,
    pub query_dim: usize,
    /// The weight of the latent's RMSNorm.
    pub norm: Vector,
    pub eps: f32,
    pub rope: PairedRope,
    /// Multiplies the scores.
    pub scale: f32,
    /// As [`Attention::drafts`](crate::Attention::drafts). Such an op has no selection.
    pub drafts: bool,
    pub out: Buf,
}

impl LatentAttention {
    /// The width of a latent.
    pub fn rank(&self) -> usize {
        self.norm.len()
    }

    /// The values that a token adds to the cache.
    pub fn entry_width(&self) -> usize {
        self.rank() + self.rope.dims()
    }

    /// The positions that the token at `position` sees, given its row of any selection.
    pub fn seen(&self, position: usize, selection: Option<&[f32]>) -> Vec<usize> {
        match selection {
            Some(chosen) => chosen.iter().take(position + 1).map(|&at| position.min(at as usize)).collect(),
            None => (usize::from(self.drafts && position > 0)..=position).collect(),
        }
    }
}

impl Operator for LatentAttention {
    fn name(&self) -> &'static str {
        "latent-attention"
    }

    fn check(&self) -> Result<()> {
        ensure!(self.rope.dims() <= self.query_dim, "more rotated dimensions than a query's {}", self.query_dim);
        ensure!(self.selection.is_none() || !self.drafts, "sparse attention does not draft");
        Ok(())
    }

    operands! { |op|
        absorbed: Read, Bf16, op.heads * op.rank();
        queries: Read, F32, op.heads * op.query_dim;
        latents: Read, F32, op.entry_width();
        selection: Read, F32, op.budget;
        out: Write, Bf16, op.heads * op.rank();
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.norm]
    }

    fn caches(&self) -> Vec<CacheSpec> {
        let (kind, dtype) = (CacheKind::Latent, CacheDtype::Half);
        vec![CacheSpec { kind, dtype, width: self.entry_width(), tokens_per_entry: 1, window: None }]
    }

    fn cache_read_bytes(&self) -> usize {
        // Beyond its budget, a longer context only gives the indexer more keys to score.
        if self.selection.is_some() { 0 } else { self.caches()[0].entry_bytes() }
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.heads, self.rope.interleaved.into(), self.drafts.into()]
    }

    fn settings(&self) -> Vec<Setting> {
        let own = [
            Setting::size("the number of heads", self.heads),
            Setting::eps(self.eps),
            Setting::number("the attention scale", self.scale),
        ];
        own.into_iter().chain(self.rope.settings()).collect()
    }

    fn tolerance(&self) -> f64 {
        // Queries, latents, probabilities and the output are rounded.
        1.5e-2
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // As in `Attention`, trained norms and scales do not suit noise.
        self.norm = Noise::new(2).vector(self.rank(), 1.0, 0.2);
        self.scale = 1.25 / (self.entry_width() as f32).sqrt() / self.rope.rope.scale.powi(2).max(1.0);
        self.budget = self.budget.min(SHRUNK_BUDGET);
        self.heads = self.heads.min(SHRUNK_HEADS);
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        let mut odd = noise.latent_attention([3, 22, 6], None);
        (odd.rope.rope.scale, odd.rope.interleaved) = (1.1, false);
        vec![("odd", odd), ("rank64", noise.latent_attention([5, 64, 64], None))]
    }
}

impl Noise {
    /// With a `budget`, it has a selection.
    pub fn latent_attention(&mut self, [heads, rank, rotated]: [usize; 3], budget: Option<usize>) -> LatentAttention {
        LatentAttention {
            absorbed: Buf::UNSET,
            queries: Buf::UNSET,
            latents: Buf::UNSET,
            selection: budget.map(|_| Buf::UNSET),
            budget: budget.unwrap_or(0),
            heads,
            query_dim: rotated + 10,
            norm: self.vector(rank, 1.0, 0.2),
            eps: 1e-2,
            rope: PairedRope::seeded(rotated, true),
            scale: 1.25 / ((rank + rotated) as f32).sqrt(),
            drafts: false,
            out: Buf::UNSET,
        }
    }
}
