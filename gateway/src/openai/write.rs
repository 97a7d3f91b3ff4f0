//! From the parts of a reply to OpenAI's chat and plain completions, and their chunks.

use serde_json::{Value, json};

use super::parse::{Api, Shape};
use super::{error_body, logprobs};
use crate::chat::Piece;
use crate::error::ApiError;
use crate::exchange::{Head, Writer};
use crate::output::{Events, LazyArrays};
use crate::reply::{Part, Reason, Usage};

const DONE: &str = "data: [DONE]\n\n";

pub struct Completion {
    shape: Shape,
    head: Head,
    /// What every chunk begins with, up to its choice.
    chunk_start: String,
    /// How many calls each choice has begun.
    calls: Vec<usize>,
    usage: Usage,
    /// Each choice so far, with the ids of its tokens, if the reply is not streamed.
    gathered: Vec<(Part, Vec<u32>)>,
}

impl Writer for Completion {
    type Shape = Shape;

    fn new(shape: Shape, head: Head) -> Self {
        Self {
            shape,
            head,
            chunk_start: String::new(),
            calls: vec![0; shape.choices as usize],
            usage: Usage::default(),
            gathered: (0..shape.choices).map(|_| Default::default()).collect(),
        }
    }

    fn gather(&mut self, mut part: Part) {
        let (choice, ids) = &mut self.gathered[part.choice as usize];
        ids.extend(part.drawn.iter().map(|token| token.id));
        if !self.shape.logprobs {
            part.drawn.clear();
        }
        choice.extend(part);
    }

    fn whole(mut self, body: &mut Events) {
        let (mut reply, mut arrays) = (self.envelope("chat.completion"), LazyArrays::default());
        let choices = std::mem::take(&mut self.gathered).into_iter();
        reply["choices"] = choices.map(|(choice, ids)| self.choice(choice, ids, false, &mut arrays)).collect();
        reply["usage"] = self.usage();
        body.json_with(&reply, &arrays);
    }

    fn open(&mut self, events: &mut Events) {
        let envelope = self.envelope("chat.completion.chunk").to_string();
        self.chunk_start = format!(r#"data: {},"choices":["#, envelope.trim_end_matches('}'));
        if self.shape.api == Api::Chat {
            for index in 0..self.shape.choices {
                let delta = json!({"role": "assistant", "content": ""});
                let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
                self.chunk(&choice, &LazyArrays::default(), events);
            }
        }
    }

    fn write(&mut self, part: Part, events: &mut Events) {
        if !part.pieces.is_empty() || part.end.is_some() || self.shape.logprobs || self.shape.token_ids {
            let (ids, mut arrays) = (part.drawn.iter().map(|token| token.id).collect(), LazyArrays::default());
            let choice = self.choice(part, ids, true, &mut arrays);
            self.chunk(&choice, &arrays, events);
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.raw(": keep-alive\n\n");
    }

    fn close(&mut self, events: &mut Events) {
        if self.shape.stream_usage {
            events.raw(&self.chunk_start).raw(r#"],"usage":"#).json(&self.usage()).raw("}\n\n");
        }
        events.raw(DONE);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.raw("data: ").json(&error_body(error)).raw("\n\n").raw(DONE);
    }
}

impl Completion {
    fn envelope(&self, chat_object: &str) -> Value {
        let Head { id, created, model, .. } = &self.head;
        let (prefix, object) =
            if self.shape.api == Api::Chat { ("chatcmpl", chat_object) } else { ("cmpl", "text_completion") };
        json!({"id": format!("{prefix}-{id}"), "object": object, "created": created, "model": model.name})
    }

    fn chunk(&self, choice: &Value, arrays: &LazyArrays, events: &mut Events) {
        let end = if self.shape.stream_usage { "],\"usage\":null}\n\n" } else { "]}\n\n" };
        events.raw(&self.chunk_start).json_with(choice, arrays).raw(end);
    }

    fn choice(&mut self, mut part: Part, ids: Vec<u32>, streamed: bool, arrays: &mut LazyArrays) -> Value {
        let (pieces, model) = (std::mem::take(&mut part.pieces), &self.head.model);
        let mut message = message(pieces, streamed.then_some(&mut self.calls[part.choice as usize]));
        let body = match self.shape.api {
            Api::Chat => (if streamed { "delta" } else { "message" }, message),
            Api::Completions => ("text", message["content"].take()),
        };
        let mut tokens = part.echoed;
        tokens.extend(part.drawn);
        let logprobs = match self.shape.api {
            _ if !self.shape.logprobs => Value::Null,
            Api::Chat => Value::from_iter([("content", logprobs::entries(model, tokens, arrays))]),
            Api::Completions => logprobs::columns(model, tokens, arrays),
        };
        let finish = part.end.as_ref().map(|end| match end.reason {
            Reason::EndOfTurn | Reason::StopString(_) => "stop",
            Reason::Calls => "tool_calls",
            Reason::Length => "length",
        });
        let mut choice = Value::from_iter([
            ("index", part.choice.into()),
            body,
            ("logprobs", logprobs),
            ("finish_reason", finish.into()),
        ]);
        if self.shape.token_ids {
            choice["token_ids"] = arrays.add(ids.into(), |&id| id.into());
        }
        if let Some(end) = part.end {
            // The choices share one prompt.
            let Usage { prompt, cached, .. } = if part.choice == 0 { end.usage } else { self.usage };
            let (output, reasoning) =
                (self.usage.output + end.usage.output, self.usage.reasoning + end.usage.reasoning);
            self.usage = Usage { prompt, cached, output, reasoning };
            if let Some(notice) = end.notice {
                choice["notice"] = notice.into();
            }
        }
        choice
    }

    fn usage(&self) -> Value {
        let Usage { prompt, cached, output, reasoning } = self.usage;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        })
    }
}

/// A whole message or, given the count of the calls that earlier chunks began, a delta.
fn message(pieces: Vec<Piece>, mut begun: Option<&mut usize>) -> Value {
    let (mut reasoning, mut content) = (String::new(), String::new());
    // Each with its id and name, unless an earlier chunk had those.
    let mut calls: Vec<(Option<(String, String)>, String)> = Vec::new();
    for piece in pieces {
        match (piece, calls.last_mut()) {
            (Piece::Reasoning(text), _) => reasoning += &text,
            (Piece::Text(text), _) => content += &text,
            (Piece::Call { id, name }, _) => calls.push((Some((id, name)), String::new())),
            (Piece::Arguments(text), Some((_, arguments))) => *arguments += &text,
            (Piece::Arguments(text), None) => calls.push((None, text)),
        }
    }
    let mut message = if begun.is_some() { json!({}) } else { json!({"role": "assistant", "content": null}) };
    if !content.is_empty() || calls.is_empty() && (begun.is_none() || reasoning.is_empty()) {
        message["content"] = content.into();
    }
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        let call = |(start, arguments): (Option<(String, String)>, String)| {
            let mut call = match &start {
                Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
                None => json!({}),
            };
            call["function"]["arguments"] = arguments.into();
            if let Some(begun) = &mut begun {
                **begun += usize::from(start.is_some());
                call["index"] = begun.saturating_sub(1).into();
            }
            call
        };
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    message
}
