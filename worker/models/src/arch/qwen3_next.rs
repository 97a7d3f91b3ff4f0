//! Qwen3-Next and Qwen3-Coder-Next: Qwen3.5-MoE's layers, with Gated DeltaNet's projections fused by key head.

use spillway_checkpoint::{Checkpoint, Fusion, GgufSchema, Result, Schema, Settings};

use super::{qwen3_5, qwen3_moe};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::rope::Rotation;
use crate::{Architecture, Model, gguf};

pub const QWEN3_NEXT: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_next",
        title: "Qwen3-Next",
        defaults: DEFAULTS,
        zero_centered_norms: true,
        gated_attention: true,
        fusions,
        // Only the first files have `ssm_in`. Later ones have its two members. No file reorders the value heads.
        gguf: GgufSchema {
            tensors: &[gguf::POST_ATTENTION_NORM, (QKVZ, &["ssm_in"]), (BA, &["ssm_ba"])],
            fused: &[BA],
            ..GgufSchema::named("qwen3next")
        },
        ..Schema::DEFAULT
    },
    add_mtp: Some(add_mtp),
    rotation: Rotation::Partial,
    gguf_keys: &[gguf::MOE, gguf::SHARED_EXPERT, gguf::DENSE_LAYERS, gguf::GATED_DELTA],
    respell_config: qwen3_moe::respell_config,
    ..Architecture::new("Qwen3NextForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    "num_experts_per_tok": 10, "norm_topk_prob": true
}"#;
const QKVZ: &str = "linear_attn.in_proj_qkvz";
const BA: &str = "linear_attn.in_proj_ba";

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let (moe, has_experts) = (moe(checkpoint.config())?, qwen3_moe::expert_layers(checkpoint.config())?);
    qwen3_5::build(
        checkpoint,
        |layer| if has_experts(layer.index) { moe.append(layer) } else { ffn::append_dense(layer) },
    )
}

fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let moe = moe(head.config())?;
    qwen3_5::add_mtp(model, head, |layer| moe.append(layer))
}

fn moe(config: &Settings) -> Result<MoeBlock> {
    let shared_width = Some(config.size("shared_expert_intermediate_size", None)?);
    let routed = MoeBlock::with_routing(config, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    Ok(MoeBlock { shared_width, ..routed })
}

/// Each key head has its query and its key, and then the rows of its own value heads.
fn fusions(config: &Settings) -> Result<Vec<Fusion>> {
    const QKV: &str = "linear_attn.in_proj_qkv";
    let size = |key| config.size(key, None);
    let (groups, key) = (size("linear_num_key_heads")?, size("linear_key_head_dim")?);
    let heads = size("linear_num_value_heads")? / groups;
    let values = heads * size("linear_value_head_dim")?;
    let large = vec![(QKV, key), (QKV, key), (QKV, values), ("linear_attn.in_proj_z", values)];
    let small = vec![("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)];
    Ok(vec![Fusion { name: QKVZ, parts: large, groups }, Fusion { name: BA, parts: small, groups }])
}
