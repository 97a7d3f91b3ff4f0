//! Arguments that are written without their types.

use std::collections::HashMap;

use serde_json::Value;

use super::json;
use crate::chat::grammar::ArgumentTags;
use crate::chat::schema::{Branch, Schema, ValueSyntax};
use crate::chat::tojson::python_json;

/// A function's arguments, each between its tags.
pub fn write(function: &Value, tags: &ArgumentTags, trust: &dyn Fn(&str) -> String) -> String {
    let [before_key, after_key, after_value] = [tags.before_key, tags.after_key, tags.after_value].map(trust);
    let after_json_key = tags.after_json_key.map_or(after_key.clone(), trust);
    let argument = |(key, value): (&String, &Value)| {
        let after_key = if value.is_string() { &after_key } else { &after_json_key };
        let value = value.as_str().map_or_else(|| python_json(value), String::from);
        format!("{before_key}{key}{after_key}{value}{after_value}")
    };
    function["arguments"].as_object().into_iter().flatten().map(argument).collect()
}

/// The keys and their texts as a JSON object. Absent if a key has two values.
pub fn object(fields: &[(&str, &str)], schema: &Schema<'_>, strict: bool) -> Option<String> {
    marked_object(fields, &HashMap::new(), schema, schema.branches(), strict)
}

/// The same, where the call says of some keys whether each `is_string`. That decides unless the schema rules it out.
/// The object is to fit one of the `branches`.
pub fn marked_object<'a>(
    fields: &[(&str, &str)],
    is_string: &HashMap<&str, bool>,
    schema: &Schema<'a>,
    branches: &[Branch<'a>],
    strict: bool,
) -> Option<String> {
    let (mut texts, mut distinct) = (HashMap::new(), Vec::new());
    for &(key, text) in fields {
        match texts.insert(key, text) {
            None => distinct.push((key, text)),
            Some(earlier) if earlier != text => return None,
            Some(_) => {}
        }
    }
    // Of a union, the branch that the call fits best: the fewest faults, then the fewest keys that it does not know.
    let misfit = |branch: &&Branch<'a>| {
        let missing = branch.required().into_iter().filter(|key| !texts.contains_key(key)).count();
        let wrong = distinct.iter().filter(|(key, text)| !typed(text, &schema.property(branch, key), schema, strict).1);
        let unknown = distinct.iter().filter(|(key, _)| schema.property(branch, key).is_empty());
        (missing + wrong.count(), unknown.count())
    };
    let best = if branches.len() > 1 { branches.iter().min_by_key(misfit) } else { None };
    let members = distinct.iter().map(|&(key, text)| {
        let mut properties = best.into_iter().chain(branches).map(|branch| schema.property(branch, key));
        let property = properties.find(|property| !property.is_empty()).unwrap_or_default();
        let marked = is_string.get(key).and_then(|&is_string| {
            let json = if is_string { Value::from(text).to_string() } else { text.trim().into() };
            serde_json::from_str(&json).is_ok_and(|value| schema.alternatives(&property).allow(&value)).then_some(json)
        });
        // A strict schema's grammar has held the text to its own reading.
        let marked =
            marked.filter(|_| !strict || !matches!(schema.alternatives(&property).syntax(true), ValueSyntax::Json));
        format!("{}: {}", Value::from(key), marked.unwrap_or_else(|| typed(text, &property, schema, strict).0))
    });
    Some(format!("{{{}}}", members.collect::<Vec<_>>().join(", ")))
}

/// The value as JSON, and whether it fits. What fits no type of the schema's is passed on, for the client to refuse.
pub fn typed<'a>(text: &str, property: &[&'a Value], schema: &Schema<'a>, strict: bool) -> (String, bool) {
    let alternatives = schema.alternatives(property);
    let string = Value::from(text);
    let fits_as_string = alternatives.allow(&string);
    let trimmed = text.trim();
    // Qwen3.5 writes these as Python does.
    let constant = json::CONSTANTS.iter().find(|(python, _)| *python == trimmed).map(|(_, json)| *json);
    let repaired = if fits_as_string { None } else { json::whole(trimmed) };
    let json = repaired.as_deref().or(constant).unwrap_or(trimmed);
    let value = serde_json::from_str::<Value>(json).ok().filter(|value| match alternatives.syntax(strict) {
        ValueSyntax::Json => true,
        ValueSyntax::Choice(_) if fits_as_string => false,
        ValueSyntax::Choice(_) => alternatives.allow(value),
        ValueSyntax::Bare => !value.is_string() && alternatives.allow(value),
    });
    match value {
        Some(value) => (json.into(), alternatives.allow(&value)),
        None => (string.to_string(), fits_as_string),
    }
}
