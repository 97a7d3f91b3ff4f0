//! The grammar of tool calls in each format.

use serde_json::{Value, json};
use spillway_grammar::Error;

use super::rules::{Rigour, Rules, literal};
use super::{Callable, tags};
use crate::chat::marks::{ARGUMENTS, CALL_ID, CHANNEL, CONSTRAIN, MESSAGE};
use crate::chat::schema::Schema;
use crate::chat::{CallFormat, Tool};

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
    let schema = if rigour == Rigour::Outline { Schema::of(tool).outline() } else { arguments_schema(tool) };
    let name = &tool.name;
    if format == CallFormat::Tags {
        let head = literal(&format!("\n<function={name}>\n"));
        return Ok(format!(r#"{head} {} "</function>\n""#, tags::parameters(rules, &schema, rigour)?));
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
