//! Calls that are written in JSON: their parser, their grammar and their text.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use spillway_grammar::Error;

use super::{json, repaired, repeated};
use crate::chat::Tool;
use crate::chat::formats::{Call, CallText};
use crate::chat::grammar::{Rules, Strictness, literal};
use crate::chat::tojson::python_json;

/// A call whose name stood apart, before the JSON object of its arguments.
pub fn named<'a>(name: &str, body: &'a str) -> Option<(Vec<Call>, &'a str)> {
    let (arguments, rest) = match json::leading(body) {
        Some((json, rest)) => (arguments(&json)?, rest),
        None => (arguments(body)?, ""),
    };
    let is_repaired = !body.contains(&arguments);
    Some((vec![Call { name: name.into(), arguments, is_repaired }], rest))
}

/// Objects with a name and arguments: in an array, or one after another.
pub fn objects(mut text: &str) -> Option<(Vec<Call>, &str)> {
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

/// Such objects as all that stands between two markers, of which one may be missing.
pub fn enclosed(call: CallText<'_>) -> Option<Vec<Call>> {
    match objects(call.body) {
        // With neither marker, JSON may be an answer.
        _ if !call.has_opener && !call.has_closer => None,
        Some((calls, rest)) if rest.trim().is_empty() => Some(calls),
        Some((calls, rest)) => (rest.trim() == "}").then(|| repaired(calls)),
        None => Some(vec![without_last_brace(call.body).filter(|_| call.has_closer)?]),
    }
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

/// An object that lacks its last brace. If an argument holds an object, the brace could belong in several places.
fn without_last_brace(body: &str) -> Option<Call> {
    fn holds_object(value: &Value) -> bool {
        value.is_object() || value.as_array().is_some_and(|items| items.iter().any(holds_object))
    }
    let call = object(&json::whole(&format!("{body}}}"))?, true).filter(|_| body.trim_end().ends_with('}'))?;
    let arguments: Value = serde_json::from_str(&call.arguments).ok()?;
    (!arguments.as_object()?.values().any(holds_object)).then_some(call)
}

/// The grammar of an object with the tool's name, and its arguments under `key`, with `padding` on both sides.
pub fn object_grammar(
    rules: &mut Rules,
    tool: &Tool,
    strictness: Strictness,
    key: &str,
    padding: &str,
) -> Result<String, Error> {
    let head = literal(&format!(r#"{padding}{{"name": "{}", "{key}": "#, tool.name));
    Ok(format!("{head} {} {}", rules.json_arguments(tool, strictness)?, literal(&format!("}}{padding}"))))
}

pub fn array_grammar(call: &str, several: bool) -> String {
    format!(r#"" "? "[" {} "]""#, repeated(call, r#"", ""#, several))
}

/// An object for each call, with its arguments under `key`.
pub fn write_objects(functions: &[&Value], key: &str) -> Vec<String> {
    functions
        .iter()
        .map(|function| python_json(&json!({"name": function["name"], key: function["arguments"]})))
        .collect()
}

pub fn write_array(functions: &[&Value]) -> String {
    format!("[{}]", write_objects(functions, "arguments").join(", "))
}
