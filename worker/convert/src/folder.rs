//! The small files of a model's folder: copied where the source has them, and otherwise made from its metadata.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use spillway_checkpoint::{INTERLEAVED_HEADS, ROPE_FREQS};

use crate::part::{File, Part};
use crate::rotary::Rotary;
use crate::{CanonicalModel, Error, Result};

const TOKENIZER_FILES: [&str; 9] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "LICENSE",
];

/// By `model_type`, transformers' class without its `ForCausalLM`.
const CLASSES: [(&str, &str); 12] = [
    ("llama", "Llama"),
    ("granitemoe", "GraniteMoe"),
    ("gpt_oss", "GptOss"),
    ("mistral", "Mistral"),
    ("ministral", "Ministral"),
    ("mixtral", "Mixtral"),
    ("qwen2", "Qwen2"),
    ("qwen3", "Qwen3"),
    ("qwen3_moe", "Qwen3Moe"),
    ("qwen3_5", "Qwen3_5"),
    ("qwen3_5_moe", "Qwen3_5Moe"),
    ("qwen4_exp", "Qwen4Exp"),
];

pub fn json_file(name: &str, value: &Value) -> File {
    File::of_bytes(name, format!("{value:#}\n"))
}

/// Those of the named files that the source's folder has.
pub fn copies(source: &CanonicalModel, names: &[&str]) -> Result<Vec<File>> {
    let paths = source.checkpoint.folder().into_iter().flat_map(|folder| names.iter().map(|it| (it, folder.join(it))));
    let copy = |(name, path): (&&str, std::path::PathBuf)| {
        let blob = spillway_ir::Blob::open(&path).map_err(Error::io("read", &path))?;
        Ok(File { name: (*name).into(), parts: vec![Part::blob(blob)] })
    };
    paths.filter(|(_, path)| path.is_file()).map(copy).collect()
}

/// The tokenizer, the chat template and the generation settings.
pub fn tokenizer_files(source: &CanonicalModel) -> Result<Vec<File>> {
    let metadata = &source.metadata;
    // The metadata's has any wrong split pattern corrected.
    let mut files = vec![File::of_bytes("tokenizer.json", metadata.tokenizer.clone())];
    if source.checkpoint.folder().is_some() {
        files.extend(copies(source, &TOKENIZER_FILES)?);
    } else {
        let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false});
        settings["model_max_length"] = source.config.size("max_position_embeddings", None)?.into();
        metadata.special_tokens.iter().for_each(|(role, text)| settings[role] = text.as_str().into());
        files.push(json_file("tokenizer_config.json", &settings));
        files.extend(metadata.chat_template.clone().map(|template| File::of_bytes("chat_template.jinja", template)));
    }
    files.extend(generation_config(source)?);
    Ok(files)
}

/// The source's own file, or else one of what its metadata or its `config.json` says.
fn generation_config(source: &CanonicalModel) -> Result<Option<File>> {
    const NAME: &str = "generation_config.json";
    let (own, mut settings) = (copies(source, &[NAME])?.pop(), source.metadata.generation_config());
    if own.is_some() || settings.is_empty() && source.checkpoint.folder().is_some() {
        return Ok(own);
    }
    settings.insert("eos_token_id".into(), json!(source.metadata.stop_ids));
    Ok(Some(json_file(NAME, &normalize_json(settings.into()))))
}

/// The source's own `config.json`, if it has one.
pub fn published_config(source: &CanonicalModel) -> Option<Value> {
    let read = |folder: &Path| fs::read_to_string(folder.join("config.json")).ok();
    serde_json::from_str(source.checkpoint.folder().and_then(read)?.trim_start_matches('\u{feff}')).ok()
}

/// The `config.json` of the language model alone, unquantized, with its weights as [`CanonicalModel`] has them.
pub fn config(source: &CanonicalModel) -> Result<Value> {
    let kept =
        source.config.entries().filter(|(key, _)| ![INTERLEAVED_HEADS, "quantization_config"].contains(&key.as_str()));
    let mut config = Value::Object(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
    if source.checkpoint.gguf_metadata().is_some() {
        config = respell(source, normalize_json(config))?;
    }
    config["model_type"] =
        [source.architecture.as_str(), if source.is_hybrid() { "_text" } else { "" }].concat().into();
    if let Some((_, class)) = CLASSES.iter().find(|(known, _)| *known == source.architecture) {
        config["architectures"] = json!([format!("{class}ForCausalLM")]);
    }
    if source.has_draft_head() || config.get("mtp_num_hidden_layers").is_some() {
        config["mtp_num_hidden_layers"] = u32::from(source.has_draft_head()).into();
    }
    Ok(config)
}

/// Turns the settings that were read from a GGUF file into those that its model was published with.
fn respell(source: &CanonicalModel, mut config: Value) -> Result<Value> {
    let take = |object: &mut Value, key: &str| object.as_object_mut().and_then(|object| object.shift_remove(key));
    let (rotary, mut rope) = (Rotary::read(source)?, take(&mut config, "rope_parameters").unwrap_or_default());
    if rotary.kind == "default" {
        take(&mut rope, "factor");
    }
    if source.is_hybrid() {
        let (share, head) = (rope["partial_rotary_factor"].as_f64(), source.config.size("head_dim", None)? as f64);
        let exact = Some((2 * rotary.pairs) as f64 / head).filter(|share| (head * share) as usize == 2 * rotary.pairs);
        rope["partial_rotary_factor"] = exact.or(share).into();
        (rope["mrope_section"], rope["mrope_interleaved"]) = (rotary.sections.clone().into(), true.into());
        config["rope_parameters"] = rope;
    } else {
        // This is the spelling that every version of transformers reads.
        config["rope_theta"] = take(&mut rope, "rope_theta").into();
        take(&mut rope, "partial_rotary_factor");
        config["rope_scaling"] = (rotary.kind != "default").then_some(rope).into();
    }
    if source.checkpoint.contains(ROPE_FREQS) {
        config["rope_scaling"] = rotary.llama3(&source.checkpoint.vector(ROPE_FREQS, &[rotary.pairs])?)?;
    }
    if let Some(count) =
        source.architecture.starts_with("qwen").then(|| take(&mut config, "num_local_experts")).flatten()
    {
        config["num_experts"] = count;
    }
    if source.architecture == "qwen4_exp" {
        config["indexer_kv_heads"] = 1.into();
    }
    if let Some((_, ngram)) = source.ngrams().next() {
        config["ngram_vocab_size_base"] = ngram.heads[0].len().into();
    }
    let metadata = source.checkpoint.gguf_metadata();
    for role in ["bos", "eos"].map(|role| format!("{role}_token_id")) {
        let id = metadata.and_then(|metadata| metadata.get::<u32>(&format!("tokenizer.ggml.{role}")).ok()?);
        // An n-gram's boundary is the one that counts.
        if config[&role].is_null() {
            config[&role] = id.filter(|&id| (id as usize) < source.metadata.vocabulary).into();
        }
    }
    Ok(config)
}

/// Drops what is null, and writes numbers that went through f32 as briefly as they were written before.
fn normalize_json(value: Value) -> Value {
    match value {
        Value::Object(object) => {
            let present = object.into_iter().filter(|(_, value)| !value.is_null());
            Map::from_iter(present.map(|(key, value)| (key, normalize_json(value)))).into()
        }
        Value::Number(ref number) if number.is_f64() => {
            let single = number.as_f64().filter(|&it| f64::from(it as f32) == it).map(|it| it as f32);
            single.and_then(|single| single.to_string().parse::<f64>().ok()).map_or(value, Value::from)
        }
        other => other,
    }
}
