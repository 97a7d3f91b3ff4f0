//! A section of calls, each of which has a head that names its tool, a separator, and its arguments in JSON.

use serde_json::Value;
use spillway_grammar::Error;

use super::{begins_with, json, json_calls, repaired, repeated};
use crate::chat::Tool;
use crate::chat::formats::{Call, CallText, Scanner};
use crate::chat::grammar::{Rules, Strictness};
use crate::chat::tojson::python_json;

/// How a format spells its section.
pub struct Section {
    pub opener: &'static str,
    pub closer: &'static str,
    /// These two stand around each call.
    pub call: &'static str,
    pub call_end: &'static str,
    /// What the format has between the end of the arguments and that of the call, and between two calls.
    pub after_arguments: &'static str,
    pub between: &'static str,
    /// Takes what follows `call`, and gives the tool's name and the text from its arguments on.
    pub head: fn(&str) -> Option<(&str, &str)>,
}

impl Section {
    pub fn can_begin(&self, head: &str) -> Option<bool> {
        begins_with(head, &[self.call])
    }

    /// A call that lacks its end counts as a typo.
    pub fn parse<'a>(&self, call: CallText<'a>) -> Option<(Vec<Call>, &'a str)> {
        let (mut calls, mut rest) = (Vec::new(), call.body);
        while let Some(own) = rest.trim_start().strip_prefix(self.call) {
            let (name, arguments) = (self.head)(own)?;
            json::leading(arguments)?;
            let (found, after) = json_calls::named(name.trim(), arguments)?;
            let after = after.trim_start();
            let after = after.strip_prefix(self.after_arguments.trim()).unwrap_or(after).trim_start();
            rest = after.strip_prefix(self.call_end).unwrap_or(after);
            calls.extend(if rest.len() < after.len() { found } else { repaired(found) });
        }
        rest.trim().is_empty().then_some((calls, ""))
    }

    /// Of one call, given that of its head.
    pub fn grammar(&self, rules: &mut Rules, head: &str, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let (arguments, end) =
            (rules.json_arguments(tool, strictness)?, [self.after_arguments, self.call_end].concat());
        Ok(format!("{} {head} {arguments} {}", rules.marker(self.call), rules.markup(&end)))
    }

    pub fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        format!("{} {}", repeated(call, &rules.markup(self.between), several), rules.marker(self.closer))
    }

    /// `head` takes a call's index and its tool's name.
    pub fn write(
        &self,
        functions: &[&Value],
        trust: &dyn Fn(&str) -> String,
        head: impl Fn(usize, &str) -> String,
    ) -> String {
        let call = |(index, function): (usize, &&Value)| {
            let (head, arguments) =
                (head(index, function["name"].as_str().unwrap_or_default()), &function["arguments"]);
            [&trust(self.call), &head, &python_json(arguments), self.after_arguments, &trust(self.call_end)].concat()
        };
        let calls = Vec::from_iter(functions.iter().enumerate().map(call)).join(self.between);
        [trust(self.opener), calls, trust(self.closer)].concat()
    }
}

/// Follows the JSON of one call after another.
#[derive(Clone, Default)]
pub struct SectionScanner(json::Scanner);

impl Scanner for SectionScanner {
    fn feed(&mut self, text: &str) {
        self.0.feed(text);
    }

    fn in_value(&self) -> bool {
        self.0.in_value()
    }

    fn has_markup(&self) -> bool {
        true
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
