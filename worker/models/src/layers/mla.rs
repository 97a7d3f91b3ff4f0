//! Multi-head latent attention (MLA), absorbed, and the token indexer that makes it sparse (DSA).

use spillway_checkpoint::{LatentShape, Result, Settings};
use spillway_ir::{Buf, HeadLinear, LatentAttention, Matrix, Norm, Op, PairedRope, TokenIndexer};

use crate::builder::Layer;
use crate::layers::rope::{Rope, Scaling};

/// That of the norms of latents and of the indexer's keys, whatever `rms_norm_eps` is.
const EPS: f32 = 1e-6;
pub const QUERY_RANK: &str = "q_lora_rank";
pub const MSCALE_ALL_DIM: &str = "mscale_all_dim";

pub struct MlaBlock {
    pub shape: LatentShape,
    /// The width of the queries' latent, if they have one.
    pub query_rank: Option<usize>,
    pub rope: Rope,
    pub interleaved: bool,
    /// The weight of YaRN's sharpening of all dimensions, where the model has that.
    pub mscale_all_dim: Option<f64>,
    scale: f32,
    pub indexer: Option<TokenIndexerBlock>,
}

pub struct TokenIndexerBlock {
    pub heads: usize,
    pub dim: usize,
    pub budget: usize,
    interleaved: bool,
}

/// How a layer of a model with an indexer finds the tokens that it attends to.
#[derive(Clone, Copy, PartialEq)]
pub enum Indexing {
    Own,
    /// It takes the selection of the last layer that made one.
    Shared,
    /// It attends to all, as a draft head does.
    Dense,
}

impl MlaBlock {
    pub fn read(config: &Settings) -> Result<Self> {
        config.only("attention_bias", &[false])?;
        let size = |key| config.size(key, None);
        let (heads, rank) = (size("num_attention_heads")?, size("kv_lora_rank")?);
        let shape = LatentShape { heads, rank, key_dim: size("qk_nope_head_dim")?, value_dim: size("v_head_dim")? };
        let rotated = size("qk_rope_head_dim")?;
        if !rotated.is_multiple_of(2) {
            return Err(config.refuse("qk_rope_head_dim", "rotated dimensions must form pairs"));
        }
        let rope = Rope::read(config, rotated)?;
        let factor = match rope.scaling {
            Scaling::Yarn { factor, .. } | Scaling::Linear { factor } => Some(factor),
            _ => None,
        };
        let scaling = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
        let mscale_all_dim = match scaling.filter(|_| factor.is_some()) {
            Some(scaling) if scaling.get::<f64>(MSCALE_ALL_DIM)?.is_some_and(|weight| weight != 0.0) => {
                Some(scaling.positive(MSCALE_ALL_DIM, None)?)
            }
            _ => None,
        };
        let sharpening = 1.0 + 0.1 * mscale_all_dim.unwrap_or(0.0) * factor.unwrap_or(1.0).max(1.0).ln();
        Ok(Self {
            shape,
            query_rank: config.value(QUERY_RANK).map(|_| size(QUERY_RANK)).transpose()?,
            rope,
            interleaved: config.flag("rope_interleave")?,
            mscale_all_dim,
            scale: (sharpening.powi(2) / ((shape.key_dim + rotated) as f64).sqrt()) as f32,
            indexer: None,
        })
    }

    /// `interleaved` is the layout of the indexer's rotary pairs.
    pub fn with_indexer(config: &Settings, interleaved: bool) -> Result<Self> {
        config.only("rope_interleave", &[true])?;
        config.size(QUERY_RANK, None)?;
        let block = Self::read(config)?;
        let (heads, dim) = (config.size("index_n_heads", None)?, config.size("index_head_dim", None)?);
        if dim < block.rotated() {
            let why = format_args!("it must hold the {} rotated dimensions", block.rotated());
            return Err(config.refuse("index_head_dim", why));
        }
        let budget = config.size("index_topk", None)?.min(block.rope.max_context);
        Ok(Self { indexer: Some(TokenIndexerBlock { heads, dim, budget, interleaved }), ..block })
    }

    /// The width of the rotary part of a key.
    pub fn rotated(&self) -> usize {
        2 * self.rope.frequencies.len()
    }

