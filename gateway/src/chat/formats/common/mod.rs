//! What several formats share.

pub mod json;
pub mod json_calls;
pub mod sections;
pub mod tags;
pub mod untyped;

use serde_json::Value;

use super::Call;

/// Whether `head` begins with one of the `starts`. Absent if it is too short to tell.
pub fn begins_with(head: &str, starts: &[impl AsRef<str>]) -> Option<bool> {
    let is_begun = starts.iter().any(|start| head.starts_with(start.as_ref()));
    (is_begun || !starts.iter().any(|start| start.as_ref().starts_with(head))).then_some(is_begun)
}

/// The grammar of `one`, or of `several` with `between` them.
pub fn repeated(one: &str, between: &str, several: bool) -> String {
    if several { format!("{one} ({between} {one})*") } else { one.into() }
}

pub fn random_letters(mut random: fastrand::Rng, length: usize) -> String {
    (0..length).map(|_| random.alphanumeric()).collect()
}

pub fn repaired(calls: Vec<Call>) -> Vec<Call> {
    calls.into_iter().map(|call| Call { is_repaired: true, ..call }).collect()
}

/// Turns each message with both text and calls into two, of which the first does not end the turn.
pub fn text_before_calls(messages: &mut Vec<Value>) {
    for mut message in std::mem::take(messages) {
        let has_text = message["content"].as_str().is_some_and(|text| !text.trim().is_empty());
        match message.as_object_mut().filter(|_| has_text).and_then(|fields| fields.shift_remove("tool_calls")) {
            Some(calls) => {
                message["end_turn"] = false.into();
                messages
                    .extend([message, serde_json::json!({"role": "assistant", "content": "", "tool_calls": calls})]);
            }
            None => messages.push(message),
        }
    }
}
