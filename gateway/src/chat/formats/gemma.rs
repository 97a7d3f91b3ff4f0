//! Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,2]}<tool_call|>`. That is JSON with bare keys, and with a
//! token for the quotes, between which nothing is escaped.

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, json, repeated, text_before_calls};
use super::{Call, CallText, Format, Scanner, Syntax};
use crate::chat::Tool;
use crate::chat::conversation::is_name_letter;
use crate::chat::grammar::{Rules, Strictness, bare_key_arguments, literal};
use crate::chat::schema::Schema;
use crate::chat::tojson::python_json;

const OPENER: &str = "<|tool_call>";
const CLOSER: &str = "<tool_call|>";
const CALL: &str = "call:";
const QUOTE: &str = "<|\"|>";

pub struct Gemma;

impl Format for Gemma {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["gemma4"],
            signs: &[OPENER, CLOSER, QUOTE],
            openers: &[OPENER],
            closer: Some(CLOSER),
            inner_markers: &[QUOTE],
            body_openers: &[CALL],
            stop_markers: &["<|tool_response>"],
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        if has_opener {
            return begins_with(head.trim_start_matches(is_name_letter), &["{"]);
        }
        begins_with(head, &Vec::from_iter(tools.iter().map(|tool| format!("{CALL}{}{{", tool.name))))
    }

    fn scanner(&self) -> Box<dyn Scanner> {
        Box::new(StringScanner::default())
    }

    fn parse<'a>(&self, call: CallText<'a>, tools: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        // With no marker at all, it could be prose.
        let mut rest = Some(call.body).filter(|body| call.has_opener || call.has_closer || body.contains(QUOTE))?;
        let mut calls = Vec::new();
        loop {
            let (head, written) = rest.split_at(rest.find('{')?);
            let name = head.trim().strip_prefix(CALL).unwrap_or(head).trim();
            let schema = tools.iter().find(|tool| tool.name == name).map(Schema::of).unwrap_or_default();
            let mut reader = Reader { rest: written, ..Reader::default() };
            reader.read(call.has_closer.then_some(&schema))?;
            let arguments = json::whole(&reader.json)?;
            let has_typo = reader.has_typo || arguments != reader.json || !head.starts_with(CALL);
            calls.push(Call { name: name.into(), arguments, is_repaired: has_typo || !calls.is_empty() });
            if reader.rest.trim().is_empty() {
                return Some((calls, ""));
            }
            rest = Some(reader.rest.trim_start()).filter(|rest| rest.starts_with(CALL))?;
        }
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        let arguments = bare_key_arguments(rules, QUOTE, tool, strictness)?;
        Ok(format!("{} {arguments}", literal(&format!("{CALL}{}{{", tool.name))))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        repeated(&format!("{call} {}", rules.marker(CLOSER)), &rules.marker(OPENER), several)
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        let call = |function: &&Value| {
            let (name, arguments) = (function["name"].as_str().unwrap_or_default(), &function["arguments"]);
            [&trust(OPENER), CALL, name, &written(arguments, &trust(QUOTE)), &trust(CLOSER)].concat()
        };
        functions.iter().map(call).collect()
    }

    /// The template puts a message's text after the results of its calls, and ends the turn there.
    fn fit_history(&self, messages: &mut Vec<Value>) {
        text_before_calls(messages);
    }
}

fn written(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => [quote, text, quote].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|it| written(it, quote))).join(",")),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_cached_key(|(key, _)| key.to_lowercase());
            let members = members.into_iter().map(|(key, value)| format!("{key}:{}", written(value, quote)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        other => python_json(other),
    }
}

/// Respells the arguments as JSON, which is then checked as any other. JSON's own strings and keys pass through.
#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    json: String,
    /// The brackets that are open.
    open: Vec<char>,
    objects: usize,
    has_typo: bool,
}

