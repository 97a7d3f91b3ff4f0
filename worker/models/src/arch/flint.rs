//! Flint: Qwen3-MoE with attention sinks, sigmoid routing, a shared expert, and RoPE only in its sliding layers.

use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use super::qwen3_moe;
use crate::builder::{Style, decoder};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const FLINT: Architecture = Architecture {
    schema: Schema {
        model_type: "flint",
        title: "Flint",
        defaults: DEFAULTS,
        renames: &[(".self_attn.sinks", ".self_attn.softmax_offset")],
        gguf: GgufSchema::named("flint"),
        ..Schema::DEFAULT
    },
    gguf_keys: &[gguf::SIGMOID_MOE, gguf::SHARED_EXPERT, Mapping::Custom { read: read_gguf, write: write_gguf }],
    respell_config: qwen3_moe::respell_config,
    ..Architecture::new("FlintForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 513, "num_experts_per_tok": 6, "norm_topk_prob": true,
    "mlp_only_layers": [0, 1]
}"#;
const NO_ROPE: &str = "no_rope_layer_indices";
const ROPE_PATTERN: &str = "attention.rope_pattern";
const ONLY_SLIDING: &str = "exactly the sliding layers must have RoPE";

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only("softmax_type", &["learnable"])?;
    config.only("use_sliding_window", &[true])?;
    config.expect_neutral(&[("routed_scaling_factor", &[1.0]), ("router_expert_bias", &[0.0])])?;
    let full = Vec::from_iter((0..).zip(slides(config)?).filter(|(_, slides)| !slides).map(|(layer, _)| layer));
    if config.get::<Vec<usize>>(NO_ROPE)?.is_some_and(|listed| listed != full) {
        return Err(config.refuse(NO_ROPE, ONLY_SLIDING));
    }
    let plain = AttentionBlock::windowed(config, windows(config)?)?;
    let attention = AttentionBlock { qk_norm: QkNorms::PerHead, sinks: true, full_layers_rotate: false, ..plain };
    let shared_width = Some(config.size("shared_expert_intermediate_size", None)?);
    let moe = MoeBlock { shared_width, ..MoeBlock::sigmoid(config, "moe_intermediate_size")? };
    let has_experts = qwen3_moe::expert_layers(config)?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        if has_experts(layer.index) { moe.append(layer) } else { ffn::append_dense(layer) }
    })
}

fn windows(config: &Settings) -> Result<SlidingWindows> {
    let last = config.size("num_hidden_layers", None)? - 1;
    SlidingWindows::by_layer(config, SlidingWindows::size(config)?, |layer| {
        layer > 1 && layer % 4 != 1 && layer != last
    })
}

fn slides(config: &Settings) -> Result<Vec<bool>> {
    let windows = windows(config)?;
    Ok((0..config.size("num_hidden_layers", None)?).map(|layer| windows.of(layer).is_some()).collect())
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    let dense = reader.keys.get::<usize>("leading_dense_block_count")?.unwrap_or(0).min(reader.storage.layers);
    reader.config["mlp_only_layers"] = (0..dense).collect();
    reader.size("feed_forward_length", "intermediate_size", None)?;
    reader.sliding_window()?;
    let rotates = reader.keys.get::<Vec<bool>>(ROPE_PATTERN)?;
    if rotates.is_some() && rotates != reader.keys.get("attention.sliding_window_pattern")? {
        return Err(reader.keys.refuse(ROPE_PATTERN, ONLY_SLIDING));
    }
    Ok(())
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    let (config, is_dense) = (writer.config(), writer.blocks_with("mlp.down_proj.weight"));
    if !is_dense.is_sorted_by_key(|dense| !dense) {
        return inexpressible("a dense layer after one with experts");
    }
    let shared = config.size("shared_expert_intermediate_size", None)? / config.size("moe_intermediate_size", None)?;
    writer.keys.set("leading_dense_block_count", is_dense.iter().filter(|&&dense| dense).count());
    writer.keys.set("expert_shared_count", shared);
    writer.keys.set("expert_weights_scale", 1f32);
    writer.keys.set(ROPE_PATTERN, slides(config)?);
    writer.window_pattern(&windows(config)?)
}
