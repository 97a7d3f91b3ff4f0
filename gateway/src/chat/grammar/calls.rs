//! The grammar of tool calls in each format.

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::rules::{Rules, Strictness, literal};
use super::{Callable, tags};
use crate::chat::markers::{ARGUMENTS, CALL_ID, CHANNEL, CONSTRAIN, MESSAGE};
use crate::chat::schema::Schema;
use crate::chat::{CallFormat, Tool};

/// All of a reply's calls, but for the marker that opens the first. Harmony has no such marker.
pub fn after_opener(rules: &mut Rules, format: CallFormat, tools: &[Callable], several: bool) -> Result<String, Error> {
    let calls: Result<Vec<_>, _> =
        tools.iter().map(|&(_, tool, strictness)| call(rules, format, tool, strictness)).collect();
    let call = rules.rule(&calls?.join(" | "))?;
    let opener = rules.marker(format.openers()[0]);
    let repeated = |one: &str, between: &str| if several { format!("{one} ({between} {one})*") } else { one.into() };
    let all = match format {
        CallFormat::Hermes | CallFormat::Tags => {
            let closer = rules.marker(format.closer().unwrap_or_default());
            repeated(&format!("{call} {closer}"), &format!(r#""\n" {opener}"#))
        }
        CallFormat::Mistral if rules.model.caps.names_before_arguments => repeated(&call, &opener),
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

fn call(rules: &mut Rules, format: CallFormat, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
    let schema = if strictness == Strictness::Outline { Schema::of(tool).outline() } else { arguments_schema(tool) };
    let name = &tool.name;
    if format == CallFormat::Tags {
        let head = literal(&format!("\n<function={name}>\n"));
        return Ok(format!(r#"{head} {} "</function>\n""#, tags::parameters(rules, &schema, strictness)?));
    }
    let arguments = rules.json(&schema, strictness)?;
    let object = |around: &str, key: &str| {
        let head = literal(&format!(r#"{around}{{"name": "{name}", "{key}": "#));
        format!("{head} {arguments} {}", literal(&format!("}}{around}")))
    };
    Ok(match format {
        CallFormat::Hermes => object("\n", "arguments"),
        CallFormat::Llama => object("", "parameters"),
        CallFormat::Mistral if rules.model.caps.names_before_arguments => {
            let id = rules.model.markers.id(CALL_ID).map(|id| format!("(<[{id}]> /[a-zA-Z0-9]{{9}}/)?"));
            format!("{} {} {} {arguments}", literal(name), id.unwrap_or_default(), rules.marker(ARGUMENTS))
        }
        CallFormat::Harmony => {
            let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|marker| rules.marker(marker));
            let to = literal(&format!(" to=functions.{name}"));
            let header = format!(r#"({channel} "commentary" {to} | {to} {channel} "commentary")"#);
            format!(r#"{header} (" " {constrain}? "json")? {message} {arguments}"#)
        }
        _ => object("", "arguments"),
    })
}
