//! Granite 3: `<|tool_call|>[{"name": NAME, "arguments": {...}}]`.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, json_calls};
use super::{Call, CallText, Format, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness};

const OPENER: &str = "<|tool_call|>";

pub struct Granite;

impl Format for Granite {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["granite"],
            signs: &["<|start_of_role|>", OPENER],
            openers: &[OPENER, "<tool_call>"],
            bare_start: Some(r"/\s*\[\s*\{/"),
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, has_opener: bool, _: &[Tool]) -> Option<bool> {
        begins_with(head, if has_opener { &["{", "["][..] } else { &["[{"] })
    }

    fn parse<'a>(&self, call: CallText<'a>, _: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        json_calls::objects(call.body)
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        json_calls::object_grammar(rules, tool, strictness, "arguments", "")
    }

    fn calls_grammar(&self, _: &Rules, call: &str, several: bool) -> String {
        json_calls::array_grammar(call, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        trust(OPENER) + &json_calls::write_array(functions)
    }
}
