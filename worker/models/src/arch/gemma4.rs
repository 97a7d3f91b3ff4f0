//! Gemma 4, dense and MoE: sandwich norms, GELU, capped logits, and wider heads in the full layers than in the sliding.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use spillway_checkpoint::{Checkpoint, ExpertStorage, GgufSchema, ROPE_FREQS, Result, Schema, Settings};
use spillway_ir::{Activation, Buf, Moe, Norm, Op};

use crate::architecture::PER_LAYER;
use crate::builder::{Layer, SOFTCAP, Style, decoder, logit_softcap};
use crate::gguf::{self, EXPERT_WIDTH, KV_HEADS, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::rope::{Rotation, Scaling};
use crate::layers::sandwich::PostNorms;
use crate::layers::sliding_window::{SLIDING_ATTENTION, SlidingWindows};
use crate::{Architecture, Model};

pub const GEMMA4: Architecture = Architecture {
    schema: Schema {
        model_type: "gemma4",
        title: "Gemma 4",
        defaults: r#"{"sliding_window": 512, "hidden_size_per_layer_input": 256}"#,
        derive,
        modules: &[(".mlp.gate.", ".router.proj."), (".mlp.experts.", ".experts.")],
        experts: ExpertStorage::FusedForTransformers,
        // Without it the model repeats itself, yet only the chat template adds it in many copies.
        needs_bos: true,
        gguf: GgufSchema { tensors: GGUF_NORMS, rope_freqs: true, ..GgufSchema::named("gemma4") },
        ..Schema::DEFAULT
    },
    own_settings: &[(SOFTCAP, &[0.0]), (BIDIRECTIONAL, &[0.0]), (ACTIVATION, &[]), (PER_LAYER, &[])],
    rotation: Rotation::Proportional,
    multimodal: true,
    kv_heads_by_layer: true,
    gguf_keys: &[gguf::DENSE_FFN, gguf::LOGIT_SOFTCAP, Mapping::Custom { read: read_gguf, write: write_gguf }],
    respell_config,
    ..Architecture::new("Gemma4ForCausalLM", build)
};

/// The 12B, whose language model differs only in its defaults.
pub const GEMMA4_UNIFIED: Architecture = Architecture {
    schema: Schema { model_type: "gemma4_unified", defaults: r#"{"sliding_window": 1024}"#, ..GEMMA4.schema },
    class: "Gemma4UnifiedForCausalLM",
    gguf_matches: |_| Ok(false),
    ..GEMMA4
};

const SHARED_DEFAULTS: &str = r#"{
    "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": true,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    }
}"#;
const GGUF_NORMS: &[(&str, &[&str])] = &[
    ("post_attention_layernorm", &["post_attention_norm"]),
    ("pre_feedforward_layernorm_2", &["pre_ffw_norm_2"]),
    ("post_feedforward_layernorm_1", &["post_ffw_norm_1"]),
    ("post_feedforward_layernorm_2", &["post_ffw_norm_2"]),
];
const ACTIVATION: &str = "hidden_activation";
const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const KEYS_ARE_VALUES: &str = "attention_k_eq_v";
const HAS_EXPERTS: &str = "enable_moe_block";

