//! Calls with a tag for the function, and one for each parameter: their parser, their grammar and their text.

mod scanner;
pub mod typos;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::OnceLock;

use serde_json::Value;
use spillway_grammar::Error;

pub use self::scanner::TagScanner;
use self::scanner::{Function, Parameter, TagsOrJson};
use super::{begins_with, json_calls, untyped};
use crate::chat::Tool;
use crate::chat::conversation::is_name_letter;
use crate::chat::formats::{Call, CallText, Scanner};
use crate::chat::grammar::{ArgumentTags, Rules, Strictness, literal, tagged_arguments};
use crate::chat::schema::Schema;

/// Each typo costs another pass over the call.
pub const MAX_TYPOS: usize = 32;

/// How a format spells its tags.
pub struct Tags {
    /// These two stand around one or more functions.
    pub opener: &'static str,
    pub closer: &'static str,
    /// What comes before the function's name, and any quote around that.
    pub function: &'static str,
    pub function_end: &'static str,
    pub parameter: &'static str,
    pub parameter_end: &'static str,
    /// Around a name or a key, if anything is.
    pub quote: &'static str,
    pub argument: ArgumentTags,
    pub typos: OnceLock<typos::Patterns>,
}

impl Tags {
    fn all(&self) -> [&'static str; 4] {
        [self.function, self.function_end, self.parameter, self.parameter_end]
    }

    fn among<'a>(&self, text: &'a str) -> impl Iterator<Item = (usize, &'static str)> + use<'a> {
        let all = self.all();
        text.match_indices('<')
            .filter_map(move |(at, _)| Some((at, all.into_iter().find(|it| text[at..].starts_with(it))?)))
    }

    /// Whether the line breaks next to a value's tags are markup.
    fn pads_values(&self) -> bool {
        self.argument.after_key.ends_with('\n')
    }

    /// As in a format, for a body of tags or of JSON.
    pub fn can_begin(&self, head: &str, has_opener: bool) -> Option<bool> {
        let [function, function_end, parameter, _] = self.all().map(|tag| tag.replace(' ', ""));
        match head.strip_prefix(&function) {
            Some(_) if has_opener => Some(true),
            Some(name) => {
                let rest = name.trim_start_matches(|letter| is_name_letter(letter) || self.quote.contains(letter));
                begins_with(rest, &[parameter, function_end].map(|tag| format!(">{tag}")))
            }
            None if has_opener => begins_with(head, &["{", "[", &function]),
            None => begins_with(head, &["{\"name\"", "{'name'", "{\"arguments\"", &function]),
        }
    }

    pub fn scanner(&'static self) -> Box<dyn Scanner> {
        Box::new(TagsOrJson { tags: self, chosen: None })
    }

    /// A body of JSON counts as a typo.
    pub fn parse(&'static self, call: CallText<'_>, tools: &[Tool]) -> Option<Vec<Call>> {
        match call.body.trim_start() {
            body if body.starts_with(self.function) => self.read(body, call.has_closer, tools),
            _ => json_calls::enclosed(call).map(super::repaired),
        }
    }

    /// Of one function, with the line break before it.
    pub fn grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let arguments = tagged_arguments(rules, &self.argument, tool, strictness)?;
        Ok(format!("{} {arguments} {}", literal(&self.head(&tool.name)), rules.markup(self.function_end)))
    }

    /// Some functions between the opener and the closer.
    pub fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let bodies = functions.iter().map(|function| {
            let head = self.head(function["name"].as_str().unwrap_or_default());
            head + &untyped::write(function, &self.argument, trust) + &trust(self.function_end)
        });
        format!("{}{}\n{}", trust(self.opener), String::from_iter(bodies), trust(self.closer))
    }

    fn head(&self, name: &str) -> String {
        format!("\n{}{quote}{name}{quote}>\n", self.function, quote = self.quote)
    }

    /// The calls of a body that has nothing else. `is_closed` says that the closer followed it.
    fn read(&'static self, body: &str, is_closed: bool, tools: &[Tool]) -> Option<Vec<Call>> {
        let mut body = body.to_owned();
        for typos in 0..=MAX_TYPOS {
            if let Some(place) = self.misspelt_function_end(&body).filter(|_| is_closed) {
                body.replace_range(place, self.function_end);
                continue;
            }
            let mut scanner = TagScanner::of(self, &body, false);
            if scanner.in_value() {
                scanner = TagScanner::of(self, &body, true);
            }
            let unclosed = scanner.unclosed();
            scanner.end_value();
            let functions = scanner.functions;
            if let Some((place, tag)) = functions.iter().find_map(|function| self.respelt(&body, function, tools)) {
                body.replace_range(place, &tag);
                continue;
            }
            if scanner.is_malformed {
                break;
            }
            let Some(start) = unclosed else {
                return functions.iter().map(|function| self.call(&body, function, typos > 0, tools)).collect();
            };
            let tool = listed(&body, functions.last()?, tools)?;
            let place = self.missing_closer(&body[start..], is_closed, &Schema::of(tool))?;
            body.replace_range(start + place.start..start + place.end, self.parameter_end);
        }
        None
    }

    /// A misspelt opener where only markup can stand, and the tag that was meant. No grammar has held what follows it.
    fn respelt(&self, body: &str, function: &Function, tools: &[Tool]) -> Option<(Range<usize>, String)> {
        let schema = Schema::of(listed(body, function, tools).filter(|tool| !tool.is_constrained())?);
        let after_name = body.len() - Label::of(&body[function.head.start..]).rest.len();
        let after_stray = |it: &Parameter| Some(it.range.start + self.stray_tag(&body[it.range.clone()], &schema)?);
        let after_closers =
            function.parameters.iter().filter_map(after_stray).filter(|&at| body[..at].ends_with(self.parameter_end));
        [after_name].into_iter().chain(after_closers).find_map(|at| {
            let (length, key) = self.misspelt_opener(&body[at..], &schema)?;
            Some((at..at + length, format!("{}{quote}{key}{quote}>", self.parameter, quote = self.quote)))
        })
    }

    fn call(&self, body: &str, function: &Function, has_typo: bool, tools: &[Tool]) -> Option<Call> {
        let head = Label::of(&body[function.head.clone()]);
        let tool = listed(body, function, tools);
        let schema = tool.map(Schema::of).unwrap_or_default();
        let (mut fields, mut is_string) = (Vec::new(), HashMap::new());
        for parameter in &function.parameters {
            let label @ Label { name: key, rest: value, .. } = Label::of(&body[parameter.range.clone()]);
            if label.is_odd(self.quote) && !schema.describes(key) || self.stray_tag(value, &schema).is_some() {
                return None;
            }
            // The line breaks next to the tags are in whichever form the first one has.
            let line_break = if value.starts_with("\r\n") { "\r\n" } else { "\n" };
            // One may also have taken the place of the key's `>`.
            let value = value
                .strip_prefix(line_break)
                .filter(|_| self.pads_values() || label.written.is_none())
                .unwrap_or(value);
            is_string.extend(label.is_string.map(|it| (key, it)));
            fields.push((key, value.strip_suffix(line_break).filter(|_| self.pads_values()).unwrap_or(value)));
        }
        let given: HashSet<_> = fields.iter().map(|&(key, _)| key).collect();
        let may_be_merged = |parameter: &Parameter| {
            let before_function = body[parameter.range.clone()].split_once(self.function).map(|(it, _)| it.trim_end());
            // The value has the end of a call that it did not begin, and then another call.
            let follows_call =
                before_function.map(|it| it.trim_end_matches(self.opener).trim_end()).is_some_and(|before| {
                    !before.contains(self.opener)
                        && (before.ends_with(self.closer) || before.ends_with(self.function_end))
                });
            let mut keys = parameter.suspects.iter().map(|at| Label::of(&body[at + self.parameter.len()..]).name);
            follows_call || keys.any(|key| schema.describes(key) && (before_function.is_some() || !given.contains(key)))
        };
        if !head.rest.trim().is_empty() || function.parameters.iter().any(may_be_merged) {
            return None;
        }
        let arguments = untyped::marked_object(
            &fields,
            &is_string,
            &schema,
            schema.branches(),
            tool.is_some_and(|tool| tool.strict),
        )?;
        let is_repaired = has_typo || head.is_odd(self.quote) || !function.is_closed;
        Some(Call { name: head.name.into(), arguments, is_repaired })
    }
}

