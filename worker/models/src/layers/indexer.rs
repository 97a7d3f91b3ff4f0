//! The indexer that makes an attention block sparse.

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Indexer, PAGE_TOKENS, QkNorm};

use crate::builder::{Layer, expect_multiple};
use crate::layers::rope::Rope;

const GROUP: &str = "indexer_compress_ratio";

pub struct IndexerBlock {
    heads: usize,
    dim: usize,
    group: usize,
    budget: usize,
}

impl IndexerBlock {
    pub fn read(config: &Settings, rope: &Rope) -> Result<Self> {
        config.only("indexer_kv_heads", &[1])?;
        let (heads, dim) = (config.size("indexer_n_heads", None)?, config.size("indexer_head_dim", None)?);
        let (group, tokens) = (config.size(GROUP, None)?, config.size("indexer_budget", None)?);
        expect_multiple(config, ("indexer_budget", tokens), (GROUP, group))?;
        if !PAGE_TOKENS.is_multiple_of(group) {
            return Err(config.refuse(GROUP, format_args!("it must divide a page of {PAGE_TOKENS} tokens")));
        }
        let rotated = 2 * rope.frequencies.len();
        if dim < rotated {
            return Err(
                config.refuse("indexer_head_dim", format_args!("it must hold the {rotated} rotated dimensions"))
            );
        }
        Ok(Self { heads, dim, group, budget: tokens.min(rope.max_context).div_ceil(group) })
    }

    /// Its projections, as modules and rows. GGUF files store the queries' and the key's apart.
    pub fn parts(&self, layer: &Layer<'_>) -> Vec<(&'static str, usize)> {
        let queries = self.heads * self.dim;
        if layer.checkpoint.contains(&layer.name("self_attn.indexer.q_proj.weight")) {
            return vec![("self_attn.indexer.q_proj", queries), ("self_attn.indexer.k_proj", self.dim)];
        }
        vec![("self_attn.indexer.index_qk_proj", queries + self.dim)]
    }

    pub fn op(&self, layer: &Layer<'_>) -> Result<Indexer> {
        let Self { heads, dim, group, budget } = *self;
        let norm =
            |side: &str| layer.norm_weight(&layer.name(&format!("self_attn.indexer.{side}_layernorm.weight")), dim);
        Ok(Indexer { heads, dim, group, budget, norm: QkNorm::per_head(norm("q")?, norm("k")?, layer.eps) })
    }
}
