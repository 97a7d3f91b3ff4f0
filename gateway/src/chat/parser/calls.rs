//! Reads tool calls from their markup.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

use super::tags::{FUNCTION, FUNCTION_END, PARAMETER};
use super::{harmony, json, tags};
use crate::chat::markers::{ARGUMENTS, CALL_ID, MESSAGE};
use crate::chat::tools::{is_name, is_name_letter};
use crate::chat::{CallFormat, Tool};

#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
    /// Its markup had a typo, so it counts only if the request lists the tool.
    pub is_repaired: bool,
}

#[derive(Clone)]
pub struct CallParser {
    pub format: CallFormat,
    pub tools: Arc<[Tool]>,
}

impl CallParser {
    /// The calls that the markup begins with, and the text after them. Absent unless it has exactly one reading.
    /// `is_closed` says that it ends with the closing marker.
    pub fn read<'a>(&self, markup: &'a str, is_closed: bool) -> Option<(Vec<Call>, &'a str)> {
        let after_opener = self.body(markup);
        let body = after_opener.unwrap_or(markup);
        let (calls, rest) = match self.format {
            CallFormat::Hermes | CallFormat::Tags => (self.enclosed(body, after_opener.is_some(), is_closed)?, ""),
            CallFormat::Harmony => {
                let (header, body) = markup.split_once(MESSAGE).or_else(|| Some(markup.split_at(markup.find('{')?)))?;
                let (mut calls, rest) = named(harmony::recipient(header, &self.tools)?, body)?;
                calls[0].is_repaired |= !markup.contains(MESSAGE);
                rest.trim().is_empty().then_some((calls, rest))?
            }
            CallFormat::Mistral if !body.trim_start().starts_with(['[', '{']) => {
                let (head, body) = body.split_once(ARGUMENTS).or_else(|| Some(body.split_at(body.find('{')?)))?;
                let (name, id) = head.split_once(CALL_ID).unwrap_or((head, ""));
                named(name.trim(), body).filter(|_| id.trim().chars().all(is_name_letter))?
            }
            _ => objects(body)?,
        };
        let lacks_opener = after_opener.is_none() && self.format != CallFormat::Harmony;
        let is_meant = |call: &Call| match self.tools.iter().find(|tool| tool.name == call.name) {
            // The grammar held it to its schema only if it began as the format says.
            Some(tool) => !(tool.strict && lacks_opener && self.format != CallFormat::Llama),
            // A sound call to an unknown tool is still a call, which the client can answer with an error.
            None => is_name(&call.name) && !call.is_repaired && !lacks_opener,
        };
        (!calls.is_empty() && calls.iter().all(is_meant)).then_some((calls, rest))
    }

    /// The calls of a text that has nothing else.
    pub fn read_all(&self, text: &str) -> Option<Vec<Call>> {
        let closer = self.format.closer()?;
        let read = |block: &str| self.body(block).and(self.read(block, block.ends_with(closer)).map(|read| read.0));
        let blocks = text.trim().split_inclusive(closer);
        let calls: Vec<_> = blocks.map(|block| read(block.trim_start())).collect::<Option<_>>()?;
        Some(calls.concat()).filter(|calls| !calls.is_empty())
    }

    /// Whether markup that begins so, less its whitespace and its opener, can be a call. Absent if it is too short.
    pub fn can_begin(&self, head: &str, has_opener: bool) -> Option<bool> {
        let is_enclosed = self.format.closer().is_some();
        if let Some(name) = head.strip_prefix(FUNCTION).filter(|_| is_enclosed) {
            let after_name = name.trim_start_matches(is_name_letter);
            let tags = [PARAMETER, FUNCTION_END].map(|tag| format!(">{tag}"));
            return if has_opener { Some(true) } else { begins_with(after_name, &tags) };
        }
        match (self.format, has_opener) {
            (CallFormat::Hermes | CallFormat::Tags, true) => begins_with(head, &["{", "[", FUNCTION]),
            (CallFormat::Hermes | CallFormat::Tags, false) => {
                begins_with(head, &["{\"name\"", "{'name'", "{\"arguments\"", FUNCTION])
            }
            (CallFormat::Mistral, true) => begins_with(head.trim_start_matches(is_name_letter), &["{", "["]),
            (CallFormat::Mistral, false) if !head.starts_with('[') => {
                let heads =
                    self.tools.iter().flat_map(|tool| [ARGUMENTS, CALL_ID].map(|marker| tool.name.clone() + marker));
                begins_with(head, &heads.collect::<Vec<_>>())
            }
            (CallFormat::Mistral | CallFormat::Granite, false) => begins_with(head, &["[{"]),
            (CallFormat::Llama, false) => begins_with(head, &["{"]),
            _ => begins_with(head, &["{", "["]),
        }
    }

    pub fn body<'a>(&self, markup: &'a str) -> Option<&'a str> {
        self.format.openers().iter().find_map(|opener| markup.strip_prefix(opener))
    }

    /// What stands between `<tool_call>` tags. Models that know both forms of it mix them up.
    fn enclosed(&self, body: &str, has_opener: bool, is_closed: bool) -> Option<Vec<Call>> {
        let body = if is_closed { body.trim_end().strip_suffix(self.format.closer()?)? } else { body }.trim_start();
        let has_tags = body.starts_with(FUNCTION);
        let (mut calls, has_typo) = match objects(body) {
            _ if has_tags => (tags::read(body, is_closed, &self.tools)?, false),
            // With neither marker, JSON may be an answer.
            _ if !has_opener && !is_closed => return None,
            Some((calls, rest)) => (Some(calls).filter(|_| matches!(rest.trim(), "" | "}"))?, !rest.trim().is_empty()),
            None => (vec![without_last_brace(body).filter(|_| is_closed)?], true),
        };
        for call in &mut calls {
            call.is_repaired |= has_typo || has_tags != (self.format == CallFormat::Tags);
        }
        Some(calls)
    }
}

