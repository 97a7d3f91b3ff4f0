//! Kimi-K2: `<|tool_call_begin|>functions.NAME:N<|tool_call_argument_begin|>{...}<|tool_call_end|>` for each call of a
//! section. N counts the calls of the whole conversation.

use std::collections::VecDeque;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::sections::{Section, SectionScanner};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::grammar::{Rules, Strictness, literal};

const OPENER: &str = "<|tool_calls_section_begin|>";
const CLOSER: &str = "<|tool_calls_section_end|>";
const CALL: &str = "<|tool_call_begin|>";
const ARGUMENTS: &str = "<|tool_call_argument_begin|>";
const CALL_END: &str = "<|tool_call_end|>";
const PREFIX: &str = "functions.";

const SECTION: Section =
    Section { opener: OPENER, closer: CLOSER, call: CALL, call_end: CALL_END, after_arguments: "", between: "", head };

fn head(call: &str) -> Option<(&str, &str)> {
    let (id, arguments) = call.split_once(ARGUMENTS)?;
    let id = id.trim().strip_prefix(PREFIX).unwrap_or(id.trim());
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.bytes().all(|byte| byte.is_ascii_digit()));
    Some((numbered.map_or(id, |(name, _)| name), arguments))
}

fn id(number: usize, name: &str) -> String {
    format!("{PREFIX}{name}:{number}")
}

pub struct Kimi;

impl Format for Kimi {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["kimi_k2"],
            signs: &[OPENER, ARGUMENTS],
            openers: &[OPENER],
            closer: Some(CLOSER),
            inner_markers: &[CALL, ARGUMENTS, CALL_END],
            body_openers: &[CALL],
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, _: bool, _: &[Tool]) -> Option<bool> {
        SECTION.can_begin(head)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(SectionScanner::default())
    }

    fn parse<'a>(&self, call: CallText<'a>, _: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        SECTION.parse(call)
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let head =
            format!("{} /[0-9]{{1,6}}/ {}", literal(&format!("{PREFIX}{}:", tool.name)), rules.marker(ARGUMENTS));
        SECTION.grammar(rules, &head, tool, strictness)
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        SECTION.calls_grammar(rules, call, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        SECTION.write(functions, trust, |number, name| id(number, name) + &trust(ARGUMENTS))
    }

    /// The template shows a call's id in place of its name, and the model copies the form that it sees.
    fn fit_history(&self, messages: &mut Vec<Value>) {
        let (mut numbers, mut unanswered) = (0.., VecDeque::new());
        for message in messages {
            if let Some(calls) = message.get_mut("tool_calls").and_then(Value::as_array_mut) {
                unanswered.clear();
                for (call, number) in calls.iter_mut().zip(&mut numbers) {
                    let own = Value::from(id(number, call["function"]["name"].as_str().unwrap_or_default()));
                    unanswered.push_back((std::mem::replace(&mut call["id"], own.clone()), own));
                }
            } else if message["role"] == "tool" {
                let place = unanswered.iter().position(|(given, _)| *given == message["tool_call_id"]);
                if let Some((_, own)) = unanswered.remove(place.unwrap_or(0)) {
                    message["tool_call_id"] = own;
                }
            }
        }
    }
}
