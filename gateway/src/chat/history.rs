//! Fits a client's messages to what the template accepts.
//!
//! No change reaches back past the message before the one that needs it, so a longer conversation still begins with
//! the same tokens.

use serde_json::{Value, json};
use spillway_grammar::{Quotes, ReasoningBlock};

use super::Model;
use super::tojson::python_json;
use super::{CallFormat, Notices, ReasoningFormat};
use crate::error::{ApiError, Result};
use crate::json::JsonReader;

pub fn role(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Gives every message a string for content, and every call a name and an object for arguments. `param` names the list.
pub fn tidy(messages: &mut [Value], param: &str, notices: &mut Notices) -> Result<()> {
    let mut reader = JsonReader::default();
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
            let function = call.get_mut("function").filter(|function| function.is_object());
            let function = function.ok_or_else(|| invalid("a tool call with no function"))?;
            if function["name"].as_str().is_none_or(str::is_empty) {
                notices.add("a tool call that has no name was named unknown");
                function["name"] = "unknown".into();
            }
            function["arguments"] = arguments(function["arguments"].take(), &mut reader, notices);
        }
    }
    Ok(())
}

fn arguments(given: Value, reader: &mut JsonReader, notices: &mut Notices) -> Value {
    let mut parse = |value: &Value| reader.arguments(value.as_str()?).ok();
    if given.is_object() {
        return given;
    }
    if given.is_null() || given.as_str().is_some_and(|text| text.trim().is_empty()) {
        return json!({});
    }
    let parsed = match parse(&given) {
        Some(object @ Value::Object(_)) => return object,
        other => other,
    };
    notices.add("a tool call's arguments were no JSON object, so the model got them as one");
    match parsed {
        Some(Value::Null) => json!({}),
        // Some clients encode them twice.
        _ => parsed.as_ref().and_then(parse).filter(Value::is_object).unwrap_or(json!({"invalid_arguments": given})),
    }
}

/// Lets the `<think>` block that opens an assistant's text be markup, as it was when the model wrote it. Its opener may
/// have been in the prompt, and its closer may be yet to come if the message is `continued`.
pub fn trust_reasoning(message: &mut Value, continued: bool, model: &Model) {
    let format = ReasoningFormat::Think;
    let is_inline = role(message) == "assistant" && message.get("reasoning_content").is_none();
    if !is_inline || model.caps.reasoning != Some(format) {
        return;
    }
    let (text, opener, closer) = (content(message), format.opener(), format.closer());
    let opens = text.trim_start().starts_with(opener);
    let splits = || {
        let source = model.template.as_ref().map_or("", |template| template.source());
        ["'", "\""].iter().any(|quote| source.contains(&format!("split({quote}{closer}")))
    };
    let is_mention = |at: usize| text[..at].contains(opener) || is_in_prose(&text[..at], &text[at + closer.len()..]);
    let end = ReasoningBlock::end(text, closer).filter(|&at| opens || (continued || splits()) && !is_mention(at));
    let start = text.find(opener).filter(|_| opens && (continued || end.is_some()));
    let mut marked = text.to_owned();
    for (at, marker) in [(end, closer), (start, opener)] {
        if let Some(at) = at {
            marked.replace_range(at..at + marker.len(), &model.control_tokens.trust(marker));
        }
    }
    message["content"] = marked.into();
}

/// Whether a marker between these texts stands in a sentence, a block quote or indented code.
fn is_in_prose(before: &str, after: &str) -> bool {
    let mut quotes = Quotes::default();
    quotes.feed(before);
    quotes.marker();
    let follows_word = before.ends_with([' ', '(', '[', '*', '_', '/']) && !after.starts_with(['\r', '\n']);
    quotes.in_block() || follows_word || after.starts_with(['.', ',', ';', ':', ')'])
}

/// Takes tidy messages, with results in the order of their calls. `instructions` join the system prompt.
pub fn fit(mut messages: Vec<Value>, instructions: Option<String>, model: &Model) -> Vec<Value> {
    let lacks = &model.caps.lacks;
    if let Some(instructions) = instructions {
        match messages.first_mut().filter(|first| role(first) == "system") {
            Some(system) => append(system, &instructions),
            None => messages.insert(0, json!({"role": "system", "content": instructions})),
        }
    }
    if let Some(format) = model.caps.calls {
        format.fit_history(&mut messages);
    }
    if lacks.several_calls {
        messages = one_call_a_turn(messages);
    }
    let mut fitted: Vec<Value> = Vec::with_capacity(messages.len());
    // The role that the client gave the last fitted message.
    let mut before = String::new();
    for mut message in messages {
        fit_calls(&mut message, model);
        let given = role(&message).to_owned();
        let misplaced = given == "system" && if fitted.is_empty() { lacks.system } else { lacks.late_system };
        if given == "tool" && lacks.results {
            message = result_as_text(&message, model);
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

/// A result as a user's message.
pub fn result_as_text(result: &Value, model: &Model) -> Value {
    let [opener, closer] = ["<tool_response>", "</tool_response>"].map(|marker| model.control_tokens.trust(marker));
    json!({"role": "user", "content": format!("{opener}\n{}\n{closer}", content(result))})
}

/// Calls as the assistant's text. Only the format's own markers are markup.
pub fn write_calls(calls: &[Value], model: &Model) -> String {
    let functions: Vec<_> = calls.iter().map(|call| &call["function"]).collect();
    model.caps.calls.unwrap_or(CallFormat::FALLBACK).write(&functions, &|marker| model.control_tokens.trust(marker))
}

/// For the system prompt of a model whose template has no place for tools.
pub fn instructions(definitions: &[Value], model: &Model) -> String {
    let list: Vec<_> = definitions.iter().map(|tool| python_json(&tool["function"])).collect();
    let example = json!({"function": {"name": "TOOL_NAME", "arguments": {"ARGUMENT": "VALUE"}}});
    format!(
        "You can use these tools, each given with the JSON schema of its arguments:\n{}\n\n\
         To use a tool, write the following, and its result will be sent to you:\n{}",
        list.join("\n"),
        write_calls(&[example], model),
    )
}

pub fn append(message: &mut Value, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() || text.is_empty() { "" } else { "\n\n" }, text]);
    }
}

fn fit_calls(message: &mut Value, model: &Model) {
    let caps = &model.caps;
    let Some(Value::Array(mut calls)) = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"))
    else {
        return;
    };
    if caps.lacks.calls {
        return append(message, &write_calls(&calls, model));
    }
    for call in calls.iter_mut().filter(|_| caps.lacks.object_arguments) {
        call["function"]["arguments"] = python_json(&call["function"]["arguments"]).into();
    }
    message["tool_calls"] = calls.into();
    // Harmony's template has one place for what comes before a call, and refuses to choose.
    if let Some(reasoning) = message["reasoning_content"].as_str().filter(|_| caps.is_harmony()) {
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
        let mut first = Some(message);
        for call in calls {
            let mut turn = first.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            turn["tool_calls"] = json!([call]);
            turns.push(turn);
            turns.extend(messages.next_if(|next| role(next) == "tool"));
        }
    }
    turns
}
