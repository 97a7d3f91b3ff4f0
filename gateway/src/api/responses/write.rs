//! From the chunks of a reply to a response and its events.

use serde_json::{Value, json};

use super::item::{Body, Item};
use super::parse::Options;
use super::tools::Callable;
use crate::api::common::error::openai_error_body;
use crate::api::common::events::{Events, LazyArrays};
use crate::api::common::handler::{ReplyInfo, Writer};
use crate::api::common::logprobs;
use crate::api::common::reply::{Chunk, Finish, FinishReason, Token, Usage};
use crate::chat::Delta;
use crate::chat::Model;
use crate::error::ApiError;

pub struct Response {
    options: Options,
    info: ReplyInfo,
    sequence_number: u64,
    /// The items that are done, and the one after them.
    output: Vec<Value>,
    open: Option<Item>,
    /// The tokens that have yet to yield a delta, if log-probabilities are wanted.
    unscored: Vec<Token>,
    /// The log-probabilities of the items that are done.
    arrays: LazyArrays,
    end: Option<Box<Finish>>,
}

/// Absent if the response is not streamed.
type Sink<'a> = Option<&'a mut Events>;

impl Writer for Response {
    type Options = Options;

    /// Codex compacts its history only on a `response.failed` with the code `context_length_exceeded`.
    const STREAMS_OVERFLOW: bool = true;

    fn new(options: Options, info: ReplyInfo) -> Self {
        Self {
            options,
            info,
            sequence_number: 0,
            output: Vec::new(),
            open: None,
            unscored: Vec::new(),
            arrays: LazyArrays::default(),
            end: None,
        }
    }

    fn gather(&mut self, chunk: Chunk) {
        self.take(chunk, &mut None);
    }

    fn whole(self, body: &mut Events) {
        body.json_with(&self.json(self.status()), &self.arrays);
    }

    fn open(&mut self, events: &mut Events) {
        self.announce("created", self.json("in_progress"), events);
        self.keep_alive(events);
    }

    fn write(&mut self, chunk: Chunk, events: &mut Events) {
        self.take(chunk, &mut Some(events));
    }

    /// Codex times out on a stream that has only comments.
    fn keep_alive(&mut self, events: &mut Events) {
        self.announce("in_progress", self.json("in_progress"), events);
    }

    fn close(&mut self, events: &mut Events) {
        self.announce(self.status(), self.json(self.status()), events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        // The official client raises on the nested form, and describes the flat one.
        let mut event = openai_error_body(error);
        for name in ["code", "message", "param"] {
            event[name] = event["error"][name].clone();
        }
        event["type"] = "error".into();
        self.send(event, &mut Some(events));

        // With no event to say that it is done, no client acts on the item that was cut off.
        self.score_item();
        self.output.extend(self.open.take().map(|item| item.json("incomplete")));
        let mut response = self.json("failed");
        let code = match error {
            ApiError::QueueFull => "rate_limit_exceeded",
            _ if error.is_overflow() => error.kind().1,
            _ => "server_error",
        };
        response["error"] = json!({"code": code, "message": error.to_string()});
        self.announce("failed", response, events);
    }
}

impl Response {
    fn take(&mut self, chunk: Chunk, sink: &mut Sink) {
        if self.options.logprobs {
            self.unscored.extend(chunk.generated);
        }
        for delta in chunk.deltas {
            let mut tokens = std::mem::take(&mut self.unscored);
            match (delta, self.open.as_ref().map(|item| &item.body)) {
                (Delta::Reasoning(text), Some(Body::Reasoning { .. })) | (Delta::Arguments(text), _) => {
                    self.append(&text, Vec::new(), sink);
                }
                (Delta::Reasoning(text), _) => {
                    self.begin(Body::Reasoning { encrypted: self.options.encrypted_reasoning }, sink);
                    self.append(&text, Vec::new(), sink);
                }
                (Delta::Text(text), open) => {
                    if !matches!(open, Some(Body::Message)) {
                        self.begin(Body::Message, sink);
                        drop_markup(&self.info.model, &mut tokens, &text);
                    }
                    self.append(&text, tokens, sink);
                }
                (Delta::Call { id, name }, _) => {
                    let tool =
                        self.options.callables.get(&name).cloned().unwrap_or(Callable { name, ..Callable::default() });
                    self.begin(Body::Call { call_id: id, tool }, sink);
                }
            }
        }
        if chunk.end.is_some() {
            self.end = chunk.end;
            let whole = matches!(self.open, Some(Item { body: Body::Call { .. }, .. }));
            self.finish(if whole { "completed" } else { self.status() }, sink);
        }
    }

