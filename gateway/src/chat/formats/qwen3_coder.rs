//! Qwen3-Coder and Qwen3.5: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.

use std::sync::OnceLock;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::tags::Tags;
use super::hermes::{self, CLOSER, Hermes, OPENER};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{ArgumentTags, Rules, Strictness};

pub const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
pub const MARKERS: [&str; 4] = [FUNCTION, "</function>", PARAMETER, "</parameter>"];

static TAGS: Tags = Tags {
    opener: OPENER,
    closer: CLOSER,
    function: MARKERS[0],
    function_end: MARKERS[1],
    parameter: MARKERS[2],
    parameter_end: MARKERS[3],
    quote: "",
    argument: ArgumentTags {
        before_key: PARAMETER,
        after_key: ">\n",
        after_json_key: None,
        after_value: "\n</parameter>\n",
    },
    typos: OnceLock::new(),
};

pub struct Qwen3Coder;

impl Format for Qwen3Coder {
    fn syntax(&self) -> &'static Syntax {
        &Syntax { names: &["qwen3_coder"], signs: &[OPENER, FUNCTION, PARAMETER], ..hermes::SHARED }
    }

    fn can_begin(&self, head: &str, has_opener: bool, _: &[Tool]) -> Option<bool> {
        TAGS.can_begin(head, has_opener)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        TAGS.scanner()
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        Some((TAGS.parse(call, tools)?, ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        Ok(format!(r#"{} "\n""#, TAGS.grammar(rules, tool, strictness)?))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        Hermes.calls_grammar(rules, call, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        Vec::from_iter(functions.chunks(1).map(|function| TAGS.write(function, trust))).join("\n")
    }
}
