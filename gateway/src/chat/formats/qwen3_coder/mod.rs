//! Qwen3-Coder and Qwen3.5: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.
//!
//! Nothing in a value is escaped, so tags inside one are paired like brackets.

mod typos;

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;
use spillway_grammar::{CodeQuotes, Error, Quote, QuoteEnd};

use self::typos::{missing_closer, misspelt_function_end, misspelt_opener, stray_tag};
use super::common::{begins_with, json, untyped};
use super::hermes::{self, CLOSER, Hermes, OPENER};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::conversation::is_name_letter;
use crate::chat::grammar::{ArgumentTags, Rules, Strictness, literal, tagged_arguments};
use crate::chat::schema::Schema;
use crate::chat::tojson::python_json;

pub const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
pub const TAGS: [&str; 4] = [FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END];
const ARGUMENT: ArgumentTags =
    ArgumentTags { before_key: PARAMETER, after_key: ">\n", after_value: "\n</parameter>\n" };

/// Each typo costs another pass over the call.
const MAX_TYPOS: usize = 32;

pub struct Qwen3Coder;

impl Format for Qwen3Coder {
    fn syntax(&self) -> &'static Syntax {
        &Syntax { names: &["qwen3_coder"], signs: &[OPENER, FUNCTION, PARAMETER], ..hermes::SHARED }
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        let Some(name) = head.strip_prefix(FUNCTION) else { return Hermes.can_begin(head, has_opener, tools) };
        let tags = [PARAMETER, FUNCTION_END].map(|tag| format!(">{tag}"));
        if has_opener { Some(true) } else { begins_with(name.trim_start_matches(is_name_letter), &tags) }
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(BodyScanner::Blank)
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        let body = call.body.trim_start();
        if !body.starts_with(FUNCTION) {
            return Hermes.parse(call, tools).map(hermes::repaired);
        }
        Some((read(body, call.has_closer, tools)?, ""))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let head = literal(&format!("\n{FUNCTION}{}>\n", tool.name));
        Ok(format!(r#"{head} {} "{FUNCTION_END}\n""#, tagged_arguments(rules, &ARGUMENT, tool, strictness)?))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        Hermes.calls_grammar(rules, call, several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let plain = |value: &Value| value.as_str().map_or_else(|| python_json(value), String::from);
        let body = |function: &&Value| {
            let arguments = function["arguments"].as_object().into_iter().flatten();
            let tags: String = arguments
                .map(|(key, value)| format!("{PARAMETER}{key}>\n{}\n{PARAMETER_END}\n", plain(value)))
                .collect();
            format!("{FUNCTION}{}>\n{tags}{FUNCTION_END}", plain(&function["name"]))
        };
        hermes::enclose(functions.iter().map(body).collect(), trust)
    }
}

/// The first thing in a body says whether it is made of tags or of JSON.
#[derive(Clone)]
enum BodyScanner {
    Blank,
    Tags(TagScanner),
    Json(json::Scanner),
}

impl Scanner for BodyScanner {
    fn feed(&mut self, text: &str) {
        if matches!(self, Self::Blank) && !text.trim().is_empty() {
            *self =
                if text == FUNCTION { Self::Tags(TagScanner::default()) } else { Self::Json(json::Scanner::default()) };
        }
        match self {
            Self::Blank => {}
            Self::Tags(tags) => tags.feed(text),
            Self::Json(json) => json.feed(text),
        }
    }

    fn in_value(&self) -> bool {
        match self {
            Self::Blank => false,
            Self::Tags(tags) => tags.in_value(),
            Self::Json(json) => json.in_value(),
        }
    }

    fn has_overrun(&self) -> bool {
        matches!(self, Self::Json(json) if json.has_overrun())
    }

    fn has_markup(&self) -> bool {
        matches!(self, Self::Tags(_))
    }