    fn paired_rope(&self, interleaved: bool) -> PairedRope {
        let rope = spillway_ir::Rope { frequencies: self.rope.frequencies.clone(), scale: self.rope.scale };
        PairedRope { rope, interleaved }
    }

    pub fn append(&self, layer: &mut Layer<'_>, indexing: Indexing) -> Result<()> {
        let LatentShape { heads, rank, key_dim, .. } = self.shape;
        let (input, query_dim) = (layer.open_mixer()?, key_dim + self.rotated());
        let (query_input, module) = match self.query_rank {
            Some(width) => {
                let (low, out) =
                    (layer.project(input, &[("self_attn.q_a_proj", width)], false)?, layer.bf16_buffer(width));
                let weight = layer.vector("self_attn.q_a_layernorm.weight", &[width])?;
                layer.push(Op::Norm(Norm { input: low, weight, eps: EPS, out }));
                (out, "self_attn.q_b_proj")
            }
            None => (input, "self_attn.q_proj"),
        };
        let selection = self.selection(layer, indexing, [query_input, input])?;
        let latents = layer.project(input, &[("self_attn.kv_a_proj_with_mqa", rank + self.rotated())], false)?;
        let queries = layer.project(query_input, &[(module, heads * query_dim)], false)?;
        let [to_latents, to_values] = layer.checkpoint.latent_projections(&layer.name("self_attn"), self.shape)?;
        let absorbed = self.by_head(layer, queries, to_latents);
        let out = layer.bf16_buffer(heads * rank);
        layer.push(Op::LatentAttention(LatentAttention {
            absorbed,
            queries,
            latents,
            selection,
            budget: selection.map_or(0, |buf| layer.program.buffers[buf.0].width),
            heads,
            query_dim,
            norm: layer.vector("self_attn.kv_a_layernorm.weight", &[rank])?,
            eps: EPS,
            rope: self.paired_rope(self.interleaved),
            scale: self.scale,
            drafts: false,
            out,
        }));
        let values = self.by_head(layer, out, to_values);
        layer.project_out("self_attn.o_proj", false, values)
    }

    fn by_head(&self, layer: &mut Layer<'_>, input: Buf, weights: Matrix) -> Buf {
        let (buffer, heads, out) = (layer.program.buffers[input.0], self.shape.heads, layer.bf16_buffer(weights.rows));
        let (precision, stride) = (buffer.precision, buffer.width / heads);
        layer.push(Op::HeadLinear(HeadLinear { input, precision, heads, stride, weights, out }));
        out
    }

    /// `inputs` are those of the indexer's queries and of its key.
    fn selection(&self, layer: &mut Layer<'_>, indexing: Indexing, inputs: [Buf; 2]) -> Result<Option<Buf>> {
        let Some(indexer) = &self.indexer else { return Ok(None) };
        let before = layer.program.ops.len();
        if indexing == Indexing::Own || layer.checkpoint.contains(&layer.name("self_attn.indexer.k_norm.weight")) {
            self.append_indexer(layer, indexer, inputs)?;
        }
        // An indexer that a layer stores and does not use is still checked, and converted.
        if indexing != Indexing::Own {
            layer.program.ops.truncate(before);
        }
        let made = |op: &Op| if let Op::TokenIndexer(op) = op { Some(op.out) } else { None };
        Ok(layer.program.ops.iter().rev().find_map(made).filter(|_| indexing != Indexing::Dense))
    }

    fn append_indexer(&self, layer: &mut Layer<'_>, block: &TokenIndexerBlock, inputs: [Buf; 2]) -> Result<()> {
        let TokenIndexerBlock { heads, dim, budget, interleaved } = *block;
        let queries = layer.project(inputs[0], &[("self_attn.indexer.wq_b", heads * dim)], false)?;
        let parts = [("self_attn.indexer.wk", dim), ("self_attn.indexer.weights_proj", heads)];
        let (keys, out) = (layer.project(inputs[1], &parts, false)?, layer.f32_buffer(budget));
        let [weight, bias] =
            ["weight", "bias"].map(|leaf| layer.vector(&format!("self_attn.indexer.k_norm.{leaf}"), &[dim]));
        let (weight, bias, rope) = (weight?, bias?, self.paired_rope(interleaved));
        layer.push(Op::TokenIndexer(TokenIndexer { queries, keys, heads, weight, bias, eps: EPS, rope, budget, out }));
        Ok(())
    }
}
