//! MiniMax-M2: Mixtral with sigmoid routing, partial RoPE, and one norm across all query heads and one across all keys.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use crate::builder::{Style, decoder};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn::MoeBlock;
use crate::layers::rope::Rotation;
use crate::{Architecture, Model, gguf};

pub const MINIMAX_M2: Architecture = Architecture {
    schema: Schema {
        model_type: "minimax_m2",
        title: "MiniMax-M2",
        defaults: DEFAULTS,
        derive,
        renames: &[
            (".mlp.", ".block_sparse_moe."),
            (".gate.e_score_correction_bias", ".e_score_correction_bias"),
            (".gate_proj.", ".w1."),
            (".up_proj.", ".w3."),
            (".down_proj.", ".w2."),
        ],
        gguf: GgufSchema::named("minimax-m2"),
        ..Schema::DEFAULT
    },
    rotation: Rotation::Partial,
    gguf_keys: &[gguf::NORMALIZED_SIGMOID_MOE],
    respell_config,
    ..Architecture::new("MiniMaxM2ForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6, "num_experts_per_tok": 8, "norm_topk_prob": true
}"#;
const ROTATED: &str = "rotary_dim";
const SHARE: &str = "partial_rotary_factor";

fn derive(config: Settings) -> Result<Settings> {
    if config.value(ROTATED).is_none() || config.value(SHARE).is_some() {
        return Ok(config);
    }
    let share = config.size(ROTATED, None)? as f64 / config.size("head_dim", None)? as f64;
    Ok(config.with(SHARE, share))
}

/// Its configs announce MTP modules, but no checkpoint has them.
fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    ["use_qk_norm", "use_routing_bias", "norm_topk_prob"].into_iter().try_for_each(|key| config.only(key, &[true]))?;
    config.only("attention_bias", &[false])?;
    config.only("qk_norm_type", &["per_layer"])?;
    config.expect_neutral(&[
        ("attn_type_list", &[1.0]),
        ("shared_intermediate_size", &[0.0]),
        ("routed_scaling_factor", &[1.0]),
    ])?;
    let attention = AttentionBlock { qk_norm: QkNorms::AcrossHeads, ..AttentionBlock::in_every_layer(config)? };
    let moe = MoeBlock::selection_biased(config, "intermediate_size")?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

pub(super) fn respell_config(model: &Model, config: &mut Map<String, Value>) {
    config.insert(ROTATED.into(), (2 * model.rope.frequencies.len()).into());
    config.insert("scoring_func".into(), "sigmoid".into());
}
