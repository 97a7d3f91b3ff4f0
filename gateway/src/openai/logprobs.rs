//! Log-probabilities, as OpenAI writes them.

use serde_json::{Map, Value, json};

use crate::model::Model;
use crate::reply::{Part, Token};

/// JSON has no infinity, so this stands for an impossible token.
const MIN_LOGPROB: f32 = -9999.0;

/// One token of a chat or of a response.
pub fn entry(model: &Model, token: &Token) -> Value {
    let entry = |id, logprob: Option<f32>| json!({"token": label(model, id), "logprob": logprob.map(finite), "bytes": model.vocabulary.bytes(id, false)});
    let mut chosen = entry(token.id, token.logprob);
    chosen["top_logprobs"] = token.top.iter().map(|other| entry(other.id, Some(other.logprob))).collect();
    chosen
}

/// All the tokens of a plain completion.
pub fn columns(model: &Model, part: &Part) -> Value {
    // The chosen token is always listed. Where two tokens read the same, the likelier one is.
    let top = |token: &Token| {
        let mut top = Map::new();
        let others = token.top.iter().map(|other| (other.id, other.logprob));
        for (id, logprob) in others.chain([(token.id, token.logprob?)]) {
            top.entry(label(model, id)).or_insert(finite(logprob).into());
        }
        Some(top)
    };
    Value::from_iter([
        ("tokens", part.tokens().map(|token| label(model, token.id)).collect::<Value>()),
        ("token_logprobs", part.tokens().map(|token| token.logprob.map(finite)).collect()),
        ("top_logprobs", part.tokens().map(top).collect()),
        ("text_offset", part.tokens().map(|token| token.offset).collect()),
    ])
}

/// A token that is not whole characters is spelt in escapes, which keeps different ones apart.
pub fn label(model: &Model, id: u32) -> String {
    String::from_utf8(model.vocabulary.bytes(id, false)).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".into(), |label, byte| format!("{label}\\x{byte:02x}"))
    })
}

fn finite(logprob: f32) -> f32 {
    logprob.max(MIN_LOGPROB)
}
