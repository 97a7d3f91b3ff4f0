//! Puts each tool result under its own call. Most templates show no ids, so only its place says what a result answers.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::Notices;
use super::history::{content, role};

/// A message, and what is to follow it.
struct Turn {
    message: Value,
    /// One for each of its calls.
    results: Vec<Option<Value>>,
    /// Results that came after it, and whose ids are those of no open call.
    strays: Vec<Value>,
}

/// How much a template needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairing {
    /// It shows a result that follows no call.
    Loose,
    /// Every result has a call.
    NoOrphans,
    /// Every call has a result too, with its id and name.
    Complete,
}

/// Takes tidy messages. A call is open until it has a result, or the assistant speaks without calling.
pub fn pair(messages: Vec<Value>, pairing: Pairing, notices: &mut Notices) -> Vec<Value> {
    let mut turns = vec![Turn { message: Value::Null, results: Vec::new(), strays: Vec::new() }];
    // By id, the latest turn that has it, and the open calls there. Some clients use one id again and again.
    let mut open: HashMap<String, (usize, VecDeque<usize>)> = HashMap::new();
    for message in messages {
        let count = turns.len();
        if role(&message) == "tool" {
            let call = open.get_mut(id(&message, "tool_call_id"));
            match call.and_then(|(turn, calls)| Some((*turn, calls.pop_front()?))) {
                Some((turn, call)) => turns[turn].results[call] = Some(message),
                None => turns[count - 1].strays.push(message),
            }
            continue;
        }
        let calls = message["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        if calls.is_empty() && role(&message) == "assistant" {
            open = HashMap::new();
        }
        for (index, call) in calls.iter().enumerate() {
            let (turn, calls) = open.entry(id(call, "id").into()).or_default();
            if std::mem::replace(turn, count) != count {
                calls.clear();
            }
            calls.push_back(index);
        }
        turns.push(Turn { results: vec![None; calls.len()], message, strays: Vec::new() });
    }
    turns.into_iter().flat_map(|turn| turn.messages(pairing, notices)).collect()
}

fn id<'a>(holder: &'a Value, key: &str) -> &'a str {
    holder[key].as_str().unwrap_or_default()
}

impl Turn {
    fn messages(mut self, pairing: Pairing, notices: &mut Notices) -> Vec<Value> {
        let orphans = self.place_strays();
        let has_calls = !self.results.is_empty();
        // A gap would move the results after it under the wrong calls.
        while pairing != Pairing::Complete && self.results.pop_if(|result| result.is_none()).is_some() {}
        let mut following = Vec::new();
        for (index, result) in self.results.into_iter().enumerate() {
            let (call, missing) = (&self.message["tool_calls"][index], result.is_none());
            let mut result = result.unwrap_or_else(|| {
                notices.add("a tool call that has no result was given a note as its result");
                json!({"role": "tool", "content": "[This call has no result.]"})
            });
            if missing || pairing == Pairing::Complete {
                result["tool_call_id"] = id(call, "id").into();
                result["name"] = call["function"]["name"].clone();
            }
            following.push(result);
        }
        for orphan in orphans {
            if pairing == Pairing::Loose && !has_calls {
                following.push(orphan);
            } else {
                notices.add("a tool result that answers no call became a note in a user's message");
                let note = format!("[The result of an earlier tool call:]\n{}", content(&orphan));
                following.push(json!({"role": "user", "content": note}));
            }
        }
        Some(self.message).filter(|message| !message.is_null()).into_iter().chain(following).collect()
    }

    /// Where ids say nothing, results answer the calls in order. Returns those that are left over.
    fn place_strays(&mut self) -> Vec<Value> {
        let ids_match = self.results.iter().any(Option::is_some);
        let mut gaps = self.results.iter_mut().filter(|result| result.is_none());
        let mut orphans = Vec::new();
        for stray in std::mem::take(&mut self.strays) {
            let by_order = !ids_match || id(&stray, "tool_call_id").is_empty();
            match by_order.then(|| gaps.next()).flatten() {
                Some(gap) => *gap = Some(stray),
                None => orphans.push(stray),
            }
        }
        orphans
    }
}
