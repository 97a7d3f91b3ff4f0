//! Harmony, of gpt-oss: a call is a message to `functions.NAME`, with JSON arguments.
//!
//! Harmony also frames reasoning and text as messages, so the parser and the reply's grammar have a mode for it.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::json_calls;
use super::{Call, CallText, Format, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness, literal};

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
/// What Harmony puts before each of the model's messages.
pub const ASSISTANT: &str = "<|start|>assistant";

/// The words of a header that name no tool.
pub const KEYWORDS: [&str; 8] = ["assistant", "to=assistant", "to=", "analysis", "commentary", "final", "json", "code"];

pub struct Harmony;

impl Format for Harmony {
    fn syntax(&self) -> &'static Syntax {
        &Syntax { names: &["gpt_oss"], signs: &[CHANNEL, "<|call|>"], openers: &[CHANNEL], ..Syntax::DEFAULT }
    }

    /// The header has decided that already.
    fn can_begin(&self, _: &str, _: bool, _: &[Tool]) -> Option<bool> {
        Some(true)
    }

    /// The body is the whole message, with its header.
    fn parse<'a>(&self, CallText { body, .. }: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let (header, arguments) = body.split_once(MESSAGE).or_else(|| Some(body.split_at(body.find('{')?)))?;
        let (mut calls, rest) = json_calls::named(recipient(header, tools)?, arguments)?;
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

/// A header's words, in whatever order and under whichever markers.
pub fn words(header: &str) -> impl Iterator<Item = &str> {
    let between_markers = header.split("<|").map(|part| part.split_once("|>").map_or(part, |(_, after)| after));
    let words = between_markers.flat_map(str::split_whitespace);
    words.map(|word| word.trim_end_matches(['?', '!', ',', ';', ':', '.'])).filter(|word| !word.is_empty())
}

/// The one tool that the header names: after `to=`, or else anywhere, if the request lists it.
pub fn recipient<'a>(header: &'a str, tools: &[Tool]) -> Option<&'a str> {
    let is_final = words(header).any(|word| word == "final");
    let mut names = words(header).filter(|word| !KEYWORDS.contains(word)).filter_map(|word| {
        let addressed = word.strip_prefix("to=");
        let name = addressed.unwrap_or(word);
        let is_listed = |name: &&str| tools.iter().any(|tool| tool.name == *name);
        let misspelt = name.strip_prefix("function.").filter(|bare| is_listed(bare) && !is_listed(&name));
        let name = name.strip_prefix("functions.").or(misspelt).unwrap_or(name);
        (addressed.is_some() || !is_final && is_listed(&name)).then_some(name)
    });
    let first = names.next()?;
    names.all(|name| name == first).then_some(first)
}

/// The gpt-oss template joins the default of a choice to a string, and fails if it is anything else.
pub fn spell_default(property: &mut Value) {
    let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
    if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
        *default = default.to_string().into();
    }
}
