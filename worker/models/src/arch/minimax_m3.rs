//! MiniMax-M3: sigmoid-routed experts with gpt-oss's activation, zero-centered norms, and attention that chooses blocks
//! of tokens for each key head.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};
use spillway_ir::Activation;

use super::{gpt_oss, minimax_m2};
use crate::builder::{Style, decoder, layer_list, layer_types};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION, QkNorms};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::indexer::IndexerBlock;
use crate::layers::rope::Rotation;
use crate::{Architecture, Model};

pub const MINIMAX_M3: Architecture = Architecture {
    schema: Schema {
        model_type: "minimax_m3_vl",
        title: "MiniMax-M3",
        defaults: DEFAULTS,
        derive,
        zero_centered_norms: true,
        modules: &[
            (".mlp.gate.e_score_correction_bias", ".block_sparse_moe.e_score_correction_bias"),
            (".mlp.gate.", ".block_sparse_moe.gate."),
            (".mlp.experts.", ".block_sparse_moe.experts."),
            (".mlp.shared_expert.", ".block_sparse_moe.shared_experts."),
        ],
        renames: &[("*.gate_proj.", "*.w1."), ("*.up_proj.", "*.w3."), ("*.down_proj.", "*.w2.")],
        gguf: GgufSchema { tensors: GGUF_TENSORS, ..GgufSchema::named("minimax-m3") },
        ..Schema::DEFAULT
    },
    own_settings: &[("hidden_act", &[]), ("swiglu_alpha", &[]), ("swiglu_limit", &[0.0])],
    rotation: Rotation::Partial,
    multimodal: true,
    gguf_keys: &[
        Mapping::Size(gguf::DENSE_WIDTH, DENSE_WIDTH),
        gguf::NORMALIZED_SIGMOID_MOE,
        Mapping::Factor("expert_weights_scale", "routed_scaling_factor"),
        Mapping::Size("attention.indexer.head_count", "index_n_heads"),
        Mapping::Size("attention.indexer.key_length", "index_head_dim"),
        Mapping::Size("attention.indexer.top_k", "index_topk_blocks"),
        Mapping::Size("attention.indexer.block_size", "index_block_size"),
        Mapping::Size("attention.indexer.local_blocks", "index_local_blocks"),
        Mapping::Custom { read: read_gguf, write: write_gguf },
    ],
    respell_config,
    ..Architecture::new("MiniMaxM3VLForCausalLM", build)
};

const DEFAULTS: &str = r#"{
    "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 5e6, "num_experts_per_tok": 4, "norm_topk_prob": true,
    "dense_intermediate_size": 12288, "shared_intermediate_size": 3072, "routed_scaling_factor": 2.0,
    "index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16, "index_local_blocks": 1
}"#;
const GGUF_TENSORS: &[(&str, &[&str])] = &[
    ("self_attn.index_q_proj", &["indexer.q_proj"]),
    ("self_attn.index_k_proj", &["indexer.k_proj"]),
    ("self_attn.index_q_norm", &["indexer.q_norm"]),
    ("self_attn.index_k_norm", &["indexer.k_norm"]),
];
/// The settings under `sparse_attention_config`, and what transformers calls them.
const SPARSE_KEYS: [(&str, &str); 5] = [
    ("sparse_num_index_heads", "index_n_heads"),
    ("sparse_index_dim", "index_head_dim"),
    ("sparse_block_size", "index_block_size"),
    ("sparse_topk_blocks", "index_topk_blocks"),
    ("sparse_local_block", "index_local_blocks"),
];
const DENSE_WIDTH: &str = "dense_intermediate_size";
const SHARED_WIDTH: &str = "shared_intermediate_size";
const MLP_TYPES: &str = "mlp_layer_types";
const MLPS: [&str; 2] = ["dense", "sparse"];
const ATTENTIONS: [&str; 2] = [FULL_ATTENTION, "indexed_attention"];
const GGUF_TYPES: &str = "attention.indexer.types";

