//! Rewrites a history that the template refuses. A client sends it again with every turn, so a 400 would be for good.

use serde_json::{Value, json};

use super::Model;
use super::Notices;
use super::history::{append, content, result_as_text, role, write_calls};
use super::results::{self, Pairing};

/// How far a history is changed. Each is tried only if the template has refused the one before.
#[derive(Clone, Copy, PartialEq)]
pub enum Repair {
    /// Results stand under their calls.
    Order,
    /// Notes stand for what is missing: the user's first message, a call's result, a message's content.
    Fill,
    /// The user and the assistant take turns with nothing but text, which any template takes.
    Flatten,
}

impl Repair {
    /// Takes tidy messages. The last stays the last if it is `continued`.
    pub fn apply(self, messages: Vec<Value>, continued: bool, model: &Model, notices: &mut Notices) -> Vec<Value> {
        let pairing = match self {
            Self::Order if shows_orphans(&messages, model) => Pairing::Loose,
            Self::Order => Pairing::NoOrphans,
            Self::Fill | Self::Flatten => Pairing::Complete,
        };
        let mut messages = results::pair(messages, pairing, notices);
        if self != Self::Order {
            fill(&mut messages, continued, notices);
        }
        if self == Self::Flatten {
            notices.add("the chat template refused the history, so it was rewritten as plain turns of text");
            messages = flatten(messages, continued, model);
        }
        messages
    }
}

/// Some templates drop a result that follows no call, without a word.
fn shows_orphans(messages: &[Value], model: &Model) -> bool {
    let probe = || {
        let orphan = json!({"role": "tool", "tool_call_id": "zqprobe00", "content": "zqprobe01"});
        let text = model.template.as_ref().ok()?.render(&[said("user", "Hi"), orphan], &Default::default()).ok()?;
        Some(text.contains("zqprobe01"))
    };
    let lacks = &model.caps.lacks;
    messages.iter().any(|message| role(message) == "tool") && (lacks.results || probe() == Some(true))
}

fn said(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

fn fill(messages: &mut Vec<Value>, continued: bool, notices: &mut Notices) {
    let finished = messages.len().saturating_sub(continued.into());
    for message in &mut messages[..finished] {
        if content(message).trim().is_empty() && message["tool_calls"].is_null() {
            notices.add("an empty message, which the chat template refuses, was given a note");
            message["content"] = "[This message is empty.]".into();
        }
    }
    let first = messages.iter().take_while(|message| role(message) == "system").count();
    if messages.get(first).is_none_or(|message| role(message) != "user") {
        notices.add("the chat template needs a user's message first, so a note was put there");
        messages.insert(first, said("user", "[The conversation begins here.]"));
    }
}

fn flatten(messages: Vec<Value>, continued: bool, model: &Model) -> Vec<Value> {
    let mut turns: Vec<Value> = Vec::new();
    for message in messages {
        let mut turn = match role(&message) {
            "tool" => result_as_text(&message, model),
            "system" if turns.iter().all(|turn| role(turn) == "system") => said("system", content(&message)),
            // A template may insist on the field.
            "assistant" => json!({"role": "assistant", "content": content(&message), "reasoning_content": ""}),
            _ => said("user", content(&message)),
        };
        if let Some(calls) = message["tool_calls"].as_array() {
            append(&mut turn, &write_calls(calls, model));
        }
        match turns.last_mut().filter(|last| role(last) == role(&turn)) {
            Some(last) => append(last, content(&turn)),
            None => turns.push(turn),
        }
    }
    if !continued && turns.last().is_some_and(|last| role(last) == "assistant") {
        turns.push(said("user", "[Continue.]"));
    }
    turns
}
