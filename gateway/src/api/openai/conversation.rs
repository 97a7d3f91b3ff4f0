//! From the messages and tools of a chat completion to a conversation.

use serde_json::{Map, Value, json};

use crate::api::common::content::{ContentReader, newest_user};
use crate::api::common::fields::Fields;
use crate::api::common::messages::BREAK;
use crate::api::common::parameters;
use crate::chat::{Conversation, Tool};
use crate::error::Result;

pub fn conversation(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = parameters::conversation(fields)?;
    let (messages, mut reader) =
        (fields.objects("messages")?, ContentReader { runs_on: true, ..ContentReader::default() });
    let newest = newest_user(&messages);
    for (index, fields) in messages.into_iter().enumerate() {
        reader.newest = newest == Some(index);
        conversation.messages.push(message(fields, &mut reader)?);
    }
    (conversation.notices, conversation.images) = (reader.notices, reader.images);
    if conversation.messages.is_empty() {
        return Err(fields.invalid("messages", "must be an array of at least one message"));
    }
    conversation.tools = fields.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?;
    conversation.tool_choice =
        parameters::tool_choice(fields, &mut conversation.tools, Some("allowed_tools"), |choice| {
            function(choice)?.required_string("name")
        })?;
    conversation.parallel_tool_calls = fields.boolean("parallel_tool_calls")?;
    conversation.output = parameters::output(fields, "response_format", true)?;
    // Mistral's and DeepSeek's APIs say it with `prefix` on the message, and Moonshot's with `partial`.
    let is_prefix = conversation.messages.last().is_some_and(|last| last["prefix"] == true || last["partial"] == true);
    conversation.continue_final_message = fields.flag("continue_final_message")? || is_prefix;
    if let Some(wanted) = fields.boolean("add_generation_prompt")? {
        conversation.variables.insert("add_generation_prompt".into(), wanted.into());
    }
    Ok(conversation)
}

fn message(mut fields: Fields, reader: &mut ContentReader) -> Result<Value> {
    let role = match fields.required_word("role", &["system", "developer", "user", "assistant", "tool", "function"])? {
        "function" => "tool",
        role => role,
    };
    if role != "assistant" {
        fields.refuse(&[("tool_calls", &["[]"]), ("function_call", &[])])?;
    }
    let (mut content, mut thoughts) = (String::new(), Vec::new());
    for (kind, mut part) in reader.parts(&mut fields, "content")? {
        match (role, kind.as_str()) {
            ("assistant", "thinking" | "reasoning") => {
                thoughts.extend(reader.texts(&mut part, &kind)?);
                thoughts.extend(part.text("text"));
            }
            ("assistant", "redacted_thinking") => {}
            _ => content += &reader.text(&kind, part)?,
        }
    }
    content.extend(fields.text("refusal"));
    for name in ["audio", "images"] {
        if fields.take(name).is_some_and(|media| media != json!([])) {
            content += &reader.unreadable(&fields, name, name)?;
        }
    }
    let mut message = Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
    let mut calls = fields.history_objects("tool_calls")?.into_iter().map(call).collect::<Result<Vec<_>>>()?;
    if let Some(function) = fields.take("function_call") {
        calls.push(call(fields.nested("function_call", json!({"function": function}))?)?);
    }
    if !calls.is_empty() {
        message.insert("tool_calls".into(), calls.into());
    }
    if !thoughts.is_empty() {
        message.insert("reasoning_content".into(), thoughts.join(BREAK).into());
    }
    for name in ["name", "tool_call_id", "reasoning_content"] {
        message.extend(fields.text(name).map(|text| (name.into(), text.into())));
    }
    // Templates may read yet other fields.
    message.extend(fields.rest().into_iter().filter(|(_, value)| !value.is_null()));
    Ok(message.into())
}

fn call(mut fields: Fields) -> Result<Value> {
    let function = match fields.take("custom") {
        Some(custom) => json!({"name": custom["name"], "arguments": {"input": custom["input"]}}),
        None => {
            let function = fields.take("function").unwrap_or_default();
            json!({"name": function["name"], "arguments": function["arguments"]})
        }
    };
    Ok(json!({"id": fields.text("id").unwrap_or_default(), "type": "function", "function": function}))
}

fn tool(mut fields: Fields) -> Result<Tool> {
    parameters::tool(&mut function(&mut fields)?, "parameters")
}

/// Tools and choices wrap a function alike.
fn function(fields: &mut Fields) -> Result<Fields> {
    fields.word("type", &["function"])?;
    fields.object("function")
}
