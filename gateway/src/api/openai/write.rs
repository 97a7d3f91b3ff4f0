//! From the chunks of a reply to OpenAI's chat and plain completions, and their chunks.

use serde_json::{Value, json};

use super::parse::{Api, Options};
use crate::api::common::error::openai_error_body;
use crate::api::common::events::{Events, LazyArrays};
use crate::api::common::handler::{ReplyInfo, Writer};
use crate::api::common::logprobs;
use crate::api::common::reply::{Chunk, FinishReason, Usage};
use crate::chat::Delta;
use crate::error::ApiError;

const DONE: &str = "data: [DONE]\n\n";

pub struct Completion {
    options: Options,
    info: ReplyInfo,
    /// What every chunk begins with, up to its choice.
    chunk_start: String,
    /// How many calls each choice has begun.
    calls: Vec<usize>,
    usage: Usage,
    /// Each choice so far, with the ids of its tokens, if the reply is not streamed.
    gathered: Vec<(Chunk, Vec<u32>)>,
}

impl Writer for Completion {
    type Options = Options;

    fn new(options: Options, info: ReplyInfo) -> Self {
        Self {
            options,
            info,
            chunk_start: String::new(),
            calls: vec![0; options.choices as usize],
            usage: Usage::default(),
            gathered: (0..options.choices).map(|_| Default::default()).collect(),
        }
    }

    fn gather(&mut self, mut chunk: Chunk) {
        let (choice, ids) = &mut self.gathered[chunk.choice as usize];
        ids.extend(chunk.generated.iter().map(|token| token.id));
        if !self.options.logprobs {
            chunk.generated.clear();
        }
        choice.extend(chunk);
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
        if self.options.api == Api::Chat {
            for index in 0..self.options.choices {
                let delta = json!({"role": "assistant", "content": ""});
                let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
                self.chunk(&choice, &LazyArrays::default(), events);
            }
        }
    }

    fn write(&mut self, chunk: Chunk, events: &mut Events) {
        if !chunk.deltas.is_empty() || chunk.end.is_some() || self.options.logprobs || self.options.token_ids {
            let (ids, mut arrays) = (chunk.generated.iter().map(|token| token.id).collect(), LazyArrays::default());
            let choice = self.choice(chunk, ids, true, &mut arrays);
            self.chunk(&choice, &arrays, events);
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.raw(": keep-alive\n\n");
    }

    fn close(&mut self, events: &mut Events) {
        if self.options.stream_usage {
            events.raw(&self.chunk_start).raw(r#"],"usage":"#).json(&self.usage()).raw("}\n\n");
        }
        events.raw(DONE);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.raw("data: ").json(&openai_error_body(error)).raw("\n\n").raw(DONE);
    }
}

impl Completion {
    fn envelope(&self, chat_object: &str) -> Value {
        let ReplyInfo { id, created, model, .. } = &self.info;
        let (prefix, object) =
            if self.options.api == Api::Chat { ("chatcmpl", chat_object) } else { ("cmpl", "text_completion") };
        json!({"id": format!("{prefix}-{id}"), "object": object, "created": created, "model": model.name})
    }

    fn chunk(&self, choice: &Value, arrays: &LazyArrays, events: &mut Events) {
        let end = if self.options.stream_usage { "],\"usage\":null}\n\n" } else { "]}\n\n" };
        events.raw(&self.chunk_start).json_with(choice, arrays).raw(end);
    }

    fn choice(&mut self, mut chunk: Chunk, ids: Vec<u32>, streamed: bool, arrays: &mut LazyArrays) -> Value {
        let (deltas, model) = (std::mem::take(&mut chunk.deltas), &self.info.model);
        let mut message = message(deltas, streamed.then_some(&mut self.calls[chunk.choice as usize]));
        let body = match self.options.api {
            Api::Chat => (if streamed { "delta" } else { "message" }, message),
            Api::Completions => ("text", message["content"].take()),
        };
        let mut tokens = chunk.echoed;
        tokens.extend(chunk.generated);
        let logprobs = match self.options.api {
            _ if !self.options.logprobs => Value::Null,
            Api::Chat => Value::from_iter([("content", logprobs::entries(model, tokens, arrays))]),
            Api::Completions => logprobs::columns(model, tokens, arrays),
        };
        let finish = chunk.end.as_ref().map(|end| match end.reason {
            FinishReason::EndOfTurn | FinishReason::StopString(_) => "stop",
            FinishReason::Calls => "tool_calls",
            FinishReason::Length => "length",
        });
        let mut choice = Value::from_iter([
            ("index", chunk.choice.into()),
            body,
            ("logprobs", logprobs),
            ("finish_reason", finish.into()),
        ]);
        if self.options.token_ids {
            choice["token_ids"] = arrays.add(ids.into(), |&id| id.into());
        }
        if let Some(end) = chunk.end {
            // The choices share one prompt.
            let Usage { prompt, cached, .. } = if chunk.choice == 0 { end.usage } else { self.usage };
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
fn message(deltas: Vec<Delta>, mut begun: Option<&mut usize>) -> Value {
    let (mut reasoning, mut content) = (String::new(), String::new());
    // Each with its id and name, unless an earlier chunk had those.
    let mut calls: Vec<(Option<(String, String)>, String)> = Vec::new();
    for delta in deltas {
        match (delta, calls.last_mut()) {
            (Delta::Reasoning(text), _) => reasoning += &text,
            (Delta::Text(text), _) => content += &text,
            (Delta::Call { id, name }, _) => calls.push((Some((id, name)), String::new())),
            (Delta::Arguments(text), Some((_, arguments))) => *arguments += &text,
            (Delta::Arguments(text), None) => calls.push((None, text)),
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
