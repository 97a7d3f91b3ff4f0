//! Calls in which each argument has a tag, and only the tool's schema tells a string from other values.

use serde_json::Value;

use super::calls::Call;
use crate::chat::Tool;
use crate::chat::schema::{Alternatives, Writing};

pub const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

pub fn is_in_value(markup: &str) -> bool {
    markup.contains(PARAMETER) && ![PARAMETER_END, FUNCTION_END].iter().any(|end| markup.trim_end().ends_with(end))
}

pub fn read(body: &str, tools: &[Tool]) -> Option<Call> {
    let (name, mut rest) = body.strip_prefix(FUNCTION)?.strip_suffix(FUNCTION_END)?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let mut fields = Vec::new();
    while !rest.trim_start().is_empty() {
        let (key, tail) = rest.trim_start().strip_prefix(PARAMETER)?.split_once('>')?;
        // A value may itself hold the closing tag, so that counts only before another tag or the end.
        let ends = |after: &str| after.trim_start().is_empty() || after.trim_start().starts_with(PARAMETER);
        let end = tail.match_indices(PARAMETER_END).find(|(at, tag)| ends(&tail[at + tag.len()..]))?.0;
        let value = tail[..end].strip_prefix('\n').unwrap_or(&tail[..end]);
        fields.push(format!("{}: {}", Value::from(key), typed(value.strip_suffix('\n').unwrap_or(value), key, tool)));
        rest = &tail[end + PARAMETER_END.len()..];
    }
    Some(Call { name: name.into(), arguments: format!("{{{}}}", fields.join(", ")) })
}

/// The value as JSON. What fits no type of the schema's is passed on, for the client to refuse.
fn typed(text: &str, key: &str, tool: Option<&Tool>) -> String {
    let root = tool.and_then(|tool| tool.parameters.as_ref()).unwrap_or(&Value::Null);
    let schema = root["properties"].get(key).unwrap_or(&root["additionalProperties"]);
    let alternatives = Alternatives::new(schema, root);
    let json = match text.trim() {
        // Qwen3.5 writes these as Python does.
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let strict = tool.is_some_and(|tool| tool.strict);
    let is_json = serde_json::from_str(json).is_ok_and(|value: Value| match Writing::of(schema, root, strict) {
        Writing::Json => true,
        Writing::Choice(choices) if choices.iter().any(|&choice| choice == text) => false,
        _ => !value.is_string() && alternatives.allow(&value),
    });
    if is_json { json.into() } else { Value::from(text).to_string() }
}
