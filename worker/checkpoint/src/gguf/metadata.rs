//! The tokenizer, chat template and sampling defaults that a file's metadata holds.

use std::collections::{BTreeMap, BTreeSet};

use super::sampling;
use super::tokenizer::{Kind, Tokenizer};
use crate::generation::token_ids;
use crate::{GgufSchema, ModelMetadata, Result, Settings, chat_template};

/// GGUF's name for each role, and the one that templates use.
const ROLES: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];

/// Conversion keeps only one of a model's stop tokens, so the others are known by their text.
const ENDINGS: [&str; 11] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|eot|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
];

pub fn read(metadata: &Settings, schema: &GgufSchema) -> Result<ModelMetadata> {
    let tokenizer = Tokenizer::read(metadata)?;
    let mut special_tokens = BTreeMap::new();
    for (role, name) in ROLES {
        special_tokens.extend(tokenizer.named(role)?.map(|token| (name.into(), token.text.into())));
    }
    let endings = tokenizer.tokens.iter().filter(|token| token.kind != Kind::Normal && ENDINGS.contains(&token.text));
    let mut stop_ids: BTreeSet<u32> = endings.map(|token| token.id).collect();
    for role in ["eos", "eot", "eom"] {
        stop_ids.extend(tokenizer.named(role)?.map(|token| token.id));
    }
    let largest = tokenizer.tokens.last().map_or(0, |last| last.id);
    let defaults = sampling::read(metadata, largest).map_err(crate::Error::of_generation_setting)?;
    // Ollama lists them all.
    stop_ids.extend(token_ids(metadata, "tokenizer.ggml.eos_token_ids", largest)?);
    stop_ids.extend(&defaults.stop_ids);
    Ok(ModelMetadata {
        tokenizer: tokenizer.to_json(schema)?,
        vocabulary: largest as usize + 1,
        chat_template: chat_template::combine(
            metadata.get("tokenizer.chat_template")?,
            metadata.get("tokenizer.chat_template.tool_use")?,
        ),
        special_tokens,
        stop_ids: stop_ids.into_iter().collect(),
        ..defaults
    })
}
