//! Softmax attention with grouped queries (GQA).

use spillway_checkpoint::{Result, Settings};
use spillway_ir::{Attention, KvHeads, Op, OutputGate, QkNorm};

use crate::builder::{Layer, expect_multiple, layer_types};
use crate::layers::indexer::IndexerBlock;
use crate::layers::rope::Rope;
use crate::layers::sliding_window::SlidingWindows;

pub const FULL_ATTENTION: &str = "full_attention";

/// The RMSNorms of queries and keys.
#[derive(Clone, Copy, PartialEq)]
pub enum QkNorms {
    None,
    PerHead,
    /// The same, and one without weights of each value head.
    WithValues,
    AcrossHeads,
    /// Of each head, without weights. Queries are then multiplied by this.
    Unweighted(f32),
}

pub struct AttentionBlock {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Whether the query, key and value projections have biases.
    pub biased_in: bool,
    pub biased_out: bool,
    /// Interleaved gates come from `q_proj`, and those apart from `gate_proj`.
    pub output_gate: Option<OutputGate>,
    /// Whether `k_proj` stands in for `v_proj`.
    pub keys_are_values: bool,
    pub qk_norm: QkNorms,
    pub sinks: bool,
    pub scale: f32,
    pub rope: Rope,
    /// Whether layers without a window have RoPE too. Otherwise they have no positions (NoPE).
    pub full_layers_rotate: bool,
    pub windows: SlidingWindows,
    pub indexer: Option<IndexerBlock>,
}

impl AttentionBlock {
    /// Plain attention, for a model that has it in every layer.
    pub fn in_every_layer(config: &Settings) -> Result<Self> {
        layer_types(config, &[FULL_ATTENTION])?;
        Self::read(config)
    }

    /// For an architecture that has sliding windows.
    pub fn windowed(config: &Settings, windows: SlidingWindows) -> Result<Self> {
        let heads = config.size("num_attention_heads", None)?;
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        expect_multiple(config, ("num_attention_heads", heads), ("num_key_value_heads", kv_heads))?;
        let head_dim = config.size("head_dim", Some(config.size("hidden_size", None)? / heads))?;
        let rope = Rope::read(config, head_dim)?;
        let (biased, scale) = (config.flag("attention_bias")?, (head_dim as f64).powf(-0.5) as f32);
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            biased_in: biased,
            biased_out: biased,
            output_gate: None,
            keys_are_values: false,
            qk_norm: QkNorms::None,
            sinks: false,
            scale,
            rope,
            full_layers_rotate: true,
            windows,
            indexer: None,
        })
    }

    /// For an architecture without sliding windows.
    pub fn read(config: &Settings) -> Result<Self> {
        let block = Self::windowed(config, SlidingWindows::default())?;
        SlidingWindows::refuse(config, block.rope.max_context)?;
        Ok(block)
    }

    fn qk_norm(&self, layer: &Layer<'_>) -> Result<Option<QkNorm>> {
        let (across_heads, values) = (self.qk_norm == QkNorms::AcrossHeads, self.qk_norm == QkNorms::WithValues);
        let stored = |leaf, heads: usize| {
            layer.norm_weight(&layer.name(leaf), self.head_dim * if across_heads { heads } else { 1 })
        };
        let [query, key] = match self.qk_norm {
            QkNorms::None => return Ok(None),
            QkNorms::Unweighted(factor) => [factor, 1.0].map(|weight| vec![weight; self.head_dim].into()),
            _ => [stored("self_attn.q_norm.weight", self.heads)?, stored("self_attn.k_norm.weight", self.kv_heads)?],
        };
        Ok(Some(QkNorm { query, key, eps: layer.eps, across_heads, values }))
    }

    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let Self { heads, kv_heads, head_dim, output_gate, keys_are_values, scale, .. } = *self;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let mut parts = match output_gate {
            None => vec![("self_attn.q_proj", queries)],
            Some(OutputGate::Interleaved) => vec![("self_attn.q_proj", 2 * queries)],
            Some(OutputGate::Apart) => vec![("self_attn.q_proj", queries), ("self_attn.gate_proj", queries)],
        };
        parts.push(("self_attn.k_proj", keys));
        parts.extend((!keys_are_values).then_some(("self_attn.v_proj", keys)));
        parts.extend(self.indexer.iter().flat_map(|indexer| indexer.parts(layer)));
        let input = layer.project_in(&parts, self.biased_in)?;
        let qk_norm = self.qk_norm(layer)?;
        let rope = match self.full_layers_rotate || self.windows.of(layer.index).is_some() {
            true => spillway_ir::Rope { frequencies: self.rope.frequencies.clone(), scale: self.rope.scale },
            // Turning by no angle takes the same kernels as the other layers.
            false => spillway_ir::Rope { frequencies: vec![0.0; self.rope.frequencies.len()].into(), scale: 1.0 },
        };
        let out = layer.bf16_buffer(heads * head_dim);
        layer.push(Op::Attention(Attention {
            kv_dtype: spillway_ir::CacheDtype::Half,
            input,
            heads,
            keys_are_values,
            qk_norm,
            rope,
            images: Default::default(),
            temperature: self.rope.temperature,
            kv: KvHeads { heads: kv_heads, key_dim: head_dim, value_dim: head_dim },
            output_gate,
            scale,
            window: self.windows.of(layer.index).filter(|&window| window < self.rope.max_context),
            sinks: self.sinks.then(|| layer.vector("self_attn.sinks", &[heads])).transpose()?,
            drafts: false,
            indexer: self.indexer.as_ref().map(|indexer| indexer.op(layer)).transpose()?,
            out,
        }));
        layer.project_out("self_attn.o_proj", self.biased_out, out)
    }
}
