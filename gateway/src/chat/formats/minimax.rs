//! MiniMax-M2: `<minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>`, with any
//! further `invoke` before the closer.

use std::sync::OnceLock;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::repeated;
use super::common::tags::Tags;
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{ArgumentTags, Rules, Strictness};

const OPENER: &str = "<minimax:tool_call>";
const CLOSER: &str = "</minimax:tool_call>";
const INVOKE: &str = "<invoke name=";
const MARKERS: [&str; 4] = [INVOKE, "</invoke>", "<parameter name=", "</parameter>"];

static TAGS: Tags = Tags {
    opener: OPENER,
    closer: CLOSER,
    function: MARKERS[0],
    function_end: MARKERS[1],
    parameter: MARKERS[2],
    parameter_end: MARKERS[3],
    quote: "\"",
    argument: ArgumentTags {
        before_key: "<parameter name=\"",
        after_key: "\">",
        after_json_key: None,
        after_value: "</parameter>\n",
    },
    typos: OnceLock::new(),
};

pub struct MiniMax;

impl Format for MiniMax {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["minimax_m2", "minimax"],
            signs: &[OPENER, INVOKE],
            openers: &[OPENER],
            closer: Some(CLOSER),
            inner_markers: &MARKERS,
            body_openers: &[INVOKE],
            ..Syntax::DEFAULT
        }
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
        TAGS.grammar(rules, tool, strictness)
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        format!(r#"{} "\n" {}"#, repeated(call, "", several), rules.marker(CLOSER))
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        TAGS.write(functions, trust)
    }
}
