//! Ollama's converter writes a dialect of GGUF. This respells it as llama.cpp's, and leaves other files as they are.
//!
//! The weights need no change. Gated DeltaNet's value heads too are in llama.cpp's order.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::GgufTensor;
use crate::{Result, Settings};

const ARCHITECTURE: &str = "general.architecture";
/// How the tensors start that Ollama keeps in the model's own file: towers, projectors and an unconverted MTP head.
const COMPANIONS: [&str; 4] = ["v.", "a.", "mm.", "mtp."];
/// How some names end in Ollama's files, and in llama.cpp's.
const ENDINGS: [(&str, &str); 4] = [
    (".ssm_dt", ".ssm_dt.bias"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_out.bias", ".attn_output.bias"),
];

pub fn respell(metadata: &mut Settings, tensors: &mut BTreeMap<String, GgufTensor>) -> Result<()> {
    tensors.retain(|name, _| !COMPANIONS.iter().any(|start| name.starts_with(start)));
    let respelt = |name: &String| {
        let usual = ENDINGS.iter().find_map(|(own, usual)| Some([name.strip_suffix(own)?, usual].concat()))?;
        (!tensors.contains_key(&usual)).then(|| (name.clone(), usual))
    };
    for (own, name) in Vec::from_iter(tensors.keys().filter_map(respelt)) {
        let tensor = tensors.remove(&own).map(|tensor| (name.clone(), GgufTensor { name, ..tensor }));
        tensors.extend(tensor);
    }
    let architecture: String = metadata.get(ARCHITECTURE)?.unwrap_or_default();
    if architecture == "gptoss" {
        // Its gate and up rows alternate, which the name does not mean in other files.
        if let Some(fused) = tensors.values().find(|tensor| tensor.name.contains(".ffn_gate_up_exps.")) {
            return Err(fused.refuse("is in Ollama's first layout of gpt-oss; pull the model again"));
        }
        gpt_oss(metadata.values_mut());
    } else {
        other(metadata.values_mut(), &architecture);
    }
    Ok(())
}

/// Ollama's engine knows the rest without being told.
fn gpt_oss(keys: &mut Map<String, Value>) {
    let respelt = |(key, value): (String, _)| {
        (key.strip_prefix("gptoss.").map(|it| format!("gpt-oss.{it}")).unwrap_or(key), value)
    };
    *keys = std::mem::take(keys).into_iter().map(respelt).collect();
    keys.insert(ARCHITECTURE.into(), "gpt-oss".into());
    keys.entry("gpt-oss.rope.scaling.type").or_insert("yarn".into());
    let width = keys.get("gpt-oss.feed_forward_length").cloned().unwrap_or_default();
    keys.entry("gpt-oss.expert_feed_forward_length").or_insert(width);
    keys.insert("tokenizer.ggml.pre".into(), "gpt-4o".into());
}

fn other(keys: &mut Map<String, Value>, architecture: &str) {
    let key = |leaf: &str| format!("{architecture}.{leaf}");
    if let Some(normalizes) = keys.shift_remove(&key("norm_top_k_prob")) {
        keys.entry(key("expert_weights_norm")).or_insert(normalizes);
    }
    if let Some(Value::Array(sections)) = keys.get_mut(&key("rope.dimension_sections")) {
        sections.extend((sections.len() == 3).then(|| json!(0)));
    }
    // Gated DeltaNet's layers are those without KV heads. In llama.cpp's files, other hybrids have such a list too.
    let heads = key("attention.head_count_kv");
    let by_layer = keys.get(&heads).and_then(Value::as_array).filter(|_| architecture.starts_with("qwen3"));
    let Some(by_layer) = by_layer.cloned() else { return };
    let mut counts = by_layer.iter().filter(|count| **count != 0);
    if let Some(count) = counts.next().filter(|&first| counts.all(|count| count == first)) {
        keys.insert(heads, count.clone());
        keys.entry(key("attention.recurrent_layers")).or_insert(by_layer.iter().map(|count| *count == 0).collect());
    }
}
