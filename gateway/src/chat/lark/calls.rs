//! The grammar of tool calls in each format.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::Callable;
use super::rules::{Rigour, Rules, literal};
use crate::chat::marks::{ARGUMENTS, CALL_ID, CHANNEL, CONSTRAIN, MESSAGE};
use crate::chat::schema::Writing;
use crate::chat::{CallFormat, Tool};
use crate::text::python_json;

const VALUE_END: &str = "\n</parameter>\n";

/// Keywords of a tool's schema that tags can honour.
const TAG_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "$schema",
    "$defs",
    "definitions",
];

/// All of a reply's calls, but for the mark that opens the first. Harmony has no such mark.
pub fn after_opener(rules: &mut Rules, format: CallFormat, tools: &[Callable], several: bool) -> Result<String, Error> {
    let calls: Result<Vec<_>, _> = tools.iter().map(|&(_, tool, rigour)| call(rules, format, tool, rigour)).collect();
    let call = rules.rule(&calls?.join(" | "))?;
    let opener = rules.mark(format.openers()[0]);
    let repeated = |one: &str, between: &str| if several { format!("{one} ({between} {one})*") } else { one.into() };
    let all = match format {
        CallFormat::Hermes | CallFormat::Tags => {
            let closer = rules.mark(format.closer().unwrap_or_default());
            repeated(&format!("{call} {closer}"), &format!(r#""\n" {opener}"#))
        }
        CallFormat::Mistral if rules.model.dialect.names_before_arguments => repeated(&call, &opener),
        CallFormat::Mistral | CallFormat::Granite => format!(r#"" "? "[" {} "]""#, repeated(&call, r#"", ""#)),
        CallFormat::Llama | CallFormat::Harmony => call,
    };
    rules.rule(&all)
}

pub fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"additionalProperties": false}));
    schema["type"] = "object".into();
    schema
}

fn call(rules: &mut Rules, format: CallFormat, tool: &Tool, rigour: Rigour) -> Result<String, Error> {
    let schema = arguments_schema(tool);
    let name = &tool.name;
    if format == CallFormat::Tags {
        let head = literal(&format!("\n<function={name}>\n"));
        return Ok(format!(r#"{head} {} "</function>\n""#, parameters(rules, &schema, rigour)?));
    }
    let arguments = rules.json(&schema, rigour)?;
    let object = |around: &str, key: &str| {
        let head = literal(&format!(r#"{around}{{"name": "{name}", "{key}": "#));
        format!("{head} {arguments} {}", literal(&format!("}}{around}")))
    };
    Ok(match format {
        CallFormat::Hermes => object("\n", "arguments"),
        CallFormat::Llama => object("", "parameters"),
        CallFormat::Mistral if rules.model.dialect.names_before_arguments => {
            let id = rules.model.marks.id(CALL_ID).map(|id| format!("(<[{id}]> /[a-zA-Z0-9]{{9}}/)?"));
            format!("{} {} {} {arguments}", literal(name), id.unwrap_or_default(), rules.mark(ARGUMENTS))
        }
        CallFormat::Harmony => {
            let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|mark| rules.mark(mark));
            let to = literal(&format!(" to=functions.{name}"));
            let header = format!(r#"({channel} "commentary" {to} | {to} {channel} "commentary")"#);
            format!(r#"{header} (" " {constrain}? "json")? {message} {arguments}"#)
        }
        _ => object("", "arguments"),
    })
}

/// A tag for each argument, in the schema's order.
fn parameters(rules: &mut Rules, schema: &Value, rigour: Rigour) -> Result<String, Error> {
    let strict = rigour == Rigour::Strict;
    let mut keywords = schema.as_object().into_iter().flat_map(|keywords| keywords.keys());
    if let Some(keyword) = keywords.find(|key| strict && !TAG_KEYWORDS.contains(&key.as_str())) {
        return Err(Error::Grammar(format!("this model's calls cannot be held to `{keyword}` at the top of a schema")));
    }
    let bare = rules.text_through(VALUE_END)?;
    let required: BTreeSet<_> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let described = schema["properties"].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
    let others = required.iter().filter(|&&key| schema["properties"].get(key).is_none());
    let properties: Vec<_> = described.chain(others.map(|&key| (key, &schema["additionalProperties"]))).collect();
    let is_open = properties.is_empty() && !strict && schema["additionalProperties"] != false;
    if rigour == Rigour::AnyObject || is_open {
        return Ok(format!(r#"("<parameter=" /[^<>\n]+/ ">\n" {bare})*"#));
    }
    let mut tags = Vec::new();
    for (key, property) in properties {
        if key.contains(['>', '\n']) {
            return Err(Error::Grammar("this model's calls cannot name an argument with `>` or a line break".into()));
        }
        let value = match Writing::of(property, schema, strict) {
            Writing::Bare => bare.clone(),
            Writing::Choice(choices) => {
                let spell = |choice: &Value| choice.as_str().map_or_else(|| python_json(choice), String::from);
                let choices: Vec<_> = choices.into_iter().map(|choice| literal(&(spell(choice) + VALUE_END))).collect();
                rules.rule(&choices.join(" | "))?
            }
            Writing::Json => format!("{} {}", rules.json(&standalone(property, schema)?, rigour)?, literal(VALUE_END)),
        };
        let optional = if required.contains(key) { "" } else { "?" };
        tags.push(rules.rule(&format!("{} {value}", literal(&format!("<parameter={key}>\n"))))? + optional);
    }
    Ok(tags.join(" "))
}

/// The property's schema, with a copy of the root for its references to point into.
fn standalone(property: &Value, root: &Value) -> Result<Value, Error> {
    const REFERENCE: &str = r##""$ref":"#"##;
    if !property.to_string().contains(REFERENCE) {
        return Ok(property.clone());
    }
    let both = json!({"$defs": {"root": root}, "allOf": [property]}).to_string();
    serde_json::from_str(&both.replace(REFERENCE, &format!("{REFERENCE}/$defs/root")))
        .map_err(|error| Error::Grammar(error.to_string()))
}
