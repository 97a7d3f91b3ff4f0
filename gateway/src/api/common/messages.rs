//! Gathers the blocks and items of other protocols into the messages that a chat template takes.

use serde_json::{Value, json};

use crate::chat::Tool;

/// Goes between texts that a client sent apart and that land in one message.
pub const BREAK: &str = "\n\n";

/// All that the assistant thinks, says and calls between two other messages makes one message.
#[derive(Default)]
pub struct MessageBuilder {
    pub messages: Vec<Value>,
}

impl MessageBuilder {
    /// Begins a message, unless it is the assistant's.
    pub fn begin(&mut self, role: &str, text: String) {
        if role == "assistant" {
            self.say(role, text);
        } else {
            self.messages.push(json!({"role": role, "content": text}));
        }
    }

    /// Adds to the last message if that has the same role.
    pub fn say(&mut self, role: &str, text: String) {
        append(&mut self.turn(role)["content"], text);
    }

    pub fn reason(&mut self, text: String) {
        if !text.is_empty() {
            append(&mut self.turn("assistant")["reasoning_content"], text);
        }
    }

    /// `arguments` should be an object, or one as JSON text.
    pub fn call(&mut self, id: Option<String>, name: Option<String>, arguments: Option<Value>) {
        let id = id.unwrap_or_default();
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.turn("assistant")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = vec![call].into(),
        }
    }

    pub fn result(&mut self, id: Option<String>, text: String) {
        self.messages.push(json!({"role": "tool", "content": text, "tool_call_id": id}));
    }

    fn turn(&mut self, role: &str) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != role) {
            self.messages.push(json!({"role": role, "content": ""}));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}

/// Describes a tool for the result of the search that found it. To list it with the others would change the start of
/// the prompt, and so leave no prefix to reuse.
pub fn introduce(tool: &mut Tool) -> String {
    tool.found = true;
    let definition = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
    format!("You can now call this tool like any other: {definition}")
}

fn append(field: &mut Value, more: String) {
    match field {
        Value::String(_) if more.is_empty() => {}
        Value::String(text) if !text.is_empty() => text.extend([BREAK, &more]),
        _ => *field = more.into(),
    }
}
