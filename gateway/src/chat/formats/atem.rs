//! ATEM, of Muse-Glimmer: a call is a message to the tool, which holds `<atem:function_calls>` around
//! `<atem:invoke name="NAME"><atem:parameter name="KEY">VALUE</atem:parameter></atem:invoke>`.
//!
//! Like Harmony, it also frames reasoning and text as messages.

use std::sync::OnceLock;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::tags::{TagScanner, Tags};
use super::common::{repaired, repeated, text_before_calls};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::framing::{Framing, MESSAGE, START};
use crate::chat::grammar::{ArgumentTags, Rules, Strictness, literal};

const OPENER: &str = "<atem:function_calls>";
const CLOSER: &str = "</atem:function_calls>";
const INVOKE: &str = "<atem:invoke name=";
const MARKERS: [&str; 4] = [INVOKE, "</atem:invoke>", "<atem:parameter name=", "</atem:parameter>"];

static TAGS: Tags = Tags {
    opener: OPENER,
    closer: CLOSER,
    function: MARKERS[0],
    function_end: MARKERS[1],
    parameter: MARKERS[2],
    parameter_end: MARKERS[3],
    quote: "\"",
    argument: ArgumentTags {
        before_key: "<atem:parameter name=\"",
        after_key: "\">",
        after_json_key: None,
        after_value: "</atem:parameter>\n",
    },
    typos: OnceLock::new(),
};

pub struct Atem;

impl Format for Atem {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["muse_glimmer"],
            signs: &[INVOKE, "<|start|>assistant to="],
            openers: &[OPENER],
            closer: Some(CLOSER),
            inner_markers: &MARKERS,
            framing: Some(Framing::Atem),
            ..Syntax::DEFAULT
        }
    }

    /// The header has decided that already.
    fn can_begin(&self, _: &str, _: bool, _: &[Tool]) -> Option<bool> {
        Some(true)
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(MessageScanner::default())
    }

    /// The body is the whole message, with its header.
    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let (header, content) = Framing::Atem.split(call.body)?;
        let body = content.trim_start().strip_prefix(OPENER);
        let calls = TAGS.parse(CallText { body: body.unwrap_or(content), ..call }, tools)?;
        let recipient = Framing::Atem.recipient(header, tools)?;
        let is_called = calls.iter().any(|call| call.name == recipient);
        if !is_called && tools.iter().any(|tool| tool.name == recipient) {
            return None;
        }
        let is_sound = is_called && body.is_some() && call.has_closer && call.body.contains(MESSAGE);
        Some((if is_sound { calls } else { repaired(calls) }, ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let function = TAGS.grammar(rules, tool, strictness)?;
        let [message, opener, closer] = [MESSAGE, OPENER, CLOSER].map(|marker| rules.marker(marker));
        Ok(format!(r#"{} {message} {opener} {function} "\n" {closer}"#, literal(&format!(" to={}", tool.name))))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        repeated(call, &rules.markup(&[Framing::Atem.end(), START, "assistant"].concat()), several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        TAGS.write(functions, trust)
    }

    /// The template drops the text of a message that has calls.
    fn fit_history(&self, messages: &mut Vec<Value>) {
        text_before_calls(messages);
    }
}

/// Follows the tags within a message.
#[derive(Clone, Default)]
struct MessageScanner {
    tags: Option<TagScanner>,
    /// The closer came last, so the message may end even if a value lacks its own.
    is_closed: bool,
}

impl Scanner for MessageScanner {
    fn feed(&mut self, text: &str) {
        if text == INVOKE {
            self.tags.get_or_insert_with(|| TagScanner::new(&TAGS));
        }
        self.is_closed = text == CLOSER || self.is_closed && text.trim().is_empty();
        self.tags.iter_mut().for_each(|tags| tags.feed(text));
    }

    fn in_value(&self) -> bool {
        !self.is_closed && self.tags.as_ref().is_some_and(TagScanner::in_value)
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
