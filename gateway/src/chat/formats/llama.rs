//! Llama 3: the whole reply is `{"name": NAME, "parameters": {...}}`, perhaps after `<|python_tag|>`.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, json_calls};
use super::{Call, CallText, Format, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness};

pub struct Llama;

impl Format for Llama {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["llama3"],
            signs: &["<|start_header_id|>", "\"parameters\":"],
            openers: &["<|python_tag|>"],
            bare_start: Some(r"/\s*\{/"),
            is_opener_optional: true,
            stop_markers: &["<|eom_id|>"],
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, has_opener: bool, _: &[Tool]) -> Option<bool> {
        begins_with(head, if has_opener { &["{", "["][..] } else { &["{"] })
    }

    fn parse<'a>(&self, call: CallText<'a>, _: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        json_calls::objects(call.body)
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        json_calls::object_grammar(rules, tool, strictness, "parameters", "")
    }

    fn write(&self, functions: &[&Value], _: &dyn Fn(&str) -> String) -> String {
        json_calls::write_objects(functions, "parameters").join("\n")
    }
}
