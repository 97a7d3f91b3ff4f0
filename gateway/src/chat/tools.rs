//! Tools: checking them, and telling the model about them.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::caps::TemplateCaps;
use super::schema::Schema;
use super::tojson::python_json;
use super::{CallFormat, Conversation, Parsing, Tool, ToolChoice};
use crate::error::{ApiError, Result};

const MAX_NAME_BYTES: usize = 256;
const MISTRAL_ID_LENGTH: usize = 9;

/// Whether every format can write the name and read it back.
pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_letter)
}

pub fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl ToolChoice {
    pub(super) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

pub fn check(conversation: &Conversation, caps: &TemplateCaps) -> Result<()> {
    let mut names = HashSet::new();
    for (index, tool) in conversation.tools.iter().enumerate() {
        let problem = if !is_name(&tool.name) {
            format!("needs a name of 1 to {MAX_NAME_BYTES} letters, digits and `_-.:/`")
        } else if !names.insert(&tool.name) {
            format!("repeats the name `{}`", tool.name)
        } else if tool.parameters.as_ref().is_some_and(|schema| !describes_object(schema)) {
            "needs the JSON schema of an object for its parameters".into()
        } else {
            continue;
        };
        return Err(ApiError::parameter(format!("tools[{index}]"), problem));
    }
    let off = caps.parsers.tool_calls == Parsing::Off;
    let (param, problem) = match &conversation.tool_choice {
        ToolChoice::None => return Ok(()),
        ToolChoice::Auto if names.is_empty() => return Ok(()),
        ToolChoice::Named(name) if !names.contains(name) => ("tool_choice", "names a tool that is not in `tools`"),
        _ if names.is_empty() => ("tool_choice", "asks for a call, but there are no `tools`"),
        ToolChoice::Required | ToolChoice::Named(_) if off => {
            ("tool_choice", "cannot force a call on a server that runs with `--tool-call-parser off`")
        }
        _ if caps.calls.is_none() && !off => {
            ("tools", "cannot be used: this model's form of tool calls is unknown; see `--tool-call-parser`")
        }
        _ => return Ok(()),
    };
    Err(ApiError::parameter(param, problem))
}

fn describes_object(schema: &Value) -> bool {
    let allows =
        |kind: &Value| kind == "object" || kind.as_array().is_some_and(|kinds| kinds.contains(&json!("object")));
    schema.is_object() && schema.get("type").is_none_or(allows)
}

/// The tool as templates take it.
pub fn definition(tool: &Tool, caps: &TemplateCaps) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = tool.description.as_deref().or(caps.lacks.tools_without_description.then_some("")) {
        function["description"] = description.into();
    }
    let flattened = caps.lacks.root_unions.then(|| Schema::of(tool).flattened()).flatten();
    let parameters = flattened.or_else(|| tool.parameters.clone());
    function["parameters"] = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    if caps.is_harmony() {
        let properties = function["parameters"].get_mut("properties").and_then(Value::as_object_mut);
        properties.into_iter().flat_map(|properties| properties.values_mut()).for_each(spell_default);
    }
    json!({"type": "function", "function": function})
}

/// The gpt-oss template joins the default of a choice to a string, and fails if it is anything else.
fn spell_default(property: &mut Value) {
    let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
    if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
        *default = default.to_string().into();
    }
}

/// For the system prompt of a model whose template has no place for tools.
pub fn instructions(definitions: &[Value], format: CallFormat) -> String {
    let list: Vec<_> = definitions.iter().map(|tool| python_json(&tool["function"])).collect();
    let example = json!({"function": {"name": "TOOL_NAME", "arguments": {"ARGUMENT": "VALUE"}}});
    format!(
        "You can use these tools, each given with the JSON schema of its arguments:\n{}\n\n\
         To use a tool, write the following, and its result will be sent to you:\n{}",
        list.join("\n"),
        write_calls(&[example], format),
    )
}

/// Calls as the model would write them, for a template that does not.
pub fn write_calls(calls: &[Value], format: CallFormat) -> String {
    let key = if format == CallFormat::Llama { "parameters" } else { "arguments" };
    let functions = calls.iter().map(|call| &call["function"]);
    let objects = functions.clone().map(|function| json!({"name": function["name"], key: function["arguments"]}));
    let plain = |value: &Value| value.as_str().map_or_else(|| python_json(value), String::from);
    let tagged = |function: &Value| {
        let arguments = function["arguments"].as_object().into_iter().flatten();
        let tags: String =
            arguments.map(|(key, value)| format!("<parameter={key}>\n{}\n</parameter>\n", plain(value))).collect();
        format!("<function={}>\n{tags}</function>", plain(&function["name"]))
    };
    let wrap = |body| format!("<tool_call>\n{body}\n</tool_call>");
    let written: Vec<_> = match format {
        CallFormat::Granite | CallFormat::Mistral => {
            vec![[format.openers()[0], &python_json(&objects.collect())].concat()]
        }
        CallFormat::Llama | CallFormat::Harmony => objects.map(|call| python_json(&call)).collect(),
        CallFormat::Hermes => objects.map(|call| wrap(python_json(&call))).collect(),
        CallFormat::Tags => functions.map(tagged).map(wrap).collect(),
    };
    written.join("\n")
}

pub fn new_id(format: CallFormat) -> String {
    match format {
        CallFormat::Mistral => letters(fastrand::Rng::new(), MISTRAL_ID_LENGTH),
        _ => format!("call_{}", letters(fastrand::Rng::new(), 24)),
    }
}

/// Mistral's templates refuse any other form. One id always gives the same, so that earlier turns stay as they were.
pub fn mistral_id(id: &str) -> String {
    if id.len() == MISTRAL_ID_LENGTH && id.chars().all(|c| c.is_ascii_alphanumeric()) {
        return id.into();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    letters(fastrand::Rng::with_seed(hasher.finish()), MISTRAL_ID_LENGTH)
}

fn letters(mut random: fastrand::Rng, length: usize) -> String {
    (0..length).map(|_| random.alphanumeric()).collect()
}
