//! GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. Before 4.7 each tag pair has a
//! line of its own.
//!
//! Nothing in a value is escaped, so tags inside one are paired like brackets.

mod typos;

use std::ops::Range;

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, repeated, untyped};
use super::hermes::{CLOSER, OPENER};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::conversation::{is_name, is_name_letter};
use crate::chat::grammar::{ArgumentTags, Rules, Strictness, literal, tagged_arguments};
use crate::chat::schema::Schema;

const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const VALUE_END: &str = "</arg_value>";
const TAGS: [&str; 4] = [KEY, KEY_END, VALUE, VALUE_END];
const SHARED: Syntax = Syntax {
    openers: &[OPENER],
    closer: Some(CLOSER),
    inner_markers: &TAGS,
    stop_markers: &["<|observation|>"],
    begins_with_name: true,
    ..Syntax::DEFAULT
};

pub struct Glm {
    syntax: &'static Syntax,
    argument: ArgumentTags,
    line_break: &'static str,
}

pub const GLM_4_5: Glm = Glm {
    syntax: &Syntax { names: &["glm45", "glm"], signs: &[OPENER, "</arg_key>\n<arg_value>"], ..SHARED },
    argument: ArgumentTags {
        before_key: "\n<arg_key>",
        after_key: "</arg_key>\n<arg_value>",
        after_json_key: None,
        after_value: VALUE_END,
    },
    line_break: "\n",
};

pub const GLM_4_7: Glm = Glm {
    syntax: &Syntax { names: &["glm47"], signs: &[OPENER, KEY, VALUE], ..SHARED },
    argument: ArgumentTags {
        before_key: KEY,
        after_key: "</arg_key><arg_value>",
        after_json_key: None,
        after_value: VALUE_END,
    },
    line_break: "",
};

impl Format for Glm {
    fn syntax(&self) -> &'static Syntax {
        self.syntax
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        if has_opener {
            return begins_with(head.trim_start_matches(is_name_letter), &["<"]);
        }
        begins_with(head, &Vec::from_iter(tools.iter().map(|tool| tool.name.clone() + KEY)))
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(TagScanner::default())
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let listed = |name: &str| tools.iter().find(|tool| tool.name == name);
        let (is_repaired, (name, fields)) = match as_written(call) {
            Some(written) => (false, written),
            None => (true, typos::as_meant(call, self.line_break, listed)?),
        };
        let schema = listed(name).map(Schema::of).unwrap_or_default();
        let arguments = untyped::object(&fields, &schema, listed(name).is_some_and(|tool| tool.strict))?;
        Some((vec![Call { name: name.into(), arguments, is_repaired }], ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let arguments = tagged_arguments(rules, &self.argument, tool, strictness)?;
        Ok(format!("{} {arguments} {}", literal(&tool.name), rules.markup(self.line_break)))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        let between = rules.markup(&[self.line_break, OPENER].concat());
        repeated(&format!("{call} {}", rules.marker(CLOSER)), &between, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let calls = functions.iter().map(|function| {
            let (name, tags) =
                (function["name"].as_str().unwrap_or_default(), untyped::write(function, &self.argument, trust));
            [&trust(OPENER), name, &tags, self.line_break, &trust(CLOSER)].concat()
        });
        Vec::from_iter(calls).join(self.line_break)
    }
}

/// A tool's name, and the keys with their values.
type Reading<'a> = (&'a str, Vec<(&'a str, &'a str)>);

/// Absent unless every tag is in its place.
fn as_written(CallText { body, has_closer, .. }: CallText<'_>) -> Option<Reading<'_>> {
    let scanner = TagScanner::of(body);
    let is_whole = scanner.place == Place::AfterValue || scanner.place == Place::Name && has_closer;
    let name = Some(body[..scanner.name_end].trim()).filter(|name| is_whole && is_name(name))?;
    let fields = Vec::from_iter(scanner.arguments.into_iter().map(|[key, value]| (body[key].trim(), &body[value])));
    // With two tags dropped, a value would take in the next argument.
    let may_be_merged = |value: &str| {
        let [keys, key_ends, values] = [KEY, KEY_END, VALUE].map(|tag| value.matches(tag).count());
        keys != values || key_ends != values
    };
    (!fields.iter().any(|(_, value)| may_be_merged(value))).then_some((name, fields))
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Name,
    Key,
    AfterKey,
    /// Inside this many values of its own text.
    Value(usize),
    /// The value goes on unless a key or nothing follows.
    AfterValue,
    Malformed,
}

/// Finds the name and the arguments as the text arrives. Its ranges are of that text.
#[derive(Clone, Default)]
struct TagScanner {
    length: usize,
    place: Place,
    name_end: usize,
    /// Keys and values.
    arguments: Vec<[Range<usize>; 2]>,
}

impl TagScanner {
    fn of(body: &str) -> Self {
        let tag_at = |(at, _)| Some((at, TAGS.into_iter().find(|tag| body[at..].starts_with(tag))?));
        let (mut scanner, mut done) = (Self::default(), 0);
        for (at, tag) in body.match_indices('<').filter_map(tag_at).chain([(body.len(), "")]) {
            scanner.feed(&body[done..at]);
            scanner.feed(tag);
            done = at + tag.len();
        }
        scanner
    }
}

impl Scanner for TagScanner {
    fn feed(&mut self, text: &str) {
        let (start, end) = (self.length, self.length + text.len());
        let (is_tag, is_blank) = (TAGS.contains(&text), text.trim().is_empty());
        self.length = end;
        self.place = match (self.place, text, self.arguments.last_mut()) {
            (Place::Name | Place::AfterValue, KEY, _) => {
                self.arguments.push([end..end, end..end]);
                Place::Key
            }
            (Place::Name, ..) if !is_tag => {
                self.name_end = end;
                Place::Name
            }
            (Place::Key, KEY_END, Some([key, _])) => {
                key.end = start;
                Place::AfterKey
            }
            (Place::Key, ..) if !is_tag => Place::Key,
            (Place::AfterKey, VALUE, Some([_, value])) => {
                value.start = end;
                Place::Value(0)
            }
            (place @ (Place::AfterKey | Place::AfterValue), ..) if is_blank => place,
            (Place::Value(0), VALUE_END, Some([_, value])) => {
                value.end = start;
                Place::AfterValue
            }
            (Place::Value(depth), VALUE_END, _) => Place::Value(depth - 1),
            (Place::Value(depth), ..) => Place::Value(depth + usize::from(text == VALUE)),
            (Place::AfterValue, ..) if !is_tag => Place::Value(0),
            _ => Place::Malformed,
        };
    }

    fn in_value(&self) -> bool {
        matches!(self.place, Place::Value(_))
    }

    fn has_markup(&self) -> bool {
        !self.arguments.is_empty()
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
