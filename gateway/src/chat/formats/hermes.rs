//! Hermes, as Qwen3 writes it: `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`.
//!
//! Models that know Qwen3-Coder's form too mix the two up, so each of these formats reads the other as a typo.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{json_calls, repaired, repeated};
use super::qwen3_coder::{self, FUNCTION, Qwen3Coder};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness};

pub const OPENER: &str = "<tool_call>";
pub const CLOSER: &str = "</tool_call>";

/// The markers of both forms.
pub const SHARED: Syntax = Syntax {
    openers: &[OPENER],
    closer: Some(CLOSER),
    inner_markers: &qwen3_coder::MARKERS,
    body_openers: &[FUNCTION, "{"],
    ..Syntax::DEFAULT
};

pub struct Hermes;

impl Format for Hermes {
    fn syntax(&self) -> &'static Syntax {
        &Syntax { names: &["hermes", "qwen", "qwen25"], signs: &[OPENER, "\"arguments\":"], ..SHARED }
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        Qwen3Coder.can_begin(head, has_opener, tools)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Qwen3Coder.scanner()
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        if call.body.trim_start().starts_with(FUNCTION) {
            return Qwen3Coder.parse(call, tools).map(|(calls, rest)| (repaired(calls), rest));
        }
        Some((json_calls::enclosed(call)?, ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        json_calls::object_grammar(rules, tool, strictness, "arguments", "\n")
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        repeated(&format!("{call} {}", rules.marker(CLOSER)), &format!(r#""\n" {}"#, rules.marker(OPENER)), several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let enclosed = |body| format!("{}\n{body}\n{}", trust(OPENER), trust(CLOSER));
        Vec::from_iter(json_calls::write_objects(functions, "arguments").into_iter().map(enclosed)).join("\n")
    }
}