    fn ends_in_quote(&self) -> bool {
        matches!(self, Self::Tags(tags) if tags.ends_in_quote())
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}

/// Finds functions and their parameters as the text arrives. Its ranges are of that text.
#[derive(Clone, Default)]
struct TagScanner {
    length: usize,
    functions: Vec<Function>,
    value: Option<OpenValue>,
    /// A tag or text stands where none can.
    is_malformed: bool,
    /// No `<parameter=` in mid-line is paired with a closer on a later line.
    pairs_by_line: bool,
}

#[derive(Clone)]
struct Function {
    /// From after `<function=` to the next tag.
    head: Range<usize>,
    parameters: Vec<Parameter>,
    is_closed: bool,
}

#[derive(Clone, Default)]
struct Parameter {
    /// From after `<parameter=` to the closing tag.
    range: Range<usize>,
    /// Where the value has a `<parameter=` that nothing closes or no function precedes: perhaps the next argument.
    suspects: Vec<usize>,
}

#[derive(Clone, Default)]
struct OpenValue {
    parameter: Parameter,
    /// The last thing was a closing tag, which ends the value if a tag or nothing follows.
    may_end: bool,
    /// `</function>` has followed that.
    ends_function: bool,
    pairs_by_line: bool,
    nested: Vec<Nested>,
    has_function: bool,
    quotes: CodeQuotes,
    line_has_text: bool,
    last: u8,
}

/// A `<parameter=` inside a value, yet to be closed.
#[derive(Clone, Copy)]
struct Nested {
    offset: usize,
    quote: Option<Quote>,
    /// It stands in the middle of the current line.
    is_inline: bool,
}

impl OpenValue {
    fn text(&mut self, text: &str) {
        for byte in text.bytes() {
            if self.quotes.push(byte) == Some(QuoteEnd::Closed) {
                self.forget(|nested| nested.quote.is_some());
            }
            if byte == b'\n' {
                // A tag in mid-line is only mentioned, unless a value begins on the next.
                match self.nested.last_mut() {
                    Some(nested) if self.last == b'>' && !self.pairs_by_line => nested.is_inline = false,
                    _ => self.forget(|nested| nested.is_inline),
                }
                self.line_has_text = false;
            } else if !byte.is_ascii_whitespace() {
                (self.may_end, self.ends_function) = (false, false);
                (self.line_has_text, self.last) = (true, byte);
            }
        }
    }

    fn forget(&mut self, is_mention: impl Fn(&Nested) -> bool) {
        while let Some(nested) = self.nested.pop_if(|nested| is_mention(nested)) {
            self.parameter.suspects.extend((nested.quote != Some(Quote::Span)).then_some(nested.offset));
        }
    }

    fn tag(&mut self, tag: &str, offset: usize) {
        let (is_inline, follows_backtick) = (self.line_has_text, self.line_has_text && self.last == b'`');
        self.text(tag);
        self.has_function |= tag == FUNCTION;
        if tag == PARAMETER {
            let quote = self.quotes.open().map(|quote| if follows_backtick { Quote::Span } else { quote });
            self.nested.push(Nested { offset, quote, is_inline });
            self.parameter.suspects.extend((!self.has_function && quote != Some(Quote::Span)).then_some(offset));
        } else if tag == PARAMETER_END && self.nested.pop().is_none() {
            (self.may_end, self.parameter.range.end) = (true, offset);
        }
    }
}

impl TagScanner {
    fn of(body: &str, pairs_by_line: bool) -> Self {
        let (mut scanner, mut done) = (Self { pairs_by_line, ..Self::default() }, 0);
        for (at, tag) in tags(body).chain([(body.len(), "")]) {
            scanner.feed(&body[done..at]);
            scanner.feed(tag);
            done = at + tag.len();
        }
        scanner
    }

    fn in_value(&self) -> bool {
        self.value.as_ref().is_some_and(|value| !value.may_end)
    }

    /// Whether the tags that seem to end the last value stand in a quote of that value's.
    fn ends_in_quote(&self) -> bool {
        self.value.as_ref().is_some_and(|value| matches!(value.quotes.open(), Some(Quote::Span | Quote::Fence)))
    }

    /// Takes one of the [`TAGS`], or text that has none.
    fn feed(&mut self, text: &str) {
        let (offset, end) = (self.length, self.length + text.len());
        self.length = end;
        let is_tag = TAGS.contains(&text);
        match &mut self.value {
            Some(value) if !is_tag => return value.text(text),
            Some(value) if !value.may_end || text == PARAMETER_END => return value.tag(text, offset),
            Some(value) if text == FUNCTION_END && !value.ends_function => return value.ends_function = true,
            _ => self.end_value(),
        }
        match (text, self.functions.last_mut().filter(|function| !function.is_closed)) {
            (FUNCTION, _) => self.functions.push(Function { head: end..end, parameters: Vec::new(), is_closed: false }),
            (FUNCTION_END, Some(function)) => function.is_closed = true,
            (PARAMETER, Some(_)) => {
                let parameter = Parameter { range: end..end, suspects: Vec::new() };
                let pairs_by_line = self.pairs_by_line;
                self.value = Some(OpenValue { parameter, pairs_by_line, line_has_text: true, ..OpenValue::default() });
            }
            (_, Some(function)) if !is_tag => function.head.end = end,
            _ => self.is_malformed |= !text.trim().is_empty(),
        }
    }

