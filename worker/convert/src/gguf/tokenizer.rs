//! The tokenizer, chat template and sampling defaults as GGUF's metadata.

use std::collections::HashMap;

use serde_json::{Value, json};
use spillway_checkpoint::ModelMetadata;
use spillway_checkpoint::gguf::writer::Metadata;
use spillway_checkpoint::gguf::{EXTRA_GENERATION_CONFIG, WHOLE_TOKENIZER, gguf_pre_tokenizer};

use crate::canonical::EMBEDDING;
use crate::{CanonicalModel, Error, Planner, Result};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

pub fn describe(source: &CanonicalModel, keys: &mut Metadata, planner: &mut Planner<'_>) -> Result<()> {
    let (metadata, rows) = (&source.metadata, source.weight(EMBEDDING)?.matrix.rows);
    let json: Value = serde_json::from_slice(&metadata.tokenizer).map_err(Error::new)?;
    let (texts, types) = vocabulary(&json, rows);
    if metadata.vocabulary > rows {
        planner.note(format_args!("the tokens from {rows} on are left out, as the embedding has no rows for them"));
    }
    keys.prefix = "tokenizer.ggml.".into();
    let is_native = model(&json, &texts, keys);
    let unnamed_stops = roles(metadata, &json, &texts, keys);
    keys.set("tokens", texts);
    keys.set("token_type", types);
    keys.prefix.clear();
    generation(metadata, &unnamed_stops, keys, planner);
    keys.set_any("tokenizer.chat_template", metadata.chat_template.as_deref());
    if !is_native {
        planner
            .note("GGUF has no name for this kind of tokenizer, so it is stored whole; llama.cpp takes only token ids");
        keys.set(WHOLE_TOKENIZER, String::from_utf8_lossy(&metadata.tokenizer).as_ref());
    }
    Ok(())
}

