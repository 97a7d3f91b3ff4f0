//! Fits a client's messages to what the template accepts.
//!
//! No change reaches back past the message before the one that needs it, so a longer conversation still begins with
//! the same tokens.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::dialect::Dialect;
use super::{CallFormat, tools};
use crate::error::{ApiError, Result};
use crate::text::python_json;

pub fn role(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Gives every message a string for content, and every call an object for arguments. `param` names the list.
pub fn tidy(messages: &mut [Value], param: &str) -> Result<()> {
    for (index, message) in messages.iter_mut().enumerate() {
        let invalid = |problem| ApiError::parameter(param, format!("has {problem} (message {index})"));
        let fields = message.as_object_mut().ok_or_else(|| invalid("an item that is no object"))?;
        fields.retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
        fields.entry("content").or_insert("".into());
        if role(message) == "developer" {
            message["role"] = "system".into();
        }
        let Some(calls) = message.get_mut("tool_calls") else { continue };
        for call in calls.as_array_mut().ok_or_else(|| invalid("tool calls that are no list"))? {
            if !call["function"]["name"].is_string() {
                return Err(invalid("a tool call with no name"));
            }
            let arguments = &mut call["function"]["arguments"];
            *arguments = match arguments.take() {
                Value::String(text) if !text.trim().is_empty() => {
                    crate::json::parse(text.as_bytes()).unwrap_or_default()
                }
                Value::String(_) | Value::Null => json!({}),
                other => other,
            };
            if !arguments.is_object() {
                return Err(invalid("a tool call whose arguments are no JSON object"));
            }
        }
    }
    Ok(())
}

/// Takes tidy messages. `instructions` join the system prompt.
pub fn fit(mut messages: Vec<Value>, instructions: Option<String>, dialect: &Dialect) -> Vec<Value> {
    let lacks = &dialect.lacks;
    if let Some(instructions) = instructions {
        match messages.first_mut().filter(|first| role(first) == "system") {
            Some(system) => append(system, &instructions),
            None => messages.insert(0, json!({"role": "system", "content": instructions})),
        }
    }
    if lacks.several_calls {
        messages = one_call_a_turn(messages);
    }
    let mut fitted: Vec<Value> = Vec::with_capacity(messages.len());
    // The role that the client gave the last fitted message.
    let mut before = String::new();
    for mut message in messages {
        fit_calls(&mut message, dialect);
        let given = role(&message).to_owned();
        let misplaced = given == "system" && if fitted.is_empty() { lacks.system } else { lacks.late_system };
        if given == "tool" && (lacks.results || lacks.tools) {
            let result = format!("<tool_response>\n{}\n</tool_response>", content(&message));
            message = json!({"role": "user", "content": result});
        } else if misplaced {
            message["role"] = "user".into();
        }
        let joins = |last: &Value| {
            let repeats = role(last) == role(&message) && role(last) != "tool";
            let has_calls = last.get("tool_calls").or(message.get("tool_calls")).is_some();
            // A new user's turn among tool results would make templates drop the reasoning that led to them.
            misplaced && matches!(before.as_str(), "system" | "tool")
                || lacks.user_after_result && role(last) == "tool" && given == "user"
                || repeats && !has_calls && (lacks.repeated_roles || before == "tool" && given == "tool")
        };
        match fitted.last_mut().filter(|last| joins(last)) {
            Some(last) => append(last, content(&message)),
            None => {
                fitted.push(message);
                before = given;
            }
        }
    }
    fitted
}

fn append(message: &mut Value, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() || text.is_empty() { "" } else { "\n\n" }, text]);
    }
}

fn fit_calls(message: &mut Value, dialect: &Dialect) {
    let fit_id = |id: Option<&mut Value>| {
        if let Some(Value::String(id)) = id.filter(|_| dialect.calls == Some(CallFormat::Mistral)) {
            *id = tools::mistral_id(id);
        }
    };
    fit_id(message.get_mut("tool_call_id"));
    let Some(Value::Array(mut calls)) = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"))
    else {
        return;
    };
    if dialect.lacks.calls {
        return append(message, &tools::write_calls(&calls, dialect.calls.unwrap_or(CallFormat::Hermes)));
    }
    for call in &mut calls {
        fit_id(call.get_mut("id"));
        if dialect.lacks.object_arguments {
            call["function"]["arguments"] = python_json(&call["function"]["arguments"]).into();
        }
    }
    message["tool_calls"] = calls.into();
    // Harmony's template has one place for what comes before a call, and refuses to choose.
    if let Some(reasoning) = message["reasoning_content"].as_str().filter(|_| dialect.is_harmony()) {
        let mut both = json!({"content": reasoning});
        append(&mut both, content(message));
        message["reasoning_content"] = both["content"].take();
        message["content"] = "".into();
    }
}

/// Turns a message with several calls into a message for each, followed by its result.
fn one_call_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let mut turns = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").map(Value::take) else {
            turns.push(message);
            continue;
        };
        let results = std::iter::from_fn(|| messages.next_if(|next| role(next) == "tool"));
        let (mut results, mut first): (Vec<_>, _) = (results.collect(), Some(message));
        let places: HashMap<_, _> = calls.iter().map(|call| call["id"].to_string()).zip(0..).collect();
        let place = |result: &Value| places.get(&result["tool_call_id"].to_string()).copied().unwrap_or(usize::MAX);
        results.sort_by_cached_key(place);
        let mut results = results.into_iter().peekable();
        for (index, call) in calls.into_iter().enumerate() {
            let mut turn = first.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            turn["tool_calls"] = json!([call]);
            turns.push(turn);
            // A result whose id matches no call is taken in its order.
            turns.extend(results.next_if(|result| [index, usize::MAX].contains(&place(result))));
        }
        turns.extend(results);
    }
    turns
}
