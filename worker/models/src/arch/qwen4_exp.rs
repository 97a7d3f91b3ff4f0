//! Qwen3.8-Flash-Next: Qwen3.6's blocks between hyper-connections, with sparse attention and an n-gram embedding.

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, FtwSchema, Fusion, GgufSchema, Result, Schema, Settings};
use spillway_ir::OutputGate;
use spillway_ir::{Ngram, Op};

use super::qwen3_5::{self, QWEN3_5_MOE};
use crate::builder::{Style, decoder};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer, inexpressible};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION, QkNorms};
use crate::layers::gated_delta::GatedDeltaBlock;
use crate::layers::hyper_connection::HyperConnections;
use crate::layers::indexer::IndexerBlock;
use crate::layers::mtp;
use crate::layers::ngram::NgramBlock;
use crate::{Architecture, Model};

pub const QWEN4_EXP: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen4_exp",
        title: "Flash-Next",
        defaults: DEFAULTS,
        gguf: GgufSchema { tensors: GGUF_TENSORS, interleaved_value_heads: true, ..GgufSchema::named("qwen4exp") },
        ftw: Some(FtwSchema { class: Some("Qwen4ExpForConditionalGeneration"), ..FtwSchema::DEFAULT }),
        ..QWEN3_5_MOE.schema
    },
    class: "Qwen4ExpForCausalLM",
    build,
    add_mtp: Some(add_mtp),
    split_mtp_projection: true,
    gguf_keys: &[
        gguf::MOE,
        gguf::SHARED_EXPERT,
        gguf::GATED_DELTA_WITH_SIGMOID,
        Mapping::Custom { read: read_hyper_connections, write: write_hyper_connections },
        Mapping::Custom { read: read_indexer, write: write_indexer },
        Mapping::Custom { read: read_ngrams, write: write_ngrams },
    ],
    respell_config,
    ..QWEN3_5_MOE
};

/// The same model under a later name. GGUF has no name of its own for it.
pub const QWEN4_MOE: Architecture = Architecture {
    schema: Schema { model_type: "qwen4_moe", title: "Qwen4-MoE", ftw: None, ..QWEN4_EXP.schema },
    class: "Qwen4MoeForCausalLM",
    gguf_matches: |_| Ok(false),
    ..QWEN4_EXP
};

const DEFAULTS: &str = r#"{
    "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "hc_count": 4, "hc_lowrank": 320, "ngram_size": 3,
    "heads_per_ngram": 8, "ple_conv_kernel_size": 4
}"#;

const GGUF_TENSORS: &[(&str, &[&str])] = &[
    ("hyper_connection_mixer.hc_norm", &["output_hc_norm"]),
    ("hyper_connection_mixer.input_mix_weight_down", &["output_hc_down"]),
    ("hyper_connection_mixer.input_mix_weight_up", &["output_hc_up"]),
    ("attn_hyper_connection.hc_norm", &["hc_attn_norm"]),
    ("attn_hyper_connection.input_mix_weight_down", &["hc_attn_down"]),
    ("attn_hyper_connection.input_mix_weight_up", &["hc_attn_up"]),
    ("attn_hyper_connection.block_inject_weight", &["hc_attn_inject"]),
    ("mlp_hyper_connection.hc_norm", &["hc_ffn_norm"]),
    ("mlp_hyper_connection.input_mix_weight_down", &["hc_ffn_down"]),
    ("mlp_hyper_connection.input_mix_weight_up", &["hc_ffn_up"]),
    ("mlp_hyper_connection.block_inject_weight", &["hc_ffn_inject"]),
    ("self_attn.indexer.q_proj", &["indexer.q_proj"]),
    ("self_attn.indexer.k_proj", &["indexer.k_proj"]),
    ("self_attn.indexer.q_layernorm", &["indexer.q_norm"]),
    ("self_attn.indexer.k_layernorm", &["indexer.k_norm"]),
    ("ple.key_proj", &["ple_key"]),
    ("ple.value_proj", &["ple_value"]),
    ("ple.norm_key", &["ple_norm_key"]),
    ("ple.norm_query", &["ple_norm_query"]),
    ("ple.norm_conv", &["ple_norm_conv"]),
    ("ple.conv1d", &["ple_conv1d"]),
    ("mtp.fc_embedding", &["fc_embd"]),
    ("mtp.fc_hidden", &["fc_hidden"]),
    ("mtp.hyper_connection_mixer.hc_norm", &["hc_head_norm", "hc_norm"]),
    ("mtp.hyper_connection_mixer.input_mix_weight_down", &["hc_head_down", "hc_down"]),
    ("mtp.hyper_connection_mixer.input_mix_weight_up", &["hc_head_up", "hc_up"]),
];

