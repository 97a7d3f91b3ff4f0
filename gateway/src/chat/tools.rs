//! Tools: checking them, and telling the model about them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::caps::TemplateCaps;
use super::conversation::{MAX_NAME_BYTES, is_name};
use super::formats::harmony::spell_default;
use super::schema::Schema;
use super::{Conversation, Parsing, Tool, ToolChoice};
use crate::error::{ApiError, Result};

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