fn listed<'a>(body: &str, function: &Function, tools: &'a [Tool]) -> Option<&'a Tool> {
    let name = Label::of(&body[function.head.clone()]).name;
    tools.iter().find(|tool| tool.name == name)
}

/// A function's name or a parameter's key, and what follows it.
#[derive(Clone, Copy)]
struct Label<'a> {
    name: &'a str,
    rest: &'a str,
    /// All before its `>` and any `string` attribute, if it has the former.
    written: Option<&'a str>,
    /// What that attribute says, which DSML has.
    is_string: Option<bool>,
}

impl<'a> Label<'a> {
    fn of(text: &'a str) -> Self {
        let (written, rest) = text.split_at(text.find(['>', '<', '\n']).unwrap_or(text.len()));
        let attribute =
            written.rsplit_once(" string=").and_then(|(key, it)| Some((key, it.trim_matches('"').parse().ok()?)));
        let (written, is_string) = attribute.map_or((written, None), |(key, it)| (key, Some(it)));
        let name = written.trim().trim_start_matches('=').trim_matches(['"', '\'']);
        Self {
            name,
            rest: rest.strip_prefix('>').unwrap_or(rest),
            written: rest.starts_with('>').then_some(written),
            is_string,
        }
    }

    /// Whether it has other quotes than the format's, follows a second `=`, or lacks its `>`.
    fn is_odd(&self, quote: &str) -> bool {
        self.written.and_then(|written| written.strip_prefix(quote)?.strip_suffix(quote)) != Some(self.name)
    }
}