/// Keys and their settings.
const INDEXER_SIZES: [(&str, &str); 3] = [
    ("attention.indexer.head_count", "indexer_n_heads"),
    ("attention.indexer.key_length", "indexer_head_dim"),
    ("attention.indexer.top_k", "indexer_budget"),
];
const RATIOS: &str = "attention.compress_ratios";

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let dense = attention(config)?;
    let attention = AttentionBlock { indexer: Some(IndexerBlock::read(config, &dense.rope)?), ..dense };
    let (delta, moe) = (GatedDeltaBlock::read(config, &["silu", "swish", "sigmoid"])?, qwen3_5::moe(config)?);
    // The release calls its sparse layers full, and transformers renames them.
    let attends = qwen3_5::attending_layers(config, &[FULL_ATTENTION, "indexed_attention"])?;
    let ngram = NgramBlock::read(config)?;
    decoder(checkpoint, style(config)?, &attention.rope, |layer| {
        if let Some(ngram) = &ngram {
            ngram.append(layer)?;
        }
        if attends(layer.index) {
            attention.append(layer)?
        } else {
            delta.append(layer)?
        }
        moe.append(layer)
    })
}

/// The head attends densely, which is exact within the indexer's budget and beyond it only changes what is drafted.
fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let (attention, moe) = (attention(head.config())?, qwen3_5::moe(head.config())?);
    mtp::append_hyper_connected(model, head, style(head.config())?, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

fn style(config: &Settings) -> Result<Style> {
    Ok(Style { hyper: Some(HyperConnections::read(config)?), ..Style::default() })
}

fn attention(config: &Settings) -> Result<AttentionBlock> {
    config.only("attention_bias", &[false])?;
    Ok(AttentionBlock {
        output_gate: Some(OutputGate::Interleaved),
        qk_norm: QkNorms::PerHead,
        ..AttentionBlock::read(config)?
    })
}

fn read_hyper_connections(reader: &mut Reader<'_>) -> Result<()> {
    let streams = reader.size("hyper_connection.count", "hc_count", None)?;
    let rank = reader.size("hyper_connection.low_rank", "hc_lowrank", None)?;
    reader.storage.fusions.extend([
        Fusion::stacked("hc_attn_down_inject", &[("hc_attn_down", rank), ("hc_attn_inject", streams)]),
        Fusion::stacked("hc_ffn_down_inject", &[("hc_ffn_down", rank), ("hc_ffn_inject", streams)]),
    ]);
    Ok(())
}

fn write_hyper_connections(writer: &mut Writer<'_>) -> WriteResult {
    writer.size("hyper_connection.count", "hc_count")?;
    writer.size("hyper_connection.low_rank", "hc_lowrank")
}

/// Nothing here is required, as a draft head has no use for it. The model asks for what it lacks.
fn read_indexer(reader: &mut Reader<'_>) -> Result<()> {
    const RELEASED_RATIO: usize = 4;
    for (key, setting) in INDEXER_SIZES {
        reader.config[setting] = reader.keys.get::<Value>(key)?.into();
    }
    let mut sparse = reader.keys.get::<Vec<usize>>(RATIOS)?.into_iter().flatten().filter(|&ratio| ratio > 0);
    // Under a transformers that renames the sparse layers, the converter gives a ratio to the head at most.
    let first = sparse.next().unwrap_or(RELEASED_RATIO);
    if sparse.any(|ratio| ratio != first) {
        return Err(reader.keys.refuse(RATIOS, "every sparse layer must have the same"));
    }
    reader.config["indexer_compress_ratio"] = first.into();
    Ok(())
}

fn write_indexer(writer: &mut Writer<'_>) -> WriteResult {
    INDEXER_SIZES.into_iter().try_for_each(|(key, setting)| writer.size(key, setting))?;
    let ratio = writer.config().size("indexer_compress_ratio", None)? as i32;
    let sparse = writer.blocks_with("self_attn.indexer.k_proj.weight");
    writer.keys.set(RATIOS, Vec::from_iter(sparse.into_iter().map(|sparse| if sparse { ratio } else { 0 })));
    Ok(())
}

fn ngrams(model: &Model) -> impl Iterator<Item = &Ngram> {
    model.whole.ops.iter().filter_map(|op| if let Op::Ngram(ngram) = op { Some(ngram) } else { None })
}

fn read_ngrams(reader: &mut Reader<'_>) -> Result<()> {
    const LAYERS: &str = "ple.layers";
    let layer = match reader.keys.get::<Vec<u32>>(LAYERS)?.as_deref() {
        None | Some([]) => return Ok(()),
        Some(&[layer]) => layer,
        Some(_) => return Err(reader.keys.refuse(LAYERS, "a file has one n-gram table, so one layer can have it")),
    };
    reader.config["ple_layer_ids"] = vec![u64::from(layer) + 1].into();
    let tokens = reader.size("ple.ngram_size", "ngram_size", None)?;
    let heads = (tokens - 1) * reader.size("ple.heads_per_ngram", "heads_per_ngram", None)?;
    let cols = reader.keys.size("embedding_length_per_layer_input", None)?;
    reader.config["ple_embed_dim"] = heads.saturating_mul(cols).into();
    reader.config["eos_token_id"] = reader.keys.get::<u32>("ple.eos_token_id")?.into();
    // The hash's constants are read with the table.
    reader.size("ple.conv_kernel", "ple_conv_kernel_size", None).map(drop)
}

fn write_ngrams(writer: &mut Writer<'_>) -> WriteResult {
    let ngram = match Vec::from_iter(ngrams(writer.model))[..] {
        [] => return Ok(()),
        [only] => only,
        _ => return inexpressible("more than one n-gram table"),
    };
    let layers = (0..).zip(writer.blocks_with("ple.conv1d.weight")).filter_map(|(layer, has)| has.then_some(layer));
    writer.keys.set("ple.layers", Vec::<i32>::from_iter(layers));
    writer.size("ple.ngram_size", "ngram_size")?;
    writer.size("ple.heads_per_ngram", "heads_per_ngram")?;
    writer.size("ple.conv_kernel", "ple_conv_kernel_size")?;
    writer.keys.set("ple.eos_token_id", ngram.boundary);
    writer.keys.set("embedding_length_per_layer_input", ngram.table.cols);
    writer.keys.set("ple.layer_multipliers", ngram.multipliers.clone());
    writer.keys.set("ple.head_offsets", Vec::from_iter(ngram.heads.iter().map(|rows| u64::from(rows.start))));
    writer.keys.set("ple.head_vocab_sizes", Vec::from_iter(ngram.heads.iter().map(|rows| rows.len() as u64)));
    Ok(())
}

fn respell_config(model: &Model, config: &mut Map<String, Value>) {
    (QWEN3_5_MOE.respell_config)(model, config);
    config.insert("indexer_kv_heads".into(), 1.into());
    config.extend(ngrams(model).next().map(|ngram| ("ngram_vocab_size_base".into(), ngram.heads[0].len().into())));
}