fn derive(config: Settings) -> Result<Settings> {
    let config = config.with_defaults(SHARED_DEFAULTS)?;
    match config.value("top_k_experts").cloned() {
        Some(top_k) => Ok(config.with("num_experts_per_tok", top_k)),
        None => Ok(config),
    }
}

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only(ACTIVATION, &["gelu_pytorch_tanh"])?;
    // Text is causal all the same.
    config.only(BIDIRECTIONAL, &["vision"])?;
    ["hidden_size_per_layer_input", "num_kv_shared_layers"].into_iter().try_for_each(|key| config.only(key, &[0]))?;
    let (windows, [full, sliding]) = (windows(config)?, [false, true].map(|slides| attention(config, slides)));
    let (full, sliding) = (full?, sliding?);
    if checkpoint.gguf_metadata().is_some() {
        // Only this tensor says which pairs turn, so it must be there.
        checkpoint.constant(ROPE_FREQS, full.rope.frequencies.len())?;
    }
    let moe = config.flag(HAS_EXPERTS)?.then(|| MoeBlock::read(config, "moe_intermediate_size")).transpose()?;
    let moe = moe.map(|moe| MoeBlock { activation: Activation::GeluTanh, ..moe });
    let embedding_scale = (config.size("hidden_size", None)? as f32).sqrt();
    let style = Style { embedding_scale, logit_softcap: logit_softcap(config)?, ..Style::default() };
    decoder(checkpoint, style, &full.rope, |layer| {
        let attention = if windows.pattern()[layer.index] { &sliding } else { &full };
        let (post_norms, scalar) = (PostNorms { eps: layer.eps }, layer.vector("layer_scalar", &[1])?[0]);
        post_norms.append_layer(layer, attention, scalar, |layer, input| {
            let mut dense = ffn::dense(layer, input)?;
            dense.mlp.activation = Activation::GeluTanh;
            layer.push(Op::Ffn(dense));
            moe.as_ref().map_or(Ok(layer.result()), |moe| add_experts(layer, moe, post_norms))
        })
    })
}

/// Returns the sum of the dense MLP's result and the experts', each normalized.
fn add_experts(layer: &mut Layer<'_>, moe: &MoeBlock, post_norms: PostNorms) -> Result<Buf> {
    let (hidden, result) = (layer.hidden, layer.result());
    let (sum, scored) = (layer.f32_buffer(hidden), layer.bf16_buffer(hidden));
    post_norms.append(layer, "post_feedforward_layernorm_1", result, sum, None)?;
    let weight = layer.vector("router.scale", &[hidden])?.iter().map(|scale| scale / (hidden as f32).sqrt()).collect();
    layer.push(Op::Norm(Norm { input: Model::HIDDEN, weight, eps: layer.eps, out: scored }));
    let input = layer.normed("pre_feedforward_layernorm_2.weight")?;
    let mut op = Moe { router_input: Some(scored), ..moe.op(layer, input)? };
    op.router.expert_scales = Some(layer.vector("router.per_expert_scale", &[moe.experts])?);
    layer.push(Op::Moe(op));
    post_norms.append(layer, "post_feedforward_layernorm_2", result, sum, Some(1.0)).map(|()| sum)
}

fn windows(config: &Settings) -> Result<SlidingWindows> {
    let (size, last) = (config.size("sliding_window", None)?, config.size("num_hidden_layers", None)? - 1);
    let windows = SlidingWindows::by_layer(config, Some(size), |layer| layer % 6 != 5 && layer != last)?;
    if windows.pattern()[last] {
        return Err(config.refuse("layer_types", "the last layer must have full attention"));
    }
    Ok(windows)
}

/// That of the sliding layers, or of the others.
fn attention(config: &Settings, slides: bool) -> Result<AttentionBlock> {
    let (windows, kind) = (windows(config)?, if slides { SLIDING_ATTENTION } else { FULL_ATTENTION });
    config.expect_neutral(&[("rope_scaling", &[])])?;
    let Some(rope) = config.value("rope_parameters").and_then(|all| all.get(kind)) else {
        return Err(config.refuse("rope_parameters", format_args!("it must have a section {kind}")));
    };
    let own = config.clone().with("rope_parameters", rope.clone());
    let own = head_sizes(config, &windows, slides)?.into_iter().fold(own, |own, (key, size)| own.with(&key, size));
    let keys_are_values = !slides && config.flag(KEYS_ARE_VALUES)?;
    let plain = AttentionBlock::windowed(&own, windows)?;
    Ok(AttentionBlock { qk_norm: QkNorms::WithValues, keys_are_values, scale: 1.0, ..plain })
}

