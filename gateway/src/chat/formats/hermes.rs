//! Hermes, as Qwen3 writes it: `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`.
//!
//! Models that know Qwen3-Coder's form too mix the two up, so each of these formats reads the other as a typo.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, json_calls, repeated};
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
    inner_markers: &qwen3_coder::TAGS,
    body_openers: &[FUNCTION, "{"],
    ..Syntax::DEFAULT
};

pub struct Hermes;

impl Format for Hermes {
    fn syntax(&self) -> &'static Syntax {
        &Syntax { names: &["hermes", "qwen", "qwen25"], signs: &[OPENER, "\"arguments\":"], ..SHARED }
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        if head.starts_with(FUNCTION) {
            return Qwen3Coder.can_begin(head, has_opener, tools);
        }
        let starts =
            if has_opener { &["{", "[", FUNCTION][..] } else { &["{\"name\"", "{'name'", "{\"arguments\"", FUNCTION] };
        begins_with(head, starts)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Qwen3Coder.scanner()
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let body = call.body.trim_start();
        if body.starts_with(FUNCTION) {
            return Qwen3Coder.parse(call, tools).map(repaired);
        }
        match json_calls::objects(body) {
            // With neither marker, JSON may be an answer.
            _ if !call.has_opener && !call.has_closer => None,
            Some((calls, rest)) if rest.trim().is_empty() => Some((calls, "")),
            Some((calls, rest)) => (rest.trim() == "}").then(|| repaired((calls, ""))),
            None => Some((vec![json_calls::without_last_brace(body).filter(|_| call.has_closer)?], "")),
        }
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        json_calls::object_grammar(rules, tool, strictness, "arguments", "\n")
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        repeated(&format!("{call} {}", rules.marker(CLOSER)), &format!(r#""\n" {}"#, rules.marker(OPENER)), several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        enclose(json_calls::write_objects(functions, "arguments"), trust)
    }
}

pub fn repaired((calls, rest): (Vec<Call>, &str)) -> (Vec<Call>, &str) {
    (calls.into_iter().map(|call| Call { is_repaired: true, ..call }).collect(), rest)
}

/// Puts each body between the markers.
pub fn enclose(bodies: Vec<String>, trust: &dyn Fn(&str) -> String) -> String {
    let calls: Vec<_> = bodies.iter().map(|body| format!("{}\n{body}\n{}", trust(OPENER), trust(CLOSER))).collect();
    calls.join("\n")
}
