//! The lightning indexer of DeepSeek Sparse Attention (DSA).

use super::latent_attention::SHRUNK_BUDGET;
use crate::operator::operands;
use crate::{
    Buf, CacheDtype, CacheKind, CacheSpec, Format, Noise, Operator, PairedRope, Result, Setting, Vector, ensure,
};

/// Chooses the `budget` tokens that score best for each row, the earlier winning a tie. All buffers are f32.
///
/// A token's key passes a LayerNorm. It and the queries turn their first dimensions, and it scores the sum over the
/// heads of `weight · max(query · key, 0)`. A back end may round queries and keys to bf16.
#[derive(Debug, Clone)]
pub struct TokenIndexer {
    pub queries: Buf,
    /// The key, and then a weight for each head.
    pub keys: Buf,
    pub heads: usize,
    /// The LayerNorm's.
    pub weight: Vector,
    pub bias: Vector,
    pub eps: f32,
    pub rope: PairedRope,
    pub budget: usize,
    /// The chosen positions, rising. A row with no more tokens than the budget gets 0 to `budget − 1`.
    pub out: Buf,
}

impl TokenIndexer {
    /// The width of a key and of a query.
    pub fn dim(&self) -> usize {
        self.weight.len()
    }
}

impl Operator for TokenIndexer {
    fn name(&self) -> &'static str {
        "token-indexer"
    }

    fn check(&self) -> Result<()> {
        ensure!(self.bias.len() == self.dim(), "the norm's bias must have {} values", self.dim());
        ensure!(self.rope.dims() <= self.dim(), "more rotated dimensions than a key's {}", self.dim());
        Ok(())
    }

    operands! { |op|
        queries: Read, F32, op.heads * op.dim();
        keys: Read, F32, op.dim() + op.heads;
        out: Write, F32, op.budget;
    }

    fn vectors(&self) -> Vec<&Vector> {
        vec![&self.weight, &self.bias]
    }

    fn caches(&self) -> Vec<CacheSpec> {
        let (kind, dtype) = (CacheKind::IndexKey, CacheDtype::Half);
        vec![CacheSpec { kind, dtype, width: self.dim(), tokens_per_entry: 1, window: None }]
    }

    fn specialization(&self) -> Vec<usize> {
        vec![self.heads, self.rope.dims(), self.rope.interleaved.into()]
    }

    fn settings(&self) -> Vec<Setting> {
        let own = [Setting::size("the indexer's budget", self.budget), Setting::eps(self.eps)];
        own.into_iter().chain(self.rope.settings()).collect()
    }

    fn tolerance(&self) -> f64 {
        // Positions are exact, and a probe leaves no choice to rounding.
        1e-6
    }

    fn shrink(&mut self, _: usize) -> Result<()> {
        // A trained bias may outweigh the noise, and leave all keys alike.
        let mut noise = Noise::new(2);
        (self.weight, self.bias) = (noise.vector(self.dim(), 1.0, 0.2), noise.vector(self.dim(), 0.0, 0.2));
        self.budget = self.budget.min(SHRUNK_BUDGET);
        Ok(())
    }

    fn examples(noise: &mut Noise, _: Format) -> Vec<(&'static str, Self)> {
        vec![
            ("odd", noise.token_indexer([7, 22, 6], 11, false)),
            ("dim32", noise.token_indexer([16, 32, 16], 70, true)),
        ]
    }
}

impl Noise {
    pub fn token_indexer(
        &mut self,
        [heads, dim, rotated]: [usize; 3],
        budget: usize,
        interleaved: bool,
    ) -> TokenIndexer {
        TokenIndexer {
            queries: Buf::UNSET,
            keys: Buf::UNSET,
            heads,
            weight: self.vector(dim, 1.0, 0.2),
            bias: self.vector(dim, 0.0, 0.2),
            eps: 1e-2,
            rope: PairedRope::seeded(rotated, interleaved),
            budget,
            out: Buf::UNSET,
        }
    }
}
