//! Has a tokenizer start plain prompts with its BOS, for a model that needs one whatever its files say.

use serde_json::{Value, json};

/// The `tokenizer.json` that does so, unless this one puts tokens around a prompt already.
pub fn with_bos(tokenizer: &[u8], bos: &str) -> Option<Vec<u8>> {
    let mut whole: Value = serde_json::from_slice(tokenizer).ok()?;
    if whole["post_processor"].to_string().contains(r#""SpecialToken""#) {
        return None;
    }
    let id = whole["added_tokens"].as_array()?.iter().find(|token| token["content"] == bos)?["id"].clone();
    let template = json!([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    whole["post_processor"] = json!({
        "type": "TemplateProcessing", "single": template, "pair": template,
        "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
    });
    Some(whole.to_string().into())
}
