//! Prefix-cache checkpoints: where a later request is likely to diverge from this one.

use serde_json::{Map, Value, json};

use super::Model;
use super::history::role;

/// Up to three prompt lengths, each just past a special token, which no later text can merge with:
///
/// - the end of the system prompt and tools, which other conversations share;
/// - the end of the user's last message, after which templates will strip reasoning once the user speaks again;
/// - the end of the last message, which comes before the generation prompt opens any reasoning.
pub fn points(
    model: &Model,
    messages: &[Value],
    variables: &Map<String, Value>,
    text: &str,
    tokens: &[u32],
) -> Vec<u32> {
    let shared = |messages: &[Value]| {
        let other =
            model.control_tokens.template(model.template.as_ref().ok()?).ok()?.render(messages, variables).ok()?;
        let length = text.bytes().zip(other.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
        Some(model.control_tokens.count(&text[..text.floor_char_boundary(length)]))
    };
    let preamble = messages.iter().take_while(|message| role(message) == "system").cloned();
    let stranger: Vec<_> = preamble.chain([json!({"role": "user", "content": "\u{fffd}"})]).collect();
    let asked = messages.iter().rposition(|message| role(message) == "user").filter(|at| at + 1 < messages.len());
    let counts = [shared(&stranger), asked.and_then(|at| shared(&messages[..=at])), Some(usize::MAX)];

    let reasoning = model.caps.reasoning.filter(|_| model.caps.framing().is_none());
    let fleeting =
        reasoning.map_or([None; 2], |format| [format.opener(), format.closer()].map(|marker| model.markers.id(marker)));
    let specials: Vec<_> = tokens.iter().zip(1..).filter(|&(&id, _)| model.vocabulary.is_special(id)).collect();
    let point = |count: usize| {
        specials.iter().take(count).rfind(|&&(&id, _)| !fleeting.contains(&Some(id))).map(|found| found.1)
    };
    // A snapshot after one token would save nothing.
    let mut points: Vec<u32> = counts.into_iter().flatten().filter_map(point).filter(|&point| point > 1).collect();
    points.sort_unstable();
    points.dedup();
    points
}