    fn begin(&mut self, body: Body, sink: &mut Sink) {
        self.finish("completed", sink);
        let index = self.output.len();
        let item = Item::new(body, format!("{}_{index}", self.info.id));
        let added =
            json!({"type": "response.output_item.added", "output_index": index, "item": item.json("in_progress")});
        self.send(added, sink);
        let opening = item.opening();
        self.open = Some(item);
        self.tell(opening, sink);
    }

    fn append(&mut self, text: &str, tokens: Vec<Token>, sink: &mut Sink) {
        let Some(item) = &mut self.open else { return };
        item.text += text;
        item.tokens.extend_from_slice(&tokens);
        if sink.is_some() {
            // The delta's array is its own, and is dropped once it is sent.
            let kept = std::mem::take(&mut self.arrays);
            let delta = item.delta(text, logprobs::entries(&self.info.model, tokens, &mut self.arrays));
            self.tell(delta, sink);
            self.arrays = kept;
        }
    }

    fn score_item(&mut self) {
        if let Some(item) = &mut self.open {
            item.logprobs = logprobs::entries(&self.info.model, std::mem::take(&mut item.tokens), &mut self.arrays);
        }
    }

    fn finish(&mut self, status: &str, sink: &mut Sink) {
        self.score_item();
        let Some((closing, item)) = self.open.as_ref().map(|item| (item.closing(), item.json(status))) else { return };
        self.tell(closing, sink);
        self.send(json!({"type": "response.output_item.done", "output_index": self.output.len(), "item": item}), sink);
        self.output.push(item);
        self.open = None;
    }

    /// Sends events about the open item.
    fn tell(&mut self, events: impl IntoIterator<Item = Value>, sink: &mut Sink) {
        for mut event in events {
            event["item_id"] = self.open.as_ref().map(|item| item.id.as_str()).into();
            event["output_index"] = self.output.len().into();
            self.send(event, sink);
        }
    }

    fn announce(&mut self, what: &str, response: Value, events: &mut Events) {
        self.send(
            Value::from_iter([("type", format!("response.{what}").into()), ("response", response)]),
            &mut Some(events),
        );
    }

    fn send(&mut self, mut event: Value, sink: &mut Sink) {
        if let Some(events) = sink {
            event["sequence_number"] = self.sequence_number.into();
            self.sequence_number += 1;
            events.typed_with(&event, &self.arrays);
        }
    }

    fn status(&self) -> &'static str {
        if self.end.as_ref().is_some_and(|end| end.reason == FinishReason::Length) { "incomplete" } else { "completed" }
    }

    fn json(&self, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.info.id),
            "object": "response",
            "created_at": self.info.created,
            "model": self.info.model.name,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": self.output,
            "usage": self.end.as_ref().map(|end| usage(end.usage)),
            "store": false,
            "previous_response_id": null,
            "truncation": "disabled",
        });
        if let Some(notice) = self.end.as_ref().and_then(|end| end.notice.as_deref()) {
            response["notice"] = notice.into();
        }
        for (name, value) in self.options.settings.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }
}

/// Drops the tokens that come before `text`, such as the one that closed the reasoning.
fn drop_markup(model: &Model, tokens: &mut Vec<Token>, text: &str) {
    let spellings: Vec<_> = tokens.iter().map(|token| model.vocabulary.bytes(token.id, false)).collect();
    let start = spellings.concat().windows(text.len()).rposition(|bytes| bytes == text.as_bytes()).unwrap_or(0);
    let mut end = 0;
    let before = spellings.iter().take_while(|spelling| {
        end += spelling.len();
        end <= start
    });
    tokens.drain(..before.count());
}

fn usage(Usage { prompt, cached, output, reasoning }: Usage) -> Value {
    json!({
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    })
}
