//! Mistral and Ministral: Llama with a sliding window. Ministral 3 sharpens attention with the position.
//!
//! Mistral 3 is one of these beside a vision tower.

use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema, Settings};

use super::llama;
use crate::builder::{Style, decoder};
use crate::gguf::{self, Keys, Mapping, Reader};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::layers::rope::TEMPERATURE_BETA;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const MISTRAL: Architecture = Architecture {
    schema: Schema {
        model_type: "mistral",
        title: "Mistral",
        defaults: r#"{"num_key_value_heads": 8, "sliding_window": 4096}"#,
        gguf: llama::GGUF,
        ..Schema::DEFAULT
    },
    gguf_keys: &[
        gguf::DENSE_FFN,
        Mapping::Custom { read: read_window, write: |writer| writer.sliding_window(|_| true, false) },
    ],
    gguf_matches: has_window,
    ..Architecture::new("MistralForCausalLM", build)
};

pub const MINISTRAL: Architecture = Architecture {
    schema: Schema { model_type: "ministral", title: "Ministral", ..MISTRAL.schema },
    class: "MinistralForCausalLM",
    gguf_matches: |_| Ok(false),
    ..MISTRAL
};

/// GGUF has every Mistral 3 under this name, whichever its language model.
pub const MINISTRAL3: Architecture = Architecture {
    schema: Schema {
        model_type: "ministral3",
        title: "Ministral 3",
        defaults: MINISTRAL3_DEFAULTS,
        gguf: GgufSchema { name: "mistral3", ..llama::GGUF },
        ..Schema::DEFAULT
    },
    own_settings: &[(TEMPERATURE_BETA, &[0.0])],
    gguf_keys: &[gguf::DENSE_FFN, gguf::OPTIONAL_WINDOW, gguf::TEMPERATURE],
    ..Architecture::new("Ministral3ForCausalLM", |checkpoint| {
        let config = checkpoint.config();
        SlidingWindows::everywhere(config, SlidingWindows::size(config)?).and_then(|_| build(checkpoint))
    })
};

const MINISTRAL3_DEFAULTS: &str = r#"{
    "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1,
        "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
    }
}"#;
const WINDOW: &str = "attention.sliding_window";
/// A model's hidden size, FFN size and KV heads, and its RoPE base. llama.cpp's converter drops the window, so the
/// published models that have one are known by these.
type Shape = ([usize; 3], f64);
/// Mistral 7B v0.1 and its fine-tunes. Later versions have no window, and like Llama 3 a larger base.
const MISTRAL_7B: Shape = ([4096, 14336, 8], 1e4);
const MISTRAL_7B_WINDOW: usize = 4096;
const MINISTRAL_8B: Shape = ([4096, 12288, 8], 1e8);
const MINISTRAL_8B_WINDOW: usize = 32768;

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only("attention_bias", &[false])?;
    let windows = SlidingWindows::by_layer(config, SlidingWindows::size(config)?, |_| true)?;
    let attention = AttentionBlock::windowed(config, windows)?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}

fn shape(keys: &Keys<'_>) -> Result<Shape> {
    let kv_heads = keys.size("attention.head_count_kv", Some(keys.size("attention.head_count", None)?))?;
    let sizes = [keys.size("embedding_length", None)?, keys.size("feed_forward_length", None)?, kv_heads];
    Ok((sizes, keys.positive("rope.freq_base", Some(10_000.0))?))
}

fn has_window(keys: &Keys<'_>) -> Result<bool> {
    // llama.cpp's converter has written both keys or neither. `spillway convert` keeps a window.
    let is_ours = keys.metadata.value("general.type").is_some() && keys.metadata.value("general.size_label").is_none();
    let window = keys.get::<f64>(WINDOW)?;
    if is_ours || window.is_some() {
        return Ok(window.is_some_and(|window| window != 0.0));
    }
    match shape(keys)? {
        MISTRAL_7B | MINISTRAL_8B => Ok(true),
        (_, theta) if theta == MISTRAL_7B.1 && is_named_mistral(keys.metadata) => {
            let why = "this is a Mistral model, and llama.cpp's converter drops their sliding window; serve the \
                       original, convert it with `spillway convert`, or add the key, with 0 for no window";
            Err(keys.refuse(WINDOW, why))
        }
        _ => Ok(false),
    }
}

/// Whether the model's name, or that of a model that it was made from, says so.
fn is_named_mistral(metadata: &Settings) -> bool {
    let names = metadata.entries().filter(|(key, _)| key.starts_with("general.") && key.ends_with("name"));
    names.filter_map(|(_, name)| name.as_str()).any(|name| name.to_lowercase().contains("mistral"))
}

fn read_window(reader: &mut Reader<'_>) -> Result<()> {
    if reader.keys.get::<f64>(WINDOW)?.is_some() {
        return reader.sliding_window();
    }
    if shape(&reader.keys)? == MISTRAL_7B {
        reader.config["sliding_window"] = MISTRAL_7B_WINDOW.into();
    } else {
        // Which layers slide is lost too. Within the window, the model is a Llama.
        let context = reader.keys.size("context_length", None)?;
        reader.config["max_position_embeddings"] = context.min(MINISTRAL_8B_WINDOW).into();
        reader.config["model_type"] = llama::LLAMA.schema.model_type.into();
    }
    Ok(())
}
