//! DeepSeek-V3.2, and GLM-5 to 5.3: DeepSeek-V3's layers with a token indexer (DSA). From GLM-5.2 on, most layers share
//! the selection of an earlier one.

use serde_json::Value;
use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use super::deepseek_v3::{DEEPSEEK_V3, ROUTING, SCHEMA, add_mtp, build_with};
use crate::builder::{layer_list, layer_types};
use crate::gguf::{self, Mapping, Reader, WriteResult, Writer};
use crate::layers::mla::{Indexing, MlaBlock};
use crate::{Architecture, Model};

pub const DEEPSEEK_V32: Architecture = Architecture {
    schema: Schema {
        model_type: "deepseek_v32",
        title: "DeepSeek-V3.2",
        chat_template: Some(include_str!("deepseek_v32.jinja")),
        gguf: GgufSchema { name: "deepseek32", ..SCHEMA.gguf },
        ..SCHEMA
    },
    class: "DeepseekV32ForCausalLM",
    build: |checkpoint| build_with(checkpoint, &attention(checkpoint.config(), false)?, |_| Indexing::Own),
    add_mtp: Some(|model, head| add_mtp(model, head, &attention(head.config(), false)?)),
    gguf_keys: &[gguf::MLA, gguf::SIGMOID_MOE, ROUTING, INDEX_HEADS, INDEX_DIM, INDEX_BUDGET],
    ..DEEPSEEK_V3
};

pub const GLM_MOE_DSA: Architecture = Architecture {
    schema: Schema {
        model_type: "glm_moe_dsa",
        title: "GLM-5",
        defaults: GLM_DEFAULTS,
        gguf: GgufSchema { name: "glm-dsa", ..SCHEMA.gguf },
        ..SCHEMA
    },
    class: "GlmMoeDsaForCausalLM",
    build: build_glm,
    add_mtp: Some(|model, head| add_mtp(model, head, &attention(head.config(), true)?)),
    gguf_keys: &[
        gguf::MLA,
        gguf::SIGMOID_MOE,
        ROUTING,
        INDEX_HEADS,
        INDEX_DIM,
        INDEX_BUDGET,
        Mapping::Custom { read: read_indexer_types, write: write_indexer_types },
    ],
    ..DEEPSEEK_V3
};

const GLM_DEFAULTS: &str = r#"{
    "kv_lora_rank": 512, "q_lora_rank": 2048, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
    "n_shared_experts": 1, "routed_scaling_factor": 2.5, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
    "norm_topk_prob": true, "rope_interleave": true, "rms_norm_eps": 1e-5, "index_topk": 2048, "index_head_dim": 128,
    "index_n_heads": 32
}"#;
const INDEX_HEADS: Mapping = Mapping::Size("attention.indexer.head_count", "index_n_heads");
const INDEX_DIM: Mapping = Mapping::Size("attention.indexer.key_length", "index_head_dim");
const INDEX_BUDGET: Mapping = Mapping::Size("attention.indexer.top_k", "index_topk");
const TYPES: &str = "indexer_types";
const PATTERN: &str = "index_topk_pattern";
const GGUF_TYPES: &str = "attention.indexer.types";
const KINDS: [&str; 2] = ["shared", "full"];
/// GLM-5.2's context, which is all that sets its first GGUF files apart from GLM-5.1's.
const SHARING_CONTEXT: usize = 1 << 20;

fn attention(config: &Settings, interleaved: bool) -> Result<MlaBlock> {
    layer_types(config, &["indexed_attention", "deepseek_sparse_attention"])?;
    config.only("indexer_rope_interleave", &[interleaved])?;
    MlaBlock::with_indexer(config, interleaved)
}

fn build_glm(checkpoint: &Checkpoint) -> Result<Model> {
    let (mla, own) = (attention(checkpoint.config(), true)?, own_indexers(checkpoint.config())?);
    build_with(checkpoint, &mla, |layer| if own[layer] { Indexing::Own } else { Indexing::Shared })
}

/// For each layer, whether it makes a selection of its own. A list comes before a pattern, and that before a period.
fn own_indexers(config: &Settings) -> Result<Vec<bool>> {
    let key = [TYPES, PATTERN].into_iter().find(|key| config.value(key).is_some()).unwrap_or("index_skip_topk_offset");
    let layers = config.size("num_hidden_layers", None)?;
    let own: Vec<bool> = match config.value(key) {
        Some(Value::String(letters)) if key == PATTERN => {
            if letters.len() != layers || !letters.chars().all(|letter| "FS".contains(letter)) {
                return Err(config.refuse(key, format_args!("it must have an F or an S for each of {layers} layers")));
            }
            letters.chars().map(|letter| letter == 'F').collect()
        }
        _ if [TYPES, PATTERN].contains(&key) => {
            layer_list(config, key, &KINDS)?.into_iter().flatten().map(|kind| kind == "full").collect()
        }
        _ => {
            let period = config.get::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
            let offset = config.get::<usize>(key)?.unwrap_or(2);
            (0..layers).map(|layer| (layer + 1).saturating_sub(offset).is_multiple_of(period)).collect()
        }
    };
    if !own[0] {
        return Err(config.refuse(key, "the first layer has no earlier one whose selection it could share"));
    }
    Ok(own)
}

fn read_indexer_types(reader: &mut Reader<'_>) -> Result<()> {
    let layers = reader.storage.layers;
    if let Some(own) = reader.keys.get::<Vec<bool>>(GGUF_TYPES)? {
        reader.config[TYPES] = own.iter().take(layers).map(|&own| KINDS[usize::from(own)]).collect();
    } else if reader.keys.size("context_length", None)? >= SHARING_CONTEXT {
        (reader.config["index_topk_freq"], reader.config["index_skip_topk_offset"]) = (4.into(), 3.into());
    }
    Ok(())
}

fn write_indexer_types(writer: &mut Writer<'_>) -> WriteResult {
    writer.keys.set(GGUF_TYPES, own_indexers(writer.config())?);
    Ok(())
}
