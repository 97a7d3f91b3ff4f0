//! Mistral: `[TOOL_CALLS]NAME[ARGS]{...}` for each call, or in earlier models `[TOOL_CALLS]` and one JSON array.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use spillway_grammar::Error;

use super::common::{begins_with, json_calls, random_letters, repeated};
use super::{Call, CallText, Format, Syntax};
use crate::chat::Tool;
use crate::chat::conversation::is_name_letter;
use crate::chat::grammar::{Rules, Strictness, literal};

const OPENER: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";
const ID_LENGTH: usize = 9;

pub struct Mistral;

impl Format for Mistral {
    fn syntax(&self) -> &'static Syntax {
        &Syntax {
            names: &["mistral"],
            signs: &[OPENER],
            openers: &[OPENER],
            inner_markers: &[ARGUMENTS, CALL_ID],
            ..Syntax::DEFAULT
        }
    }

    fn can_begin(&self, head: &str, has_opener: bool, tools: &[Tool]) -> Option<bool> {
        if has_opener {
            return begins_with(head.trim_start_matches(is_name_letter), &["{", "["]);
        }
        if head.starts_with('[') {
            return begins_with(head, &["[{"]);
        }
        let heads = tools.iter().flat_map(|tool| [ARGUMENTS, CALL_ID].map(|marker| tool.name.clone() + marker));
        begins_with(head, &heads.collect::<Vec<_>>())
    }

    fn parse<'a>(&self, CallText { body, .. }: CallText<'a>, _: &[Tool]) -> Option<(Vec<Call>, &'a str)> {
        if body.trim_start().starts_with(['[', '{']) {
            return json_calls::objects(body);
        }
        let (head, body) = body.split_once(ARGUMENTS).or_else(|| Some(body.split_at(body.find('{')?)))?;
        let (name, id) = head.split_once(CALL_ID).unwrap_or((head, ""));
        json_calls::named(name.trim(), body).filter(|_| id.trim().chars().all(is_name_letter))
    }

    fn call_grammar(&self, rules: &mut Rules, tool: &Tool, strictness: Strictness) -> Result<String, Error> {
        if writes_array(rules) {
            return json_calls::object_grammar(rules, tool, strictness, "arguments", "");
        }
        let arguments = rules.json_arguments(tool, strictness)?;
        let id = rules.dialect.markers.id(CALL_ID).map(|id| format!("(<[{id}]> /[a-zA-Z0-9]{{{ID_LENGTH}}}/)?"));
        Ok(format!("{} {} {} {arguments}", literal(&tool.name), id.unwrap_or_default(), rules.marker(ARGUMENTS)))
    }

    fn calls_grammar(&self, rules: &Rules, call: &str, several: bool) -> String {
        if writes_array(rules) {
            json_calls::array_grammar(call, several)
        } else {
            repeated(call, &rules.marker(OPENER), several)
        }
    }

    fn write(&self, functions: &[&Value], trust: &dyn Fn(&str) -> String) -> String {
        trust(OPENER) + &json_calls::write_array(functions)
    }

    fn new_id(&self, _: &str) -> String {
        random_letters(fastrand::Rng::new(), ID_LENGTH)
    }

    fn fit_history(&self, messages: &mut Vec<Value>) {
        for message in messages {
            fit_id(message.get_mut("tool_call_id"));
            for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
                fit_id(call.get_mut("id"));
            }
        }
    }
}

fn writes_array(rules: &Rules) -> bool {
    !rules.dialect.template.contains(ARGUMENTS)
}

/// Mistral's templates refuse any other form. One id always gives the same, so that earlier turns stay as they were.
fn fit_id(id: Option<&mut Value>) {
    let Some(Value::String(id)) = id else { return };
    if id.len() != ID_LENGTH || !id.chars().all(|letter| letter.is_ascii_alphanumeric()) {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        *id = random_letters(fastrand::Rng::with_seed(hasher.finish()), ID_LENGTH);
    }
}
