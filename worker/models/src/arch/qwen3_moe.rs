//! Qwen3-MoE: Qwen3 with experts in some or all layers.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, FtwSchema, GgufSchema, Result, Schema, Settings};

use crate::builder::{Style, decoder};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model, gguf};

pub const QWEN3_MOE: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_moe",
        title: "Qwen3-MoE",
        gguf: GgufSchema::named("qwen3moe"),
        ftw: Some(FtwSchema::DEFAULT),
        ..Schema::DEFAULT
    },
    gguf_keys: &[gguf::MOE, gguf::DENSE_LAYERS],
    respell_config,
    ..Architecture::new("Qwen3MoeForCausalLM", build)
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = SlidingWindows::everywhere(config, SlidingWindows::switched_size(config)?)?;
    let attention = AttentionBlock { qk_norm: QkNorms::PerHead, ..AttentionBlock::windowed(config, windows)? };
    let moe = MoeBlock::with_routing(config, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    let has_experts = expert_layers(config)?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        if has_experts(layer.index) { moe.append(layer) } else { ffn::append_dense(layer) }
    })
}

/// Tells whether a layer has experts rather than a dense FFN.
pub fn expert_layers(config: &Settings) -> Result<impl Fn(usize) -> bool> {
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step", Some(1))?;
    Ok(move |index: usize| (index + 1).is_multiple_of(step) && !dense_layers.contains(&index))
}

pub fn respell_config(_: &Model, config: &mut Map<String, Value>) {
    if let Some(count) = config.shift_remove("num_local_experts") {
        config.insert("num_experts".into(), count);
    }
}
