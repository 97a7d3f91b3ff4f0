//! Harmony, of gpt-oss: a call is a message to `functions.NAME`, with JSON arguments.
//!
//! Harmony also frames reasoning and text as messages, so the parser and the reply's grammar have a mode for it.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::json_calls;
use super::{Call, CallText, Format, Syntax};
use crate::chat::Tool;
use crate::chat::framing::{CHANNEL, CONSTRAIN, Framing, MESSAGE};
use crate::chat::grammar::{Rules, Strictness, literal};

pub struct Harmony;

impl Format for Harmony {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["gpt_oss"],
            signs: &[CHANNEL, "<|call|>"],
            openers: &[CHANNEL],
            framing: Some(Framing::Harmony),
            ..Syntax::DEFAULT
        }
    }

    /// The header has decided that already.
    fn can_begin(&self, _: &str, _: bool, _: &[Tool]) -> Option<bool> {
        Some(true)
    }

    /// The body is the whole message, with its header.
    fn parse<'a>(&self, CallText { body, .. }: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let (header, arguments) = Framing::Harmony.split(body)?;
        let (mut calls, rest) = json_calls::named(Framing::Harmony.recipient(header, tools)?, arguments)?;
        calls[0].is_repaired |= !body.contains(MESSAGE);
        rest.trim().is_empty().then_some((calls, rest))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let arguments = rules.json_arguments(tool, strictness)?;
        let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|marker| rules.marker(marker));
        let to = literal(&format!(" to=functions.{}", tool.name));
        let header = format!(r#"({channel} "commentary" {to} | {to} {channel} "commentary")"#);
        Ok(format!(r#"{header} (" " {constrain}? "json")? {message} {arguments}"#))
    }

    fn write(&self, functions: &[&Value], _: &dyn Fn(&str) -> String) -> String {
        json_calls::write_objects(functions, "arguments").join("\n")
    }
}

/// The gpt-oss template joins the default of a choice to a string, and fails if it is anything else.
pub fn spell_default(property: &mut Value) {
    let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
    if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
        *default = default.to_string().into();
    }
}