/// Respells the published settings as transformers saves them.
fn derive(mut config: Settings) -> Result<Settings> {
    let mut switches = vec![(MLP_TYPES, MLPS, config.get::<Vec<u8>>("moe_layer_freq")?)];
    if let Some(sparse) = config.section("sparse_attention_config")? {
        sparse.only("use_sparse_attention", &[true])?;
        sparse.only("sparse_score_type", &["max"])?;
        sparse.only("sparse_init_block", &[0])?;
        for (published, key) in SPARSE_KEYS {
            if let Some(value) = sparse.value(published) {
                config = config.with(key, value.clone());
            }
        }
        switches.push(("layer_types", ATTENTIONS, sparse.get("sparse_attention_freq")?));
    }
    for (key, kinds, by_layer) in switches {
        if let Some(by_layer) = by_layer.filter(|_| config.value(key).is_none()) {
            config = config.with(key, Value::from_iter(by_layer.into_iter().map(|on| kinds[usize::from(on != 0)])));
        }
    }
    Ok(config)
}

/// Its config announces an MTP module, but no checkpoint has it.
fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let required = ["use_qk_norm", "use_routing_bias", "use_gemma_norm", "norm_topk_prob"];
    required.into_iter().try_for_each(|key| config.only(key, &[true]))?;
    ["attention_bias", "attention_output_gate"].into_iter().try_for_each(|key| config.only(key, &[false]))?;
    config.only("qk_norm_type", &["per_head"])?;
    // transformers saves the second, and means the first.
    config.only("hidden_act", &["swigluoai", "silu"])?;
    let (attentions, mlps) = (layer_types(config, &ATTENTIONS)?, layer_list(config, MLP_TYPES, &MLPS)?);
    let read = || AttentionBlock::read(config).map(|block| AttentionBlock { qk_norm: QkNorms::PerHead, ..block });
    let full = read()?;
    let sparse = AttentionBlock { indexer: Some(IndexerBlock::by_head(config, &full.rope, full.kv_heads)?), ..read()? };
    let [alpha, limit] = gpt_oss::activation(config)?;
    let (activation, shared_width) = (Activation::Clamped { alpha, limit }, Some(config.size(SHARED_WIDTH, None)?));
    let moe = MoeBlock { activation, shared_width, ..MoeBlock::selection_biased(config, "intermediate_size")? };
    let dense_width = config.size(DENSE_WIDTH, None)?;
    decoder(checkpoint, Style::default(), &full.rope, |layer| {
        let is_indexed = attentions.as_ref().is_some_and(|kinds| kinds[layer.index] != FULL_ATTENTION);
        let attention = if is_indexed { &sparse } else { &full };
        attention.append(layer)?;
        match mlps.as_ref().is_some_and(|kinds| kinds[layer.index] == MLPS[0]) {
            true => ffn::append_dense_with(layer, dense_width, activation),
            false => moe.append(layer),
        }
    })
}

fn read_gguf(reader: &mut Reader<'_>) -> Result<()> {
    // The tensors show the same.
    reader.keys.get::<Vec<bool>>(GGUF_TYPES)?;
    let lists = [("layer_types", ATTENTIONS, "indexer.k_norm.weight"), (MLP_TYPES, MLPS, "ffn_gate_inp.weight")];
    for (key, kinds, tensor) in lists {
        let owners = Vec::from_iter(reader.layers_with(tensor));
        reader.config[key] =
            (0..reader.storage.layers).map(|layer| kinds[usize::from(owners.contains(&layer))]).collect();
    }
    let [width, count] = [gguf::EXPERT_WIDTH, "expert_shared_count"].map(|key| reader.keys.size(key, Some(1)));
    reader.config[SHARED_WIDTH] = width?.saturating_mul(count?).into();
    Ok(())
}

fn write_gguf(writer: &mut Writer<'_>) -> WriteResult {
    let config = writer.config();
    gpt_oss::expect_published_activation(config)?;
    let (shared, width) = (config.size(SHARED_WIDTH, None)?, config.size("intermediate_size", None)?);
    if !shared.is_multiple_of(width) {
        return inexpressible("a shared expert whose width is no multiple of the others'");
    }
    let leading = writer.blocks_with("mlp.down_proj.weight").into_iter().take_while(|&is_dense| is_dense).count();
    writer.keys.set("expert_shared_count", shared / width);
    writer.keys.set("expert_weights_norm", true);
    writer.keys.set("leading_dense_block_count", leading);
    writer.keys.set(GGUF_TYPES, writer.blocks_with("self_attn.index_k_norm.weight"));
    Ok(())
}

fn respell_config(model: &Model, config: &mut Map<String, Value>) {
    config.insert("hidden_act".into(), "swigluoai".into());
    minimax_m2::respell_config(model, config);
}
