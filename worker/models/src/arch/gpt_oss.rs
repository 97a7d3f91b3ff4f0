//! gpt-oss: attention with sinks and a window in every other layer, and biased experts with a clamped activation.

use spillway_checkpoint::{Checkpoint, ExpertStorage, GgufSchema, Result, Schema, Settings};
use spillway_ir::Activation;

use crate::builder::{Style, decoder};
use crate::gguf::{self, EXPERT_WIDTH, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const GPT_OSS: Architecture = Architecture {
    schema: Schema {
        model_type: "gpt_oss",
        title: "gpt-oss",
        defaults: DEFAULTS,
        renames: &[(".mlp.gate.", ".mlp.router.")],
        experts: ExpertStorage::Interleaved,
        gguf: GgufSchema { tensors: &[gguf::POST_ATTENTION_NORM], ..GgufSchema::named("gpt-oss") },
        ..Schema::DEFAULT
    },
    own_settings: &[("swiglu_alpha", &[]), ("swiglu_limit", &[0.0])],
    gguf_keys: &[Mapping::Custom { read: read_gguf, write: write_gguf }],
    ..Architecture::new("GptOssForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "attention_bias": true, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5, "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
}"#;
/// llama.cpp has no keys for the activation's constants.
const PUBLISHED_ACTIVATION: [f32; 2] = [1.702, 7.0];

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = SlidingWindows::by_layer(config, SlidingWindows::size(config)?, slides)?;
    let attention = AttentionBlock { sinks: true, ..AttentionBlock::windowed(config, windows)? };
    let [alpha, limit] = activation(config)?;
    let activation = Activation::Clamped { alpha, limit };
    let moe = MoeBlock { biased: true, activation, ..MoeBlock::read(config, "intermediate_size")? };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

fn slides(layer: usize) -> bool {
    layer.is_multiple_of(2)
}

pub(super) fn activation(config: &Settings) -> Result<[f32; 2]> {
    let [alpha, limit] = PUBLISHED_ACTIVATION.map(|value| Some(value.into()));
    Ok([config.positive("swiglu_alpha", alpha)? as f32, config.positive("swiglu_limit", limit)? as f32])
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    // Older converters left this out, although the model was trained without rounding the ends of YaRN's ramp.
    if let Some(truncate) = reader.config["rope_parameters"].get_mut("truncate") {
        *truncate = reader.keys.get("rope.scaling.yarn_truncate")?.unwrap_or(false).into();
    }
    reader.moe(EXPERT_WIDTH, "intermediate_size")?;
    reader.sliding_window()
}

pub(super) fn expect_published_activation(config: &Settings) -> WriteResult {
    if activation(config)? != PUBLISHED_ACTIVATION {
        return inexpressible("a swiglu_alpha other than 1.702, or a swiglu_limit other than 7");
    }
    Ok(())
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    expect_published_activation(writer.config())?;
    writer.moe(EXPERT_WIDTH)?;
    // The key is required, and a window that spans the context is none.
    writer.keys.set_any("attention.sliding_window", writer.window().is_none().then_some(1_u32 << 24));
    writer.sliding_window(slides, true)
}
