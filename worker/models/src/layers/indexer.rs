//! The indexer that makes an attention block sparse.

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Indexer, PAGE_TOKENS, QkNorm};

use crate::builder::{Layer, expect_multiple};
use crate::layers::rope::Rope;

const GROUP: &str = "indexer_compress_ratio";
const BLOCK: &str = "index_block_size";
/// A probe of the kernels has to outrun two blocks.
const MAX_BLOCK: usize = 2 * PAGE_TOKENS;

fn head_dim(config: &Settings, key: &str, rope: &Rope) -> Result<usize> {
    let (dim, rotated) = (config.size(key, None)?, 2 * rope.frequencies.len());
    if dim < rotated {
        return Err(config.refuse(key, format_args!("it must hold the {rotated} rotated dimensions")));
    }
    Ok(dim)
}

pub struct IndexerBlock {
    heads: usize,
    dim: usize,
    group: usize,
    budget: usize,
    by_head: bool,
}

impl IndexerBlock {
    pub fn read(config: &Settings, rope: &Rope) -> Result<Self> {
        config.only("indexer_kv_heads", &[1])?;
        let (heads, dim) = (config.size("indexer_n_heads", None)?, head_dim(config, "indexer_head_dim", rope)?);
        let (group, tokens) = (config.size(GROUP, None)?, config.size("indexer_budget", None)?);
        expect_multiple(config, ("indexer_budget", tokens), (GROUP, group))?;
        if !PAGE_TOKENS.is_multiple_of(group) {
            return Err(config.refuse(GROUP, format_args!("it must divide a page of {PAGE_TOKENS} tokens")));
        }
        Ok(Self { heads, dim, group, budget: tokens.min(rope.max_context).div_ceil(group), by_head: false })
    }

    /// MiniMax's, which chooses blocks of tokens for each of the key `heads`.
    pub fn by_head(config: &Settings, rope: &Rope, heads: usize) -> Result<Self> {
        config.only("index_n_heads", &[heads])?;
        config.only("index_local_blocks", &[1])?;
        let (dim, group) = (head_dim(config, "index_head_dim", rope)?, config.size(BLOCK, None)?);
        if !PAGE_TOKENS.is_multiple_of(group) && !group.is_multiple_of(PAGE_TOKENS) || group > MAX_BLOCK {
            let why = format!("it must divide a page of {PAGE_TOKENS} tokens, or be whole pages up to {MAX_BLOCK}");
            return Err(config.refuse(BLOCK, why));
        }
        let budget = config.size("index_topk_blocks", None)? - 1;
        if budget == 0 {
            return Err(config.refuse("index_topk_blocks", "it must leave a choice beside a token's own block"));
        }
        Ok(Self { heads, dim, group, budget: budget.min(rope.max_context.div_ceil(group)), by_head: true })
    }

    /// Its projections, as modules and rows. GGUF files store the queries' and the key's apart.
    pub fn parts(&self, layer: &Layer<'_>) -> Vec<(&'static str, usize)> {
        let queries = self.heads * self.dim;
        if self.by_head {
            return vec![("self_attn.index_q_proj", queries), ("self_attn.index_k_proj", self.dim)];
        }
        if layer.checkpoint.contains(&layer.name("self_attn.indexer.q_proj.weight")) {
            return vec![("self_attn.indexer.q_proj", queries), ("self_attn.indexer.k_proj", self.dim)];
        }
        vec![("self_attn.indexer.index_qk_proj", queries + self.dim)]
    }

    pub fn op(&self, layer: &Layer<'_>) -> Result<Indexer> {
        let Self { heads, dim, group, budget, by_head } = *self;
        let norm = |side: &str| {
            let module = if by_head { format!("index_{side}_norm") } else { format!("indexer.{side}_layernorm") };
            layer.norm_weight(&layer.name(&format!("self_attn.{module}.weight")), dim)
        };
        Ok(Indexer { heads, dim, group, budget, by_head, norm: QkNorm::per_head(norm("q")?, norm("k")?, layer.eps) })
    }
}
