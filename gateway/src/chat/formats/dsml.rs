//! DSML, of DeepSeek-V3.2: `<｜DSML｜function_calls>` around `<｜DSML｜invoke name="NAME">`, with a
//! `<｜DSML｜parameter name="KEY" string="true">VALUE` for each argument, and each tag closed. `false` marks JSON.

use std::sync::OnceLock;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::repeated;
use super::common::tags::Tags;
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{ArgumentTags, Rules, Strictness};

const OPENER: &str = "<｜DSML｜function_calls>";
const CLOSER: &str = "</｜DSML｜function_calls>";
const INVOKE: &str = "<｜DSML｜invoke name=";
const MARKERS: [&str; 4] = [INVOKE, "</｜DSML｜invoke>", "<｜DSML｜parameter name=", "</｜DSML｜parameter>"];

static TAGS: Tags = Tags {
    opener: OPENER,
    closer: CLOSER,
    function: MARKERS[0],
    function_end: MARKERS[1],
    parameter: MARKERS[2],
    parameter_end: MARKERS[3],
    quote: "\"",
    argument: ArgumentTags {
        before_key: "<｜DSML｜parameter name=\"",
        after_key: "\" string=\"true\">",
        after_json_key: Some("\" string=\"false\">"),
        after_value: "</｜DSML｜parameter>\n",
    },
    typos: OnceLock::new(),
};

pub struct Dsml;

impl Format for Dsml {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["deepseek_v32", "deepseekv32"],
            signs: &["｜DSML｜", "function_calls>"],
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
        // One lexeme, as the lexer would not come back from the line break and `<` that also begin a call.
        format!("{} {}", repeated(call, "", several), rules.markup(&format!("\n{CLOSER}")))
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        TAGS.write(functions, trust)
    }
}
