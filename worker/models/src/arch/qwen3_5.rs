//! Qwen3.5 and Qwen3.6, dense and MoE: Gated DeltaNet, with gated attention every few layers.

use spillway_checkpoint::{Checkpoint, ExpertStorage, FtwSchema, GgufSchema, Q4nxSchema, Result, Schema, Settings};
use spillway_ir::OutputGate;

use super::qwen3_moe;
use crate::builder::{Layer, Style, decoder, layer_types};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::gated_delta::GatedDeltaBlock;
use crate::layers::mtp;
use crate::layers::rope::Rotation;
use crate::{Architecture, Model, gguf};

pub const QWEN3_5: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_5",
        title: "Qwen3.5",
        defaults: DEFAULTS,
        zero_centered_norms: true,
        gated_attention: true,
        gguf: GGUF,
        ftw: Some(FtwSchema { legacy_norm_offset: true, ..FtwSchema::DEFAULT }),
        q4nx: Some(Q4NX),
        ..Schema::DEFAULT
    },
    add_mtp: Some(|model, head| add_mtp(model, head, ffn::append_dense)),
    rotation: Rotation::Partial,
    multimodal: true,
    mrope: true,
    gguf_keys: &[gguf::DENSE_FFN, gguf::GATED_DELTA],
    ..Architecture::new("Qwen3_5ForCausalLM", |checkpoint| build(checkpoint, ffn::append_dense))
};

pub const QWEN3_5_MOE: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3_5_moe",
        title: "Qwen3.5-MoE",
        experts: ExpertStorage::FusedUnlessQuantized,
        gguf: GgufSchema { name: "qwen35moe", ..GGUF },
        q4nx: None,
        ..QWEN3_5.schema
    },
    class: "Qwen3_5MoeForCausalLM",
    build: |checkpoint| moe(checkpoint.config()).and_then(|moe| build(checkpoint, |layer| moe.append(layer))),
    add_mtp: Some(|model, head| moe(head.config()).and_then(|moe| add_mtp(model, head, |layer| moe.append(layer)))),
    gguf_keys: &[gguf::MOE, gguf::SHARED_EXPERT, gguf::GATED_DELTA],
    respell_config: qwen3_moe::respell_config,
    ..QWEN3_5
};

const DEFAULTS: &str = r#"{
    "head_dim": 256, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4
}"#;

const GGUF: GgufSchema =
    GgufSchema { tensors: &[gguf::POST_ATTENTION_NORM], interleaved_value_heads: true, ..GgufSchema::named("qwen35") };

const Q4NX: Q4nxSchema = Q4nxSchema {
    endings: &[
        ("linear_attn.in_proj_qkv.weight", "linear_attn.qkv_proj.weight"),
        ("linear_attn.in_proj_z.weight", "self_attn.gate_proj.weight"),
        ("linear_attn.in_proj_a.weight", "linear_attn.ssm_alpha_proj.weight"),
        ("linear_attn.in_proj_b.weight", "linear_attn.ssm_beta_proj.weight"),
        ("linear_attn.out_proj.weight", "linear_attn.ssm_out_proj.weight"),
        ("linear_attn.conv1d.weight", "linear_attn.ssm_conv1d.weight"),
        ("linear_attn.norm.weight", "linear_attn.ssm_norm.weight"),
        ("linear_attn.A_log", "linear_attn.ssm_a"),
        ("linear_attn.dt_bias", "linear_attn.ssm_dt.bias"),
    ],
    copied: &["in_proj_a.weight", "in_proj_b.weight"],
    // The shape is that of the 0.8B.
    is_q8: |name, shape| {
        name.ends_with("linear_attn.out_proj.weight") || name.ends_with("mlp.up_proj.weight") && shape == [3584, 1024]
    },
    pre_tokenizer: "qwen35",
};

/// `ffn` appends a layer's FFN block.
pub fn build(checkpoint: &Checkpoint, ffn: impl Fn(&mut Layer<'_>) -> Result<()>) -> Result<Model> {
    let config = checkpoint.config();
    let attention = attention(config)?;
    let delta = GatedDeltaBlock::read(config, &["silu", "swish"])?;
    let attends = attending_layers(config, &[FULL_ATTENTION])?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        if attends(layer.index) {
            attention.append(layer)?
        } else {
            delta.append(layer)?
        }
        ffn(layer)
    })
}

/// The head's one layer has attention, and the model's kind of FFN.
pub fn add_mtp(model: &mut Model, head: &Checkpoint, ffn: impl Fn(&mut Layer<'_>) -> Result<()>) -> Result<()> {
    let attention = attention(head.config())?;
    mtp::append(model, head, Style::default(), |layer| {
        attention.append(layer)?;
        ffn(layer)
    })
}

pub fn moe(config: &Settings) -> Result<MoeBlock> {
    let shared_width = Some(config.size("shared_expert_intermediate_size", None)?);
    Ok(MoeBlock { shared_width, ..MoeBlock::read(config, "moe_intermediate_size")? })
}

fn attention(config: &Settings) -> Result<AttentionBlock> {
    config.only("attn_output_gate", &[true])?;
    Ok(AttentionBlock {
        output_gate: Some(OutputGate::Interleaved),
        qk_norm: QkNorms::PerHead,
        ..AttentionBlock::read(config)?
    })
}

/// Tells whether a layer has attention, which `layer_types` calls by any of `names`, rather than Gated DeltaNet.
pub fn attending_layers(config: &Settings, names: &[&str]) -> Result<impl Fn(usize) -> bool> {
    const LINEAR: &str = "linear_attention";
    let types = layer_types(config, &[names, &[LINEAR]].concat())?;
    let interval = config.size("full_attention_interval", Some(4))?;
    Ok(move |index: usize| types.as_ref().map_or((index + 1).is_multiple_of(interval), |types| types[index] != LINEAR))
}
