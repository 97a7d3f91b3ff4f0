//! Muse-Glimmer: a dense model with sandwich norms, gated attention, RoPE only in its sliding layers, and capped logits.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};
use spillway_ir::{Op, OutputGate};

use crate::builder::{SOFTCAP, Style, decoder, logit_softcap};
use crate::gguf::{self, Mapping, WriteResult, Writer, inexpressible};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn;
use crate::layers::sandwich::PostNorms;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const MUSE_GLIMMER: Architecture = Architecture {
    schema: Schema {
        model_type: "muse_glimmer",
        title: "Muse-Glimmer",
        defaults: DEFAULTS,
        zero_centered_norms: true,
        plain_norms: &["norm", "q_norm", "k_norm"],
        gguf: GgufSchema {
            tensors: &[("post_attention_layernorm", &["post_attention_norm"]), ("self_attn.gate_proj", &["attn_gate"])],
            permuted_qk: true,
            ..GgufSchema::named("muse-glimmer")
        },
        ..Schema::DEFAULT
    },
    own_settings: &[(SOFTCAP, &[0.0]), (LOGIT_SCALE, &[1.0]), (QUERY_SCALE, &[1.0]), (ROPE_BY_LAYER, &[])],
    multimodal: true,
    gguf_keys: &[
        gguf::DENSE_FFN,
        gguf::LOGIT_SOFTCAP,
        Mapping::Factor("logit_scale", LOGIT_SCALE),
        Mapping::Custom { read: |reader| reader.sliding_window(), write: write_gguf },
    ],
    respell_config,
    // transformers has no class for the language model with its head.
    ..Architecture::new("MuseGlimmerTextModel", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": 2048,
    "final_logit_softcapping": 20, "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404
}"#;
const LOGIT_SCALE: &str = "output_multiplier";
const QUERY_SCALE: &str = "qk_scale_factor";
const ROPE_BY_LAYER: &str = "layer_rope_theta";
/// GGUF has no key for `post_norm_eps`.
const PUBLISHED_EPS: f32 = 1e-8;

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only("attention_bias", &[false])?;
    let plain = AttentionBlock::windowed(config, windows(config)?)?;
    expect_rope_in_windows(checkpoint, &plain)?;
    let qk_norm = QkNorms::Unweighted(query_scale(checkpoint, plain.head_dim)?);
    let attention =
        AttentionBlock { qk_norm, output_gate: Some(OutputGate::Apart), full_layers_rotate: false, ..plain };
    let style = Style {
        normed_embedding: true,
        logit_scale: config.positive(LOGIT_SCALE, Some(1.0))? as f32,
        logit_softcap: logit_softcap(config)?,
        ..Style::default()
    };
    let post_norms = PostNorms { eps: post_norm_eps(config)? };
    decoder(checkpoint, style, &attention.rope, |layer| {
        post_norms.append_layer(layer, &attention, 1.0, |layer, input| {
            layer.push(Op::Ffn(ffn::dense(layer, input)?));
            Ok(layer.result())
        })
    })
}

fn post_norm_eps(config: &Settings) -> Result<f32> {
    Ok(config.positive("post_norm_eps", Some(PUBLISHED_EPS.into()))? as f32)
}

/// By default every fourth layer has full attention and no RoPE, counting back from the last.
fn usual_pattern(config: &Settings) -> Result<Vec<bool>> {
    Ok((0..config.size("num_hidden_layers", None)?).rev().map(|from_last| from_last % 4 != 0).collect())
}

fn windows(config: &Settings) -> Result<SlidingWindows> {
    let usual = usual_pattern(config)?;
    SlidingWindows::by_layer(config, Some(config.size("sliding_window", None)?), |layer| usual[layer])
}

fn rope_by_layer(pattern: &[bool], theta: f64) -> Vec<f64> {
    pattern.iter().map(|&slides| if slides { theta } else { 0.0 }).collect()
}

/// In GGUF that is so by definition.
fn expect_rope_in_windows(checkpoint: &Checkpoint, attention: &AttentionBlock) -> Result<()> {
    let (config, theta) = (checkpoint.config(), attention.rope.theta);
    let given = config.get(ROPE_BY_LAYER)?.unwrap_or(rope_by_layer(&usual_pattern(config)?, theta));
    if checkpoint.gguf_metadata().is_none() && given != rope_by_layer(attention.windows.pattern(), theta) {
        return Err(config.refuse(ROPE_BY_LAYER, "it must be rope_theta in sliding layers, and 0 in the others"));
    }
    Ok(())
}

fn norm_name(layer: usize, side: &str) -> String {
    format!("layers.{layer}.self_attn.{side}_norm.weight")
}

/// GGUF holds it as every weight of the queries' norms, beside norms of the keys that are all ones.
fn query_scale(checkpoint: &Checkpoint, head_dim: usize) -> Result<f32> {
    let config = checkpoint.config();
    if checkpoint.gguf_metadata().is_none() {
        return Ok(config.positive(QUERY_SCALE, None)? as f32);
    }
    let mut scale = 1.0;
    for side in ["q", "k"] {
        let first = checkpoint.constant(&norm_name(0, side), head_dim)?[0];
        for layer in 0..config.size("num_hidden_layers", None)? {
            let weights = checkpoint.constant(&norm_name(layer, side), head_dim)?;
            if !first.is_finite() || weights.iter().any(|&weight| weight != first) {
                let why = format_args!("blk.{layer}.attn_{side}_norm.weight must hold the same number throughout");
                return Err(config.refuse("model_type", why));
            }
        }
        scale *= first;
    }
    Ok(scale)
}

/// The query norm's weights, which all layers share.
fn query_weights(model: &Model) -> &[f32] {
    let norm =
        model.whole.ops.iter().find_map(|op| if let Op::Attention(op) = op { op.qk_norm.as_ref() } else { None });
    norm.map_or(&[], |norm| &norm.query)
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    if post_norm_eps(writer.config())? != PUBLISHED_EPS {
        return inexpressible("a post_norm_eps other than 1e-8");
    }
    let query = query_weights(writer.model);
    for layer in 0..writer.model.layers() {
        writer.constants.push((norm_name(layer, "q"), query.into()));
        writer.constants.push((norm_name(layer, "k"), vec![1.0; query.len()]));
    }
    writer.window_pattern(&windows(writer.config())?)
}

fn respell_config(model: &Model, config: &mut Map<String, Value>) {
    config.insert(QUERY_SCALE.into(), query_weights(model).first().copied().into());
    if let Some(Value::Array(types)) = config.get("layer_types") {
        let pattern = Vec::from_iter(types.iter().map(|kind| kind == "sliding_attention"));
        config.insert(ROPE_BY_LAYER.into(), rope_by_layer(&pattern, model.rope.theta).into());
    }
}
