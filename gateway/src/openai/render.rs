//! From the parts of a reply to OpenAI's response bodies and chunks.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::parse::{Api, Shape};
use crate::error::ApiError;
use crate::generation::Finish;
use crate::model::Model;
use crate::reply::{Part, Token, Usage};

/// JSON has no infinity, so this stands for an impossible token.
const MIN_LOGPROB: f32 = -9999.0;

pub struct Renderer {
    pub shape: Shape,
    model: Arc<Model>,
    id: String,
    created: i64,
}

impl Renderer {
    pub fn new(shape: Shape, model: Arc<Model>) -> Self {
        let prefix = if shape.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{prefix}-{:032x}", fastrand::u128(..));
        Self { shape, model, id, created: chrono::Utc::now().timestamp() }
    }

    pub fn whole(&self, part: &Part, usage: Usage) -> String {
        self.envelope(Some(self.choice(part)), Some(usage))
    }

    /// The chunk that comes before any part, if the API has one.
    pub fn opening(&self) -> Option<String> {
        let delta = json!({"role": "assistant", "content": ""});
        let choice = json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": null});
        (self.shape.api == Api::Chat).then(|| self.envelope(Some(choice), None))
    }

    pub fn chunk(&self, part: &Part) -> String {
        self.envelope(Some(self.choice(part)), None)
    }

    /// The chunk that follows the last part, if the client asked for it.
    pub fn closing(&self, usage: Usage) -> Option<String> {
        self.shape.stream_usage.then(|| self.envelope(None, Some(usage)))
    }

    fn envelope(&self, choice: Option<Value>, usage: Option<Usage>) -> String {
        let object = match self.shape.api {
            Api::Chat if self.shape.stream => "chat.completion.chunk",
            Api::Chat => "chat.completion",
            Api::Completions => "text_completion",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model.name});
        body["choices"] = choice.into_iter().collect();
        if let Some(Usage { prompt_tokens, completion_tokens }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            });
        } else if self.shape.stream_usage {
            body["usage"] = Value::Null;
        }
        body.to_string()
    }

    fn choice(&self, part: &Part) -> Value {
        let mut choice = match self.shape.api {
            Api::Chat if self.shape.stream => json!({"index": 0, "delta": {"content": part.text}}),
            Api::Chat => json!({"index": 0, "message": {"role": "assistant", "content": part.text}}),
            Api::Completions => json!({"index": 0, "text": part.text}),
        };
        choice["logprobs"] = match self.shape.api {
            _ if !self.shape.logprobs => Value::Null,
            Api::Chat => {
                Value::from_iter([("content", part.tokens().map(|t| self.chat_logprob(t)).collect::<Value>())])
            }
            Api::Completions => self.completion_logprobs(part),
        };
        choice["finish_reason"] = json!(part.finish.map(|finish| match finish {
            Finish::Stop => "stop",
            Finish::Length => "length",
        }));
        if self.shape.token_ids {
            choice["token_ids"] = part.drawn.iter().map(|token| token.id).collect();
        }
        choice
    }

    fn chat_logprob(&self, token: &Token) -> Value {
        let entry = |id, logprob: Option<f32>| {
            let bytes = self.model.vocabulary.bytes(id, false);
            json!({"token": label(&bytes), "logprob": logprob.map(finite), "bytes": bytes})
        };
        let mut chosen = entry(token.id, token.logprob);
        chosen["top_logprobs"] = token.top.iter().map(|other| entry(other.id, Some(other.logprob))).collect();
        chosen
    }

    fn completion_logprobs(&self, part: &Part) -> Value {
        let name = |id| label(&self.model.vocabulary.bytes(id, false));
        // The chosen token is always listed. Where two tokens read the same, the likelier one is.
        let top = |token: &Token| {
            let mut top = Map::new();
            let others = token.top.iter().map(|other| (other.id, other.logprob));
            for (id, logprob) in others.chain([(token.id, token.logprob?)]) {
                top.entry(name(id)).or_insert(finite(logprob).into());
            }
            Some(top)
        };
        Value::from_iter([
            ("tokens", part.tokens().map(|token| name(token.id)).collect::<Value>()),
            ("token_logprobs", part.tokens().map(|token| token.logprob.map(finite)).collect()),
            ("top_logprobs", part.tokens().map(top).collect()),
            ("text_offset", part.tokens().map(|token| token.offset).collect()),
        ])
    }
}

pub fn error(error: &ApiError) -> Value {
    let (status, code) = error.kind();
    let kind = match error {
        ApiError::Unauthorized => "authentication_error",
        ApiError::QueueFull => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.param(), "code": code}})
}

/// A token that is not whole characters is spelt in escapes, which keeps different ones apart.
fn label(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |label, byte| format!("{label}\\x{byte:02x}")),
    }
}

fn finite(logprob: f32) -> f32 {
    logprob.max(MIN_LOGPROB)
}