/// The generation settings, and the stop tokens that have no role.
fn generation(metadata: &ModelMetadata, stop_ids: &[usize], keys: &mut Metadata, planner: &mut Planner<'_>) {
    keys.set_any("general.sampling.temp", metadata.temperature);
    keys.set_any("general.sampling.top_k", metadata.top_k.map(|count| i32::try_from(count).unwrap_or(0)));
    keys.set_any("general.sampling.top_p", metadata.top_p);
    keys.set_any("general.sampling.min_p", metadata.min_p);
    keys.set_any("general.sampling.penalty_repeat", metadata.repetition_penalty);
    let suppressed = Vec::from_iter(metadata.suppressed_ids().map(|id| id as i32));
    keys.set_any("tokenizer.ggml.suppress_tokens", Some(suppressed).filter(|ids| !ids.is_empty()));

    let written = ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"];
    let mut rest = metadata.generation_config();
    rest.retain(|key, _| !written.contains(&key.as_str()));
    if !stop_ids.is_empty() {
        rest.insert("eos_token_id".into(), json!(stop_ids));
    }
    if !rest.is_empty() {
        let names = Vec::from_iter(rest.keys().map(String::as_str)).join(", ");
        planner.note(format_args!("GGUF has no key for some of the model's {names}, so only Spillway will read that"));
        keys.set(EXTRA_GENERATION_CONFIG, Value::Object(rest).to_string());
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A stage's own stages if it is a sequence, none if it is null, and otherwise itself.
fn stages(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].into_iter().find_map(|key| stage.get(key)) {
        Some(list) => items(list).flat_map(stages).collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

/// The text and the type of each row of the embedding.
fn vocabulary(json: &Value, rows: usize) -> (Vec<String>, Vec<i32>) {
    let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let mut put = |id: Option<u64>, text: &str, kind| {
        if let Some(token) = id.and_then(|id| tokens.get_mut(id as usize)) {
            *token = (text.into(), kind);
        }
    };
    let model = &json["model"];
    let mapped = model["vocab"].as_object().into_iter().flatten().map(|(text, id)| (text.as_str(), id.as_u64()));
    let listed = items(&model["vocab"]).zip(0..).filter_map(|(pair, id)| Some((pair[0].as_str()?, Some(id))));
    for (text, id) in mapped.chain(listed) {
        let is_byte = model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x");
        put(id, text, if is_byte { BYTE } else { NORMAL });
    }
    for token in items(&json["added_tokens"]) {
        let text = token["content"].as_str().unwrap_or_default();
        // llama.cpp holds these to be special too, although tokenizers often leave them unmarked.
        let is_special = token["special"] == true || text.starts_with("<|") && text.ends_with("|>");
        put(token["id"].as_u64(), text, if is_special { CONTROL } else { USER_DEFINED });
    }
    tokens.into_iter().unzip()
}

/// Describes how text is cut and merged, and says whether GGUF has the words for it.
fn model(json: &Value, texts: &[String], keys: &mut Metadata) -> bool {
    let merges = items(&json["model"]["merges"]).map(|merge| match merge.as_str() {
        Some(both) => both.split_once(' '),
        None => merge[0].as_str().zip(merge[1].as_str()),
    });
    let merges: Option<Vec<(&str, &str)>> = merges.collect::<Option<_>>().filter(|_| json["model"]["type"] == "BPE");
    let (normalizers, cutters) = (stages(&json["normalizer"]), stages(&json["pre_tokenizer"]));
    let is_metaspace = |stage: &&Value| match stage["type"].as_str() {
        Some("Prepend") => stage["prepend"] == "▁",
        Some("Replace") => stage["content"] == "▁",
        // Gemma cuts at spaces, of which its normalizer has left none.
        Some("Split") => stage["pattern"]["String"] == " " && normalizers.iter().any(|it| it["type"] == "Replace"),
        kind => kind == Some("Metaspace"),
    };
    let listed = |merges: &[(&str, &str)]| Vec::from_iter(merges.iter().map(|(left, right)| format!("{left} {right}")));
    let both = || normalizers.iter().chain(&cutters);
    match (merges, gguf_pre_tokenizer(json)) {
        (Some(merges), Some((name, composes))) if normalizers.iter().all(|stage| stage["type"] == "NFC") => {
            keys.set("model", "gpt2");
            keys.set("pre", name);
            keys.set_any("normalizer.nfc", Some(!normalizers.is_empty()).filter(|&nfc| nfc != composes));
            keys.set("merges", listed(&merges));
        }
        (Some(merges), _)
            if json["model"]["byte_fallback"] == true && both().next().is_some() && both().all(is_metaspace) =>
        {
            // SentencePiece forms the piece with the best score first, and a tokenizer.json that of the first merge.
            let ranks = merges.iter().enumerate().rev().map(|(rank, &(left, right))| ([left, right].concat(), rank));
            let ranks: HashMap<String, usize> = ranks.collect();
            let score = |text: &String| -(ranks.get(text).copied().unwrap_or(merges.len()) as f32);
            let prepends = |stage: &&Value| match stage["type"].as_str() {
                Some("Metaspace") => stage["prepend_scheme"] != "never" && stage["add_prefix_space"] != false,
                kind => kind == Some("Prepend"),
            };
            let is_gemma = cutters.iter().any(|stage| stage["type"] == "Split") && !both().any(prepends);
            keys.set("model", if is_gemma { "gemma4" } else { "llama" });
            keys.set_any("pre", (!is_gemma).then_some("default"));
            keys.set_any("merges", is_gemma.then(|| listed(&merges)));
            keys.set("scores", Vec::from_iter(texts.iter().map(score)));
            keys.set("add_space_prefix", both().any(prepends));
        }
        _ => {
            keys.set("model", "none");
            return false;
        }
    }
    true
}

/// The tokens that start, end and pad. Returns the stop tokens beyond the three that GGUF can name.
fn roles(metadata: &ModelMetadata, json: &Value, texts: &[String], keys: &mut Metadata) -> Vec<usize> {
    let named = |role: &str| {
        let text = metadata.special_tokens.get(role)?;
        texts.iter().rposition(|token| token == text)
    };
    let template = stages(&json["post_processor"]).into_iter().find(|stage| stage["type"] == "TemplateProcessing");
    let [first, last] = [true, false].map(|first| {
        let (template, pieces) = (template?, template?["single"].as_array()?);
        let name = (if first { pieces.first() } else { pieces.last() })?["SpecialToken"]["id"].as_str()?;
        template["special_tokens"][name]["ids"][0].as_u64().map(|id| id as usize)
    });
    let stops = || metadata.stop_ids.iter().map(|&id| id as usize).filter(|&id| id < texts.len());
    let eos = last.or(named("eos_token")).or(stops().next());
    keys.set_any("bos_token_id", first.or(named("bos_token")));
    keys.set_any("eos_token_id", eos);
    keys.set_any("unknown_token_id", named("unk_token"));
    keys.set_any("padding_token_id", named("pad_token"));
    keys.set("add_bos_token", first.is_some());
    keys.set("add_eos_token", last.is_some());
    let mut others = stops().filter(|&id| Some(id) != eos);
    keys.set_any("eot_token_id", others.next());
    keys.set_any("eom_token_id", others.next());
    others.collect()
}
