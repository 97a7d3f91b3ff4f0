//! GLM-4.5 to 4.7, and Air: some dense layers, and then sigmoid-routed experts beside a shared one.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use crate::builder::{Style, decoder};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::mtp;
use crate::layers::rope::Rotation;
use crate::{Architecture, Model};

pub const GLM4_MOE: Architecture = Architecture {
    schema: Schema {
        model_type: "glm4_moe",
        title: "GLM-4.5",
        defaults: DEFAULTS,
        renames: &[(".mlp.shared_expert.", ".mlp.shared_experts.")],
        mtp_as_layer: true,
        gguf: GgufSchema { tensors: &[gguf::POST_ATTENTION_NORM], ..GgufSchema::named("glm4moe") },
        ..Schema::DEFAULT
    },
    add_mtp: Some(add_mtp),
    rotation: Rotation::Partial,
    gguf_keys: &[
        gguf::SIGMOID_MOE,
        Mapping::Factor("expert_weights_scale", "routed_scaling_factor"),
        Mapping::Size("expert_shared_count", "n_shared_experts"),
        Mapping::Custom { read: read_gguf, write: write_gguf },
    ],
    respell_config,
    ..Architecture::new("Glm4MoeForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_experts_per_tok": 8,
    "n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": true
}"#;
const DENSE_LAYERS: &str = "first_k_dense_replace";

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let (attention, moe, dense_layers) = (attention(config)?, moe(config)?, dense_layers(config)?);
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        if layer.index < dense_layers { ffn::append_dense(layer) } else { moe.append(layer) }
    })
}

fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let (attention, moe) = (attention(head.config())?, moe(head.config())?);
    mtp::append(model, head, Style::default(), |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

fn attention(config: &Settings) -> Result<AttentionBlock> {
    let qk_norm = if config.flag("use_qk_norm")? { QkNorms::PerHead } else { QkNorms::None };
    Ok(AttentionBlock { biased_out: false, qk_norm, ..AttentionBlock::in_every_layer(config)? })
}

fn moe(config: &Settings) -> Result<MoeBlock> {
    let routed = MoeBlock::selection_biased(config, "moe_intermediate_size")?;
    Ok(MoeBlock { shared_width: Some(routed.width * config.size("n_shared_experts", None)?), ..routed })
}

fn dense_layers(config: &Settings) -> Result<usize> {
    Ok(config.get(DENSE_LAYERS)?.unwrap_or(0))
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    reader.config[DENSE_LAYERS] = reader.keys.get::<usize>("leading_dense_block_count")?.unwrap_or(0).into();
    reader.config["attention_bias"] =
        (reader.any_layer_has("attn_q.bias") || reader.any_layer_has("attn_qkv.bias")).into();
    reader.config["use_qk_norm"] = reader.any_layer_has("attn_q_norm.weight").into();
    reader.size("feed_forward_length", "intermediate_size", None).map(drop)
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    writer.keys.set("leading_dense_block_count", dense_layers(writer.config())?);
    ["expert_group_count", "expert_group_used_count"].into_iter().for_each(|key| writer.keys.set(key, 1u32));
    Ok(())
}

pub fn respell_config(_: &Model, config: &mut Map<String, Value>) {
    if let Some(count) = config.shift_remove("num_local_experts") {
        config.insert("n_routed_experts".into(), count);
    }
}
