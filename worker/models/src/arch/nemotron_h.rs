//! Nemotron-3: each layer is one block, of Mamba2, of attention without RoPE, or of MLPs without a gate.

use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};
use spillway_ir::{Activation, Buf, Cast, Ffn, Moe, Op};

use super::glm4_moe;
use crate::builder::{Layer, Style, decoder};
use crate::gguf::{self, DENSE_WIDTH, KV_HEADS, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::mamba2::Mamba2Block;
use crate::layers::mtp;
use crate::layers::rope::Rotation;
use crate::{Architecture, Model};

pub const NEMOTRON_H: Architecture = Architecture {
    schema: Schema {
        model_type: "nemotron_h",
        title: "Nemotron-3",
        defaults: DEFAULTS,
        derive,
        gated_mlps: false,
        modules: MODULES,
        trunk: "backbone.",
        gguf: GgufSchema {
            tensors: &[
                gguf::POST_ATTENTION_NORM,
                (INTO_LATENT, &["ffn_latent_down"]),
                (FROM_LATENT, &["ffn_latent_up"]),
            ],
            permuted_qk: true,
            ..GgufSchema::named("nemotron_h_moe")
        },
        ..Schema::DEFAULT
    },
    add_mtp: Some(add_mtp),
    rotation: Rotation::None,
    kv_heads_by_layer: true,
    gguf_keys: &[
        Mapping::Custom { read: read_gguf, write: write_gguf },
        gguf::SIGMOID_MOE,
        Mapping::Factor("expert_weights_scale", "routed_scaling_factor"),
        Mapping::Size("expert_shared_feed_forward_length", SHARED_WIDTH),
    ],
    respell_config: glm4_moe::respell_config,
    ..Architecture::new("NemotronHForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 8, "head_dim": 128, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
    "n_groups": 8, "conv_kernel": 4, "num_experts_per_tok": 2, "norm_topk_prob": true, "num_nextn_predict_layers": 0
}"#;
/// Every block is a `mixer` after a `norm`, and the MTP head is two layers. Mamba2 keeps its published names.
const MODULES: &[(&str, &str)] = &[
    ("embed_tokens.", "embeddings."),
    ("norm.", "norm_f."),
    ("mtp.fc.", "mtp.layers.0.eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "mtp.layers.0.enorm."),
    ("mtp.pre_fc_norm_hidden.", "mtp.layers.0.hnorm."),
    ("mtp.layers.0.post_attention_layernorm.", "mtp.layers.1.norm."),
    ("mtp.layers.0.mlp.shared_expert.", "mtp.layers.1.mixer.shared_experts."),
    ("mtp.layers.0.mlp.", "mtp.layers.1.mixer."),
    ("mtp.norm.", "mtp.layers.1.final_layernorm."),
    (".input_layernorm.", ".norm."),
    (".self_attn.q_proj.", ".mixer.q_proj."),
    (".self_attn.k_proj.", ".mixer.k_proj."),
    (".self_attn.v_proj.", ".mixer.v_proj."),
    (".self_attn.o_proj.", ".mixer.o_proj."),
    (".mlp.up_proj.", ".mixer.up_proj."),
    (".mlp.down_proj.", ".mixer.down_proj."),
    (".mlp.gate.", ".mixer.gate."),
    (".mlp.experts.", ".mixer.experts."),
    (".mlp.shared_expert.", ".mixer.shared_experts."),
    (".mlp.fc1_latent_proj.", ".mixer.fc1_latent_proj."),
    (".mlp.fc2_latent_proj.", ".mixer.fc2_latent_proj."),
];
const INTO_LATENT: &str = "mlp.fc1_latent_proj";
const FROM_LATENT: &str = "mlp.fc2_latent_proj";
const LATENT_WIDTH: &str = "moe_latent_size";
const SHARED_WIDTH: &str = "moe_shared_expert_intermediate_size";
const EPS: &str = "layer_norm_epsilon";
/// The settings that list the kinds of layer, and that spell them.
const LAYERS: [&str; 2] = ["layers_block_type", "hybrid_override_pattern"];
const MTP_LAYERS: [&str; 2] = ["mtp_layers_block_type", "mtp_hybrid_override_pattern"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Experts,
    Dense,
}

/// Each kind's letter, its published name, and the one that transformers saves.
const KINDS: [(Kind, [&str; 3]); 4] = [
    (Kind::Mamba, ["M", "mamba", "linear_attention"]),
    (Kind::Attention, ["*", "attention", "full_attention"]),
    (Kind::Experts, ["E", "moe", "moe"]),
    (Kind::Dense, ["-", "mlp", "mlp"]),
];

/// `None` if neither setting is there.
fn kinds(config: &Settings, [list, pattern]: [&str; 2]) -> Result<Option<Vec<Kind>>> {
    let (key, words): (_, Vec<String>) = match (config.get(list)?, config.get::<String>(pattern)?) {
        (Some(names), _) => (list, names),
        (None, Some(letters)) => (pattern, letters.chars().map(String::from).collect()),
        (None, None) => return Ok(None),
    };
    let kind = |word: &String| {
        let known = KINDS.iter().find(|(_, names)| names.contains(&word.as_str())).map(|&(kind, _)| kind);
        known.ok_or_else(|| config.refuse(key, format_args!("{word:?} layers are not supported")))
    };
    words.iter().map(kind).collect::<Result<_>>().map(Some)
}

fn layers(config: &Settings) -> Result<Vec<Kind>> {
    let kinds = kinds(config, LAYERS)?.filter(|kinds| !kinds.is_empty());
    kinds.ok_or_else(|| config.refuse(LAYERS[0], format_args!("it or {} must give the layers", LAYERS[1])))
}

fn derive(config: Settings) -> Result<Settings> {
    let (count, eps) = (layers(&config)?.len(), config.positive(EPS, Some(1e-5))?);
    Ok(config.with("num_hidden_layers", count).with("rms_norm_eps", eps))
}

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only("mlp_hidden_act", &["relu2"])?;
    config.only("attention_bias", &[false])?;
    let (kinds, attention, mamba) = (layers(config)?, AttentionBlock::read(config)?, Mamba2Block::read(config)?);
    decoder(checkpoint, Style::default(), &attention.rope, |layer| match kinds[layer.index] {
        Kind::Mamba => mamba.append(layer),
        Kind::Attention => attention.append(layer),
        Kind::Experts => append_experts(layer, "input_layernorm.weight"),
        Kind::Dense => {
            let input = layer.normed("input_layernorm.weight")?;
            ffn::dense(layer, input).map(|op| layer.push(Op::Ffn(op)))
        }
    })
}

fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let config = head.config();
    if kinds(config, MTP_LAYERS)?.is_some_and(|kinds| kinds != [Kind::Attention, Kind::Experts]) {
        let key = MTP_LAYERS[usize::from(config.value(MTP_LAYERS[0]).is_none())];
        return Err(config.refuse(key, "only a head of attention and then experts is supported"));
    }
    let attention = AttentionBlock::read(config)?;
    mtp::append(model, head, Style::default(), |layer| {
        attention.append(layer)?;
        append_experts(layer, "post_attention_layernorm.weight")
    })
}

/// Routed experts may work in a narrower latent space. The router and the shared expert never do.
fn append_experts(layer: &mut Layer<'_>, norm: &str) -> Result<()> {
    let config = layer.checkpoint.config();
    let routed = MoeBlock::selection_biased(config, "moe_intermediate_size")?;
    let routed = MoeBlock { activation: Activation::SquaredRelu, ..routed };
    let (input, shared_width) = (layer.normed(norm)?, config.size(SHARED_WIDTH, None)?);
    if config.value(LATENT_WIDTH).is_none() {
        let op = MoeBlock { shared_width: Some(shared_width), ..routed }.op(layer, input)?;
        layer.push(Op::Moe(op));
        return Ok(());
    }
    let latent = layer.project(input, &[(INTO_LATENT, config.size(LATENT_WIDTH, None)?)], false)?;
    let narrow = cast(layer, latent);
    layer.push(Op::Moe(Moe { router_input: Some(input), out: latent, ..routed.op(layer, narrow)? }));
    let sum = cast(layer, latent);
    layer.project_out(FROM_LATENT, false, sum)?;
    let mlp = layer.checkpoint.mlp(&layer.name("mlp.shared_expert"), layer.hidden, shared_width)?;
    layer.push(Op::Ffn(Ffn { input, mlp, scale: 1.0, out: layer.result() }));
    Ok(())
}

/// Returns a bf16 copy of a buffer, which is left as zeros.
fn cast(layer: &mut Layer<'_>, input: Buf) -> Buf {
    let width = layer.program.buffers[input.0].width;
    let out = layer.bf16_buffer(width);
    layer.push(Op::Cast(Cast { input, width, out }));
    out
}

/// A block has attention if it has KV heads, experts if it has an FFN's width, and otherwise Mamba2.
fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    let [heads, widths] = [KV_HEADS, DENSE_WIDTH].map(|key| reader.keys.by_layer(key, reader.storage.layers));
    let name = |sizes| match sizes {
        (1.., _) => "attention",
        (_, 1..) => "moe",
        _ => "mamba",
    };
    reader.config[LAYERS[0]] = heads?.into_iter().zip(widths?).map(name).collect();
    reader.config[EPS] = reader.config["rms_norm_eps"].clone();
    reader.config[LATENT_WIDTH] = reader.keys.get::<usize>(LATENT_WIDTH)?.filter(|&width| width > 0).into();
    reader.config["norm_eps"] = reader.config[EPS].clone();
    reader.size("ssm.conv_kernel", "conv_kernel", None)?;
    reader.size("ssm.state_size", "ssm_state_size", None)?;
    reader.size("ssm.group_count", "n_groups", None)?;
    reader.ssm_heads("mamba_num_heads", "mamba_head_dim").map(drop)
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    let config = writer.config();
    if layers(config)?.contains(&Kind::Dense) {
        return inexpressible("a Nemotron with dense layers");
    }
    let (mamba, width) = (Mamba2Block::read(config)?, config.size("moe_intermediate_size", None)?);
    let widths = writer.blocks_with("mlp.gate.weight").into_iter().map(|has_experts| width * usize::from(has_experts));
    writer.keys.set(DENSE_WIDTH, Vec::from_iter(widths));
    writer.keys.set_any(LATENT_WIDTH, config.get::<usize>(LATENT_WIDTH)?);
    writer.factor("attention.layer_norm_epsilon", "rms_norm_eps")?;
    for (key, size) in [
        ("ssm.conv_kernel", mamba.taps),
        ("ssm.state_size", mamba.state_dim),
        ("ssm.group_count", mamba.groups),
        ("ssm.time_step_rank", mamba.heads),
        ("ssm.inner_size", mamba.heads * mamba.head_dim),
        ("expert_shared_count", 1),
        ("expert_group_count", 1),
        ("expert_group_used_count", 1),
    ] {
        writer.keys.set(key, size);
    }
    Ok(())
}