fn begins_with(head: &str, starts: &[impl AsRef<str>]) -> Option<bool> {
    let is_begun = starts.iter().any(|start| head.starts_with(start.as_ref()));
    (is_begun || !starts.iter().any(|start| start.as_ref().starts_with(head))).then_some(is_begun)
}

fn named<'a>(name: &str, body: &'a str) -> Option<(Vec<Call>, &'a str)> {
    let (arguments, rest) = match json::leading(body) {
        Some((json, rest)) => (arguments(&json)?, rest),
        None => (arguments(body)?, ""),
    };
    let is_repaired = !body.contains(&arguments);
    Some((vec![Call { name: name.into(), arguments, is_repaired }], rest))
}

/// Objects with a name and arguments: in an array, or one after another.
fn objects(mut text: &str) -> Option<(Vec<Call>, &str)> {
    let mut calls = Vec::new();
    while let Some((json, rest)) = json::leading(text.trim_start().trim_start_matches([';', ','])) {
        let is_repaired = !text[..text.len() - rest.len()].ends_with(&json);
        let found = match serde_json::from_str::<Vec<&RawValue>>(&json) {
            Ok(items) => items.iter().map(|item| object(item.get(), is_repaired)).collect(),
            Err(_) => object(&json, is_repaired).map(|call| vec![call]),
        };
        let Some(found) = found.filter(|found: &Vec<_>| !found.is_empty()) else { break };
        calls.extend(found);
        text = rest;
    }
    (!calls.is_empty()).then_some((calls, text))
}

/// If an argument holds an object, the brace could have been dropped in more than one place.
fn without_last_brace(body: &str) -> Option<Call> {
    fn holds_object(value: &Value) -> bool {
        value.is_object() || value.as_array().is_some_and(|items| items.iter().any(holds_object))
    }
    let call = object(&json::whole(&format!("{body}}}"))?, true).filter(|_| body.trim_end().ends_with('}'))?;
    let arguments: Value = serde_json::from_str(&call.arguments).ok()?;
    (!arguments.as_object()?.values().any(holds_object)).then_some(call)
}

fn object(json: &str, is_repaired: bool) -> Option<Call> {
    let mut fields: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let name = serde_json::from_str(fields.remove("name")?.get()).ok()?;
    let arguments = match fields.remove("arguments").or_else(|| fields.remove("parameters")) {
        Some(value) => {
            fields.retain(|key, _| key != "id" && key != "type");
            arguments(value.get())?
        }
        None => "{}".into(),
    };
    // Other fields may be arguments in the wrong place, which must not be lost.
    fields.is_empty().then_some(Call { name, arguments, is_repaired })
}

/// Takes an object, or a string that holds one.
fn arguments(json: &str) -> Option<String> {
    let json = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
    json::whole(&json).filter(|json| json.starts_with('{'))
}
