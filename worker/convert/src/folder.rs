//! The small files of a model's folder: copied where the source has them, and otherwise made from its metadata.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use spillway_models::gguf::{INTERLEAVED_HEADS, respell_config};

use crate::part::{File, Part};

use crate::{CanonicalModel, Error, Result};

const TOKENIZER_FILES: [&str; 7] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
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
    files.extend(copies(source, &["LICENSE"])?);
    // From any other source, the tokenizer that is written says itself which tokens are special.
    if source.checkpoint.folder().is_some_and(|folder| folder.join("tokenizer.json").is_file()) {
        files.extend(copies(source, &TOKENIZER_FILES)?);
    } else {
        let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false});
        settings["model_max_length"] = source.config.size("max_position_embeddings", None)?.into();
        metadata.special_tokens.iter().for_each(|(role, text)| settings[role] = text.as_str().into());
        files.push(json_file("tokenizer_config.json", &settings));
    }
    // It wins over a template in the other files, and has any that is for tools within it.
    files.extend(metadata.chat_template.clone().map(|template| File::of_bytes("chat_template.jinja", template)));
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
    let kept = source
        .checkpoint
        .stored_config()
        .entries()
        .filter(|(key, _)| ![INTERLEAVED_HEADS, "quantization_config"].contains(&key.as_str()));
    let mut config = Value::Object(kept.map(|(key, value)| (key.clone(), value.clone())).collect());
    if source.checkpoint.gguf_metadata().is_some() {
        config = respell(source, normalize_json(config))?;
    }
    config["model_type"] = source.model.architecture.text_model_type().into();
    config["architectures"] = json!([source.model.architecture.class]);
    if source.schema().mtp_as_layer || source.schema().defaults.contains("num_nextn_predict_layers") {
        config["num_nextn_predict_layers"] = u32::from(source.has_draft_head()).into();
    } else if source.has_draft_head() || config.get("mtp_num_hidden_layers").is_some() {
        config["mtp_num_hidden_layers"] = u32::from(source.has_draft_head()).into();
    }
    Ok(config)
}

/// Turns the settings that were read from a GGUF file into those that its model was published with.
fn respell(source: &CanonicalModel, mut config: Value) -> Result<Value> {
    if let Some(config) = config.as_object_mut() {
        respell_config(&source.model, &source.checkpoint, config).map_err(Error::new)?;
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
