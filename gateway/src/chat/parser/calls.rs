//! Reads tool calls from their markup.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::{harmony, tags};
use crate::chat::marks::{ARGUMENTS, CALL_ID, MESSAGE};
use crate::chat::tools::is_name;
use crate::chat::{CallFormat, Tool};

pub struct Call {
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

#[derive(Clone)]
pub struct Reader {
    pub format: CallFormat,
    pub tools: Arc<[Tool]>,
}

impl Reader {
    /// The calls that the markup begins with, and the text after them. Absent if it is malformed.
    pub fn read<'a>(&self, markup: &'a str) -> Option<(Vec<Call>, &'a str)> {
        let marked = self.body(markup);
        let body = marked.unwrap_or(markup);
        let (calls, rest) = match self.format {
            CallFormat::Tags => (vec![tags::read(self.unclosed(body), &self.tools)?], ""),
            CallFormat::Hermes => objects(self.unclosed(body)).filter(|(_, rest)| rest.trim().is_empty())?,
            CallFormat::Harmony => {
                let (header, body) = markup.split_once(MESSAGE)?;
                let recipient = harmony::recipient(header)?;
                named(recipient.strip_prefix("functions.").unwrap_or(recipient), body)?
            }
            CallFormat::Mistral if !body.trim_start().starts_with(['[', '{']) => {
                let (head, body) = body.split_once(ARGUMENTS).or_else(|| Some(body.split_at(body.find('{')?)))?;
                named(head.split(CALL_ID).next()?.trim(), body)?
            }
            _ => objects(body)?,
        };
        // A marked call to an unknown tool is still a call, which the client can answer with an error.
        let is_meant = |call: &Call| marked.is_some() || self.tools.iter().any(|tool| tool.name == call.name);
        let is_meant = |call: &Call| is_name(&call.name) && (self.format == CallFormat::Harmony || is_meant(call));
        calls.iter().all(is_meant).then_some((calls, rest))
    }

    /// The calls of a text that has nothing else.
    pub fn read_all(&self, text: &str) -> Option<Vec<Call>> {
        let blocks = text.trim().split_inclusive(self.format.closer()?);
        let calls: Vec<_> = blocks.map(|block| Some(self.read(block.trim_start())?.0)).collect::<Option<_>>()?;
        Some(calls.into_iter().flatten().collect()).filter(|calls: &Vec<_>| !calls.is_empty())
    }

    /// Whether the text could grow into a call between two marks.
    pub fn may_begin(&self, text: &str) -> bool {
        let Some(body) = self.body(text).filter(|_| self.format.closer().is_some()) else { return false };
        let (body, expected) = (body.trim_start(), if self.format == CallFormat::Tags { tags::FUNCTION } else { "{" });
        body.starts_with(expected) || expected.starts_with(body)
    }

    /// Whether the markup ends inside an argument, where a mark is only part of the value.
    pub fn is_in_value(&self, markup: &str) -> bool {
        if self.format == CallFormat::Tags {
            return tags::is_in_value(markup);
        }
        let (mut quoted, mut escaped) = (false, false);
        for byte in markup.bytes() {
            // No JSON string spans lines, so a stray quote does not swallow the calls after it.
            quoted = byte != b'\n' && quoted != (byte == b'"' && !escaped);
            escaped = byte == b'\\' && !escaped;
        }
        quoted
    }

    fn body<'a>(&self, markup: &'a str) -> Option<&'a str> {
        self.format.openers().iter().find_map(|opener| markup.strip_prefix(opener))
    }

    fn unclosed<'a>(&self, body: &'a str) -> &'a str {
        self.format.closer().and_then(|closer| body.strip_suffix(closer)).unwrap_or(body).trim()
    }
}

/// The JSON value that the text begins with, and what follows it.
fn leading_json(text: &str) -> Option<(&str, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let value = values.next()?.ok()?;
    Some((value.get(), &text[values.byte_offset()..]))
}

fn named<'a>(name: &str, body: &'a str) -> Option<(Vec<Call>, &'a str)> {
    let (value, rest) = leading_json(body)?;
    Some((vec![Call { name: name.into(), arguments: arguments(value)? }], rest))
}

/// Objects with a name and arguments: in an array, or one after another.
fn objects(mut text: &str) -> Option<(Vec<Call>, &str)> {
    let mut calls = Vec::new();
    while let Some((value, rest)) = leading_json(text.trim_start().trim_start_matches(';')) {
        let found = match serde_json::from_str::<Vec<&RawValue>>(value) {
            Ok(items) => items.iter().map(|item| object(item.get())).collect(),
            Err(_) => object(value).map(|call| vec![call]),
        };
        let Some(found) = found.filter(|found: &Vec<_>| !found.is_empty()) else { break };
        calls.extend(found);
        text = rest;
    }
    (!calls.is_empty()).then_some((calls, text))
}

fn object(json: &str) -> Option<Call> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let name = serde_json::from_str(fields.get("name")?.get()).ok()?;
    let arguments = match fields.get("arguments").or(fields.get("parameters")) {
        Some(value) => arguments(value.get())?,
        // Other fields may be arguments in the wrong place, which must not be lost.
        None if fields.len() == 1 => "{}".into(),
        None => return None,
    };
    Some(Call { name, arguments })
}

/// Takes an object, or a string that holds one.
fn arguments(json: &str) -> Option<String> {
    let json = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
    // It has to parse in full, or the client could not send it back.
    serde_json::from_str::<serde_json::Value>(&json).ok()?.is_object().then_some(json)
}