    fn end_value(&mut self) {
        if let (Some(value), Some(function)) = (self.value.take(), self.functions.last_mut()) {
            function.parameters.push(value.parameter);
            function.is_closed = value.ends_function;
        }
    }
}

fn tags(text: &str) -> impl Iterator<Item = (usize, &'static str)> {
    text.match_indices('<').filter_map(|(at, _)| Some((at, TAGS.into_iter().find(|tag| text[at..].starts_with(tag))?)))
}

/// The calls of a body that has nothing else. `is_closed` says that `</tool_call>` followed it.
fn read(body: &str, is_closed: bool, tools: &[Tool]) -> Option<Vec<Call>> {
    let mut body = body.to_owned();
    for typos in 0..=MAX_TYPOS {
        if let Some(place) = misspelt_function_end(&body).filter(|_| is_closed) {
            body.replace_range(place, FUNCTION_END);
            continue;
        }
        let mut scanner = TagScanner::of(&body, false);
        if scanner.in_value() {
            scanner = TagScanner::of(&body, true);
        }
        let unclosed = scanner.value.as_ref().filter(|value| !value.may_end).map(|value| value.parameter.range.start);
        scanner.end_value();
        if let Some((place, tag)) = scanner.functions.iter().find_map(|function| respelt(&body, function, tools)) {
            body.replace_range(place, &tag);
            continue;
        }
        if scanner.is_malformed {
            break;
        }
        let Some(start) = unclosed else {
            return scanner.functions.iter().map(|function| call(&body, function, typos > 0, tools)).collect();
        };
        let tool = listed(&body, scanner.functions.last()?, tools)?;
        let place = missing_closer(&body[start..], is_closed, &Schema::of(tool))?;
        body.replace_range(start + place.start..start + place.end, PARAMETER_END);
    }
    None
}

/// A misspelt opener where only markup can stand, and the tag that was meant. No grammar has held what follows it.
fn respelt(body: &str, function: &Function, tools: &[Tool]) -> Option<(Range<usize>, String)> {
    let schema = Schema::of(listed(body, function, tools).filter(|tool| !tool.is_constrained())?);
    let after_name = body.len() - Label::of(&body[function.head.start..]).rest.len();
    let after_stray = |it: &Parameter| Some(it.range.start + stray_tag(&body[it.range.clone()], &schema)?);
    let after_closers =
        function.parameters.iter().filter_map(after_stray).filter(|&at| body[..at].ends_with(PARAMETER_END));
    [after_name].into_iter().chain(after_closers).find_map(|at| {
        let (length, key) = misspelt_opener(&body[at..], &schema)?;
        Some((at..at + length, format!("{PARAMETER}{key}>")))
    })
}

fn listed<'a>(body: &str, function: &Function, tools: &'a [Tool]) -> Option<&'a Tool> {
    let name = Label::of(&body[function.head.clone()]).name;
    tools.iter().find(|tool| tool.name == name)
}

/// A function's name or a parameter's key, and what follows it.
struct Label<'a> {
    name: &'a str,
    rest: &'a str,
    /// It is in quotes, follows a second `=`, or lacks its `>`.
    is_odd: bool,
}

impl<'a> Label<'a> {
    fn of(text: &'a str) -> Self {
        let (written, rest) = text.split_at(text.find(['>', '<', '\n']).unwrap_or(text.len()));
        let name = written.trim().trim_start_matches('=').trim_matches(['"', '\'']);
        Self { name, rest: rest.strip_prefix('>').unwrap_or(rest), is_odd: name != written || !rest.starts_with('>') }
    }
}

fn call(body: &str, function: &Function, has_typo: bool, tools: &[Tool]) -> Option<Call> {
    let head = Label::of(&body[function.head.clone()]);
    let tool = listed(body, function, tools);
    let schema = tool.map(Schema::of).unwrap_or_default();
    let mut fields = Vec::new();
    for parameter in &function.parameters {
        let Label { name: key, rest: value, is_odd } = Label::of(&body[parameter.range.clone()]);
        if is_odd && !schema.describes(key) || stray_tag(value, &schema).is_some() {
            return None;
        }
        // The line breaks next to the tags are markup, in whichever form the first one has.
        let line_break = if value.starts_with("\r\n") { "\r\n" } else { "\n" };
        let value = value.strip_prefix(line_break).unwrap_or(value);
        fields.push((key, value.strip_suffix(line_break).unwrap_or(value)));
    }
    let given: HashSet<_> = fields.iter().map(|&(key, _)| key).collect();
    let may_be_merged = |parameter: &Parameter| {
        let before_function = body[parameter.range.clone()].split_once(FUNCTION).map(|(before, _)| before.trim_end());
        // The value has the end of a call that it did not begin, and then another call.
        let follows_call =
            before_function.map(|before| before.trim_end_matches(OPENER).trim_end()).is_some_and(|before| {
                !before.contains(OPENER) && (before.ends_with(CLOSER) || before.ends_with(FUNCTION_END))
            });
        let mut keys = parameter.suspects.iter().map(|at| Label::of(&body[at + PARAMETER.len()..]).name);
        follows_call || keys.any(|key| schema.describes(key) && (before_function.is_some() || !given.contains(key)))
    };
    if !head.rest.trim().is_empty() || function.parameters.iter().any(may_be_merged) {
        return None;
    }
    let arguments = untyped::object(&fields, &schema, tool.is_some_and(|tool| tool.strict))?;
    Some(Call { name: head.name.into(), arguments, is_repaired: has_typo || head.is_odd || !function.is_closed })
}
