//! Log-probabilities, as OpenAI writes them.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::events::LazyArrays;
use super::reply::Token;
use crate::chat::Model;

/// JSON has no infinity, so this stands for an impossible token.
const MIN_LOGPROB: f32 = -9999.0;

/// The tokens of a chat or of a response.
pub fn entries(model: &Arc<Model>, tokens: Vec<Token>, arrays: &mut LazyArrays) -> Value {
    let model = model.clone();
    arrays.add(tokens.into(), move |token| entry(&model, token))
}

fn entry(model: &Model, token: &Token) -> Value {
    let entry = |id, logprob: Option<f32>| json!({"token": label(model, id), "logprob": logprob.map(finite), "bytes": model.vocabulary.bytes(id, false)});
    let mut chosen = entry(token.id, token.logprob);
    chosen["top_logprobs"] = token.top.iter().map(|other| entry(other.id, Some(other.logprob))).collect();
    chosen
}

/// All the tokens of a plain completion.
pub fn columns(model: &Arc<Model>, tokens: Vec<Token>, arrays: &mut LazyArrays) -> Value {
    let tokens = Arc::new(tokens);
    let mut column = |cell: fn(&Model, &Token) -> Value| {
        let model = model.clone();
        arrays.add(tokens.clone(), move |token| cell(&model, token))
    };
    Value::from_iter([
        ("tokens", column(|model, token| label(model, token.id).into())),
        ("token_logprobs", column(|_, token| token.logprob.map(finite).into())),
        ("top_logprobs", column(|model, token| alternatives(model, token).into())),
        ("text_offset", column(|_, token| token.offset.into())),
    ])
}

/// The chosen token is always listed. Where two tokens read the same, the likelier one is.
fn alternatives(model: &Model, token: &Token) -> Option<Map<String, Value>> {
    let mut top = Map::new();
    let others = token.top.iter().map(|other| (other.id, other.logprob));
    for (id, logprob) in others.chain([(token.id, token.logprob?)]) {
        top.entry(label(model, id)).or_insert(finite(logprob).into());
    }
    Some(top)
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