/// The settings that one kind of layer has in place of the model's. They are published as `global_head_dim` and
/// `num_global_key_value_heads`, and saved layer by layer.
fn head_sizes(config: &Settings, windows: &SlidingWindows, slides: bool) -> Result<Map<String, Value>> {
    const SIZES: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let Some(saved) = config.get::<BTreeMap<String, Map<String, Value>>>(PER_LAYER)? else {
        let has_own_heads = config.flag(KEYS_ARE_VALUES)?;
        let global =
            [config.value("global_head_dim"), config.value("num_global_key_value_heads").filter(|_| has_own_heads)];
        let sizes = SIZES.into_iter().zip(global).filter(|_| !slides);
        return Ok(sizes.filter_map(|(key, size)| Some((key.into(), size?.clone()))).collect());
    };
    let of_layer = |layer| saved.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, sizes)| sizes);
    let layers = (0..windows.pattern().len()).filter(|&layer| windows.pattern()[layer] == slides);
    let all = Vec::from_iter(layers.map(of_layer));
    let is_known = |(key, sizes): (&String, &Map<String, Value>)| {
        key.parse::<usize>().is_ok() && sizes.keys().all(|key| SIZES.contains(&key.as_str()))
    };
    if !saved.iter().all(is_known) || all.iter().any(|sizes| *sizes != all[0]) {
        return Err(
            config.refuse(PER_LAYER, "only head_dim and num_key_value_heads may differ, and only by layer type")
        );
    }
    Ok(all.first().copied().flatten().cloned().unwrap_or_default())
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    reader.sliding_window()?;
    reader.config["hidden_size_per_layer_input"] = 0.into();
    reader.keys.expect_neutral("embedding_length_per_layer_input", 0.0)?;
    if reader.keys.nonzero("expert_count")?.is_some() {
        reader.moe(EXPERT_WIDTH, "moe_intermediate_size")?;
        reader.config[HAS_EXPERTS] = true.into();
    }

    // What has been read so far is of the full layers.
    reader.config["global_head_dim"] = reader.config["head_dim"].take();
    reader.config["num_global_key_value_heads"] = reader.config["num_key_value_heads"].clone();
    let last = reader.storage.layers.saturating_sub(1);
    let has_values =
        ["attn_v.weight", "attn_qkv.weight"].iter().any(|leaf| reader.layers_with(leaf).any(|at| at == last));
    reader.config[KEYS_ARE_VALUES] = (!has_values).into();
    let head_dim = reader.size("attention.key_length_swa", "head_dim", None)?;
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        reader.keys.expect_neutral(key, head_dim as f64)?;
    }
    let heads = reader.keys.size("attention.head_count", None)?;
    let counts = reader.keys.by_layer(KV_HEADS, reader.storage.layers)?;
    let slides = |layer: usize| reader.config["layer_types"][layer] == SLIDING_ATTENTION;
    if let Some(count) = (0..counts.len()).find(|&layer| slides(layer)).map(|layer| counts[layer]) {
        reader.config["num_key_value_heads"] = count.into();
        reader.fused_qkv([heads, count.min(heads), head_dim]);
    }

    // `rope_freqs.weight` says which of the full layers' pairs turn.
    let full = reader.config["rope_parameters"].take();
    if full["rope_type"] != "default" {
        return Err(reader.keys.refuse("rope.scaling.type", "this architecture scales RoPE only by rope_freqs.weight"));
    }
    reader.config["rope_parameters"] = json!({
        FULL_ATTENTION: {"rope_type": "proportional", "rope_theta": full["rope_theta"]},
        SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": reader.keys.positive("rope.freq_base_swa", Some(1e4))?},
    });
    Ok(())
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    let sliding = attention(writer.config(), true)?;
    if sliding.rope.scaling != Scaling::None || writer.model.rope.scaling != Scaling::Proportional {
        return inexpressible("rope types other than default in sliding layers and proportional in full ones");
    }
    for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
        writer.keys.set(key, sliding.head_dim);
    }
    writer.keys.set("rope.freq_base_swa", sliding.rope.theta as f32);
    ["attention.shared_kv_layers", "embedding_length_per_layer_input"]
        .into_iter()
        .for_each(|key| writer.keys.set(key, 0u32));
    if writer.config().flag(HAS_EXPERTS)? {
        writer.moe(EXPERT_WIDTH)?;
    }
    writer.window_pattern(&sliding.windows)
}

fn respell_config(_: &Model, config: &mut Map<String, Value>) {
    for (read, published) in [("num_local_experts", "num_experts"), ("num_experts_per_tok", "top_k_experts")] {
        if let Some(count) = config.shift_remove(read) {
            config.insert(published.into(), count);
        }
    }
}
