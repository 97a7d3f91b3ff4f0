//! DeepSeek-V3 and R1, and the families that share their layers: Kimi-K2 and GLM-4.7-Flash. MLA, some dense layers, and
//! then sigmoid-routed experts in groups beside a shared one.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use super::glm4_moe;
use crate::builder::{Style, decoder, layer_list, layer_types};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer};
use crate::layers::attention::FULL_ATTENTION;
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::mla::{Indexing, MlaBlock, QUERY_RANK};
use crate::layers::mtp;
use crate::{Architecture, Model};

pub const DEEPSEEK_V3: Architecture = Architecture {
    schema: SCHEMA,
    add_mtp: Some(|model, head| add_mtp(model, head, &MlaBlock::read(head.config())?)),
    is_latent: true,
    gguf_keys: &[gguf::MLA, gguf::SIGMOID_MOE, ROUTING],
    respell_config,
    ..Architecture::new("DeepseekV3ForCausalLM", build)
};

/// K2.5 and later have it under a `text_config`. A GGUF file cannot be told from DeepSeek's, and need not be.
pub const KIMI_K2: Architecture = Architecture {
    schema: Schema { model_type: "kimi_k2", title: "Kimi-K2", ..SCHEMA },
    gguf_matches: |_| Ok(false),
    ..DEEPSEEK_V3
};

pub const GLM4_MOE_LITE: Architecture = Architecture {
    schema: Schema { model_type: "glm4_moe_lite", title: "GLM-4.7-Flash", defaults: LITE_DEFAULTS, ..SCHEMA },
    class: "Glm4MoeLiteForCausalLM",
    ..KIMI_K2
};

pub(super) const SCHEMA: Schema = Schema {
    model_type: "deepseek_v3",
    title: "DeepSeek-V3",
    defaults: DEFAULTS,
    renames: &[(".mlp.shared_expert.", ".mlp.shared_experts.")],
    // transformers saves Kimi-K2.5 with the second name.
    modules: &[("layers.", "layers."), ("layers.", "blocks.")],
    mtp_as_layer: true,
    gguf: GgufSchema { tensors: gguf::MLA_TENSORS, ..GgufSchema::named("deepseek2") },
    ..Schema::DEFAULT
};

const DEFAULTS: &str = r#"{
    "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    "n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8,
    "first_k_dense_replace": 3, "norm_topk_prob": true, "rope_interleave": true, "index_topk": 2048,
    "index_head_dim": 128, "index_n_heads": 64
}"#;
const LITE_DEFAULTS: &str = r#"{
    "kv_lora_rank": 512, "q_lora_rank": 768, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
    "n_shared_experts": 1, "routed_scaling_factor": 1.8, "num_experts_per_tok": 4, "first_k_dense_replace": 1,
    "norm_topk_prob": true, "rope_interleave": true, "rms_norm_eps": 1e-5
}"#;
const DENSE_LAYERS: &str = "first_k_dense_replace";
const GGUF_DENSE_LAYERS: &str = "leading_dense_block_count";
const GROUP_KEYS: [(&str, &str); 2] = [("expert_group_count", "n_group"), ("expert_group_used_count", "topk_group")];

pub(super) const ROUTING: Mapping = Mapping::Custom { read: read_gguf, write: write_gguf };

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    layer_types(checkpoint.config(), &[FULL_ATTENTION])?;
    build_with(checkpoint, &MlaBlock::read(checkpoint.config())?, |_| Indexing::Dense)
}

pub(super) fn build_with(
    checkpoint: &Checkpoint,
    mla: &MlaBlock,
    indexing: impl Fn(usize) -> Indexing,
) -> Result<Model> {
    let (moe, is_dense) = (moe(checkpoint.config())?, dense_layers(checkpoint.config())?);
    decoder(checkpoint, Style::default(), &mla.rope, |layer| {
        mla.append(layer, indexing(layer.index))?;
        if is_dense(layer.index) { ffn::append_dense(layer) } else { moe.append(layer) }
    })
}

pub(super) fn add_mtp(model: &mut Model, head: &Checkpoint, mla: &MlaBlock) -> Result<()> {
    let moe = moe(head.config())?;
    mtp::append(model, head, Style::default(), |layer| {
        mla.append(layer, Indexing::Dense)?;
        moe.append(layer)
    })
}

fn moe(config: &Settings) -> Result<MoeBlock> {
    config.only("topk_method", &["noaux_tc"])?;
    config.expect_neutral(&[("moe_layer_freq", &[1.0])])?;
    let routed = MoeBlock::group_limited(config, "moe_intermediate_size")?;
    Ok(MoeBlock { shared_width: Some(routed.width * config.size("n_shared_experts", None)?), ..routed })
}

/// Tells whether a layer has a dense MLP.
fn dense_layers(config: &Settings) -> Result<impl Fn(usize) -> bool> {
    let (listed, leading) = (layer_list(config, "mlp_layer_types", &["dense", "sparse"])?, config.get(DENSE_LAYERS)?);
    Ok(move |layer: usize| listed.as_ref().map_or(layer < leading.unwrap_or(0), |kinds| kinds[layer] == "dense"))
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    reader.config[DENSE_LAYERS] = reader.keys.get::<usize>(GGUF_DENSE_LAYERS)?.unwrap_or(0).into();
    reader.config["routed_scaling_factor"] = reader.keys.nonzero("expert_weights_scale")?.unwrap_or(1.0).into();
    for (key, setting) in GROUP_KEYS {
        reader.config[setting] = reader.keys.get::<usize>(key)?.unwrap_or(1).max(1).into();
    }
    reader.size("expert_shared_count", "n_shared_experts", None)?;
    reader.size(gguf::DENSE_WIDTH, "intermediate_size", None).map(drop)
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    let is_dense = writer.blocks_with("mlp.down_proj.weight");
    let leading = is_dense.iter().take_while(|&&is_dense| is_dense).count();
    if is_dense[leading..].contains(&true) {
        return gguf::inexpressible("a dense layer after one with experts");
    }
    writer.keys.set(GGUF_DENSE_LAYERS, leading);
    for (key, setting) in GROUP_KEYS {
        writer.keys.set(key, writer.config().size(setting, Some(1))?);
    }
    writer.size("expert_shared_count", "n_shared_experts")?;
    writer.factor("expert_weights_scale", "routed_scaling_factor")
}

fn respell_config(model: &Model, config: &mut Map<String, Value>) {
    // Without the key, transformers would take the queries to have a latent.
    config.entry(QUERY_RANK).or_insert(Value::Null);
    glm4_moe::respell_config(model, config);
}
