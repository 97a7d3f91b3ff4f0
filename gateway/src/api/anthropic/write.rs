//! From the chunks of a reply to Anthropic's messages and their events.

use std::mem::{Discriminant, discriminant};

use serde_json::{Value, json};

use super::error_body;
use crate::api::common::events::Events;
use crate::api::common::handler::{ReplyInfo, Writer};
use crate::api::common::reply::{Chunk, Finish, FinishReason, Usage};
use crate::chat::Delta;
use crate::error::ApiError;

/// Clients drop a thinking block that has no signature. Nothing checks this one.
const SIGNATURE: &str = "spillway";

pub struct Message {
    info: ReplyInfo,
    /// How many blocks have been closed.
    index: usize,
    /// The kind of delta that goes into the open block.
    open: Option<Discriminant<Delta>>,
    /// The reply so far, if it is not streamed.
    gathered: Chunk,
}

impl Writer for Message {
    type Options = ();

    fn new((): (), info: ReplyInfo) -> Self {
        Self { info, index: 0, open: None, gathered: Chunk::default() }
    }

    fn gather(&mut self, chunk: Chunk) {
        self.gathered.extend(Chunk { generated: Vec::new(), ..chunk });
    }

    fn whole(mut self, body: &mut Events) {
        let whole = std::mem::take(&mut self.gathered);
        let mut blocks: Vec<String> = Vec::new();
        for delta in whole.deltas {
            match (delta, blocks.last_mut()) {
                (Delta::Reasoning(text), _) => blocks.push(thinking(&text, SIGNATURE).to_string()),
                (Delta::Text(text), _) => blocks.push(json!({"type": "text", "text": text}).to_string()),
                (Delta::Call { id, name }, _) => blocks.push(tool_use(&id, &name).to_string()),
                // They stay text, as a `Value` would round long numbers.
                (Delta::Arguments(text), Some(call)) => *call = fill(call, "input", "{}", &text),
                (Delta::Arguments(_), None) => {}
            }
        }
        let mut message = self.envelope();
        if let Some(end) = whole.end {
            message["usage"] = usage(end.usage);
            conclude(*end, &mut message);
        }
        body.raw(&fill(&message.to_string(), "content", "[]", &format!("[{}]", blocks.join(","))));
    }

    fn open(&mut self, events: &mut Events) {
        events.typed(&json!({"type": "message_start", "message": self.envelope()}));
    }

    fn write(&mut self, chunk: Chunk, events: &mut Events) {
        for delta in chunk.deltas {
            let kind = discriminant(&delta);
            let delta = match delta {
                Delta::Reasoning(text) => {
                    self.enter(kind, || thinking("", ""), events);
                    json!({"type": "thinking_delta", "thinking": text})
                }
                Delta::Text(text) => {
                    self.enter(kind, || json!({"type": "text", "text": ""}), events);
                    json!({"type": "text_delta", "text": text})
                }
                Delta::Call { id, name } => {
                    self.leave(events);
                    self.enter(kind, || tool_use(&id, &name), events);
                    continue;
                }
                Delta::Arguments(text) => json!({"type": "input_json_delta", "partial_json": text}),
            };
            self.delta(delta, events);
        }
        if let Some(end) = chunk.end {
            self.leave(events);
            let mut event = json!({"type": "message_delta", "delta": {}, "usage": usage(end.usage)});
            conclude(*end, &mut event["delta"]);
            events.typed(&event);
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.typed(&json!({"type": "ping"}));
    }

    fn close(&mut self, events: &mut Events) {
        events.typed(&json!({"type": "message_stop"}));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(&error_body(error));
    }
}

impl Message {
    /// The message before its first token, when the cache has yet to be searched.
    fn envelope(&self) -> Value {
        json!({
            "id": format!("msg_{}", self.info.id),
            "type": "message",
            "role": "assistant",
            "model": self.info.model.name,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(Usage { prompt: self.info.prompt_tokens, ..Usage::default() }),
        })
    }

    /// Opens a block, unless one of this kind is open.
    fn enter(&mut self, kind: Discriminant<Delta>, block: impl FnOnce() -> Value, events: &mut Events) {
        if self.open != Some(kind) {
            self.leave(events);
            self.open = Some(kind);
            events.typed(&json!({"type": "content_block_start", "index": self.index, "content_block": block()}));
        }
    }

    fn delta(&self, delta: Value, events: &mut Events) {
        let event = [("type", "content_block_delta".into()), ("index", self.index.into()), ("delta", delta)];
        events.typed(&Value::from_iter(event));
    }

    fn leave(&mut self, events: &mut Events) {
        let Some(kind) = self.open.take() else { return };
        if kind == discriminant(&Delta::Reasoning(String::new())) {
            self.delta(json!({"type": "signature_delta", "signature": SIGNATURE}), events);
        }
        events.typed(&json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }
}

/// Puts `json` in the field that is `empty`. No string can spell that field, as its quotes would be escaped.
fn fill(object: &str, field: &str, empty: &str, json: &str) -> String {
    object.replacen(&format!(r#""{field}":{empty}"#), &format!(r#""{field}":{json}"#), 1)
}

fn thinking(text: &str, signature: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": signature})
}

fn tool_use(id: &str, name: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": name, "input": {}})
}

fn conclude(end: Finish, message: &mut Value) {
    let (reason, sequence) = match end.reason {
        FinishReason::EndOfTurn => ("end_turn", None),
        FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
        FinishReason::Calls => ("tool_use", None),
        FinishReason::Length => ("max_tokens", None),
    };
    (message["stop_reason"], message["stop_sequence"]) = (reason.into(), sequence.into());
    if let Some(notice) = end.notice {
        message["notice"] = notice.into();
    }
}

/// Here the input leaves out what was found in the cache.
fn usage(Usage { prompt, cached, output, reasoning }: Usage) -> Value {
    json!({
        "input_tokens": prompt.saturating_sub(cached),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": reasoning},
    })
}