impl<'a> Reader<'a> {
    /// Reads one object. With the `schema` of a call that has its closer, it also supplies a quote, colon or last brace.
    fn read(&mut self, schema: Option<&Schema>) -> Option<()> {
        let mut awaits_key = false;
        while let Some(letter) = self.rest.chars().next() {
            if let Some(text) = self.rest.strip_prefix(QUOTE) {
                let text = self.string(text, schema)?;
                self.json += &Value::from(text).to_string();
            } else if matches!(letter, '"' | '\'') {
                let mut letters = self.rest[1..].chars();
                self.json += &json::string(&mut letters, letter)?;
                (self.rest, self.has_typo) = (letters.as_str(), true);
            } else if awaits_key && letter != '}' && !letter.is_whitespace() {
                self.key(schema)?;
            } else {
                self.punctuation(letter);
            }
            if self.open.is_empty() {
                break;
            }
            let follows_comma = letter == ',' && self.open.last() == Some(&'{');
            awaits_key = letter == '{' || follows_comma || awaits_key && letter.is_whitespace();
        }
        // In an object within, the brace could belong in several places.
        if schema.is_some() && self.open == ['{'] && self.objects == 1 {
            self.json.push('}');
            self.has_typo = true;
        }
        Some(())
    }

    fn punctuation(&mut self, letter: char) {
        match letter {
            '{' | '[' => self.open.push(letter),
            '}' | ']' => drop(self.open.pop()),
            _ => {}
        }
        self.objects += usize::from(letter == '{');
        self.json.push(letter);
        self.rest = &self.rest[letter.len_utf8()..];
    }

    /// Moves past a bare key. One of the schema's may lack its colon before a string.
    fn key(&mut self, schema: Option<&Schema>) -> Option<()> {
        let (key, rest) = self.rest.split_at(self.rest.find([':', '{', '}', ',', '<', '"'])?);
        self.json += &Value::from(key.trim_end()).to_string();
        if !rest.starts_with(':') {
            let value = rest.strip_prefix(QUOTE)?;
            schema.filter(|schema| self.open.len() == 1 && schema.describes(key) && !value.starts_with(':'))?;
            self.json.push(':');
            self.has_typo = true;
        }
        self.rest = rest;
        Some(())
    }

    /// Moves past the string that `text` begins with. One with no closing quote ends before the next string's key, or
    /// with the call, unless it may have taken in another argument, or a wrong quote.
    fn string(&mut self, text: &'a str, schema: Option<&Schema>) -> Option<&'a str> {
        let can_follow = |rest: &str| rest.trim_start().chars().next().is_none_or(|next| ",:]}".contains(next));
        let (string, rest) = match text.split_once(QUOTE) {
            Some((string, rest)) if can_follow(rest) => {
                self.rest = rest;
                return Some(string);
            }
            Some((merged, _)) => {
                let (string, key) = merged.strip_suffix(':')?.rsplit_once(',')?;
                schema?.describes(key).then(|| text.split_at(string.len()))?
            }
            None if text.contains('}') => (text.trim_end().strip_suffix('}')?, "}"),
            None => (Some(text).filter(|text| text.ends_with(|last: char| !last.is_whitespace()))?, "}"),
        };
        let schema = schema.filter(|_| self.open.len() == 1)?;
        let mut keys = string.split(',').skip(1).filter_map(|part| Some(part.split_once(':')?.0.trim()));
        let may_be_merged = keys.any(|key| schema.describes(key) || key.chars().all(is_name_letter));
        let has_marker = [OPENER, CLOSER, CALL].iter().any(|marker| string.contains(marker));
        if may_be_merged || has_marker || string.ends_with(['"', '\'', '`', '|', '>']) {
            return None;
        }
        (self.rest, self.has_typo) = (rest, true);
        Some(string)
    }
}

#[derive(Clone, Default)]
struct StringScanner {
    in_string: bool,
    has_string: bool,
    /// Follows what is outside those strings.
    json: json::Scanner,
}

impl Scanner for StringScanner {
    fn feed(&mut self, text: &str) {
        if text == QUOTE && !self.json.in_value() {
            (self.in_string, self.has_string) = (!self.in_string, true);
        } else if !self.in_string {
            self.json.feed(text);
        }
    }

    fn in_value(&self) -> bool {
        self.in_string || self.json.in_value()
    }

    fn has_overrun(&self) -> bool {
        self.json.has_overrun()
    }

    fn has_markup(&self) -> bool {
        self.has_string
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
