//! From the body of a Responses request to the internal request.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::REASONING_PREFIX;
use super::tools::{Callable, TOOL_SEARCH, ToolSet, flat_name, is_left_out};
use crate::api::common::content::{ContentReader, newest_user};
use crate::api::common::fields::Fields;
use crate::api::common::messages::{BREAK, MessageBuilder};
use crate::api::common::parameters::{self, MAX_TOP_LOGPROBS};
use crate::api::common::request::{Input, Request};
use crate::chat::{Conversation, Tool};
use crate::error::Result;

/// How the client wants the reply written.
pub struct Options {
    /// The settings that a response repeats.
    pub settings: Value,
    pub callables: HashMap<String, Callable>,
    pub logprobs: bool,
    pub encrypted_reasoning: bool,
}

pub fn request(fields: &mut Fields) -> Result<(Request, Options)> {
    let settings = settings(fields);
    let (conversation, callables) = conversation(fields)?;
    let include = fields.read("include", "an array", |include| include.as_array().cloned())?.unwrap_or_default();
    let includes = |wanted: &str| include.iter().any(|name| name == wanted);
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let logprobs = (top > 0 || includes("message.output_text.logprobs")).then_some(top);
    let input = Input::Chat(Box::new(conversation));
    let request = parameters::request(fields, input, false)?;
    let encrypted_reasoning = includes("reasoning.encrypted_content");
    let options = Options { settings, callables, logprobs: logprobs.is_some(), encrypted_reasoning };
    Ok((Request { hosted_names: true, logprobs, ..request }, options))
}

fn settings(fields: &Fields) -> Value {
    let mut settings = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, value) in settings.as_object_mut().into_iter().flatten() {
        if let Some(given) = fields.peek(name) {
            value.clone_from(given);
        }
    }
    if let Some(tools) = settings["tools"].as_array_mut() {
        tools.retain(|tool| !is_left_out(tool.get("type"), tool.get("execution")));
    }
    settings
}

pub fn conversation(fields: &mut Fields) -> Result<(Conversation, HashMap<String, Callable>)> {
    fields.refuse(&[("messages", &["[]"])])?;
    if let Some(name) = ["previous_response_id", "conversation"].iter().find(|name| fields.peek(name).is_some()) {
        return Err(
            fields.invalid(name, "cannot be used, as nothing is stored; send the whole conversation in `input`")
        );
    }
    let mut conversation = parameters::conversation(fields)?;
    let mut text = fields.object("text")?;
    conversation.output = parameters::output(&mut text, "format", false)?;
    let names = &mut conversation.names;
    (names.messages, names.output, names.reasoning_effort) = ("input", "text.format", "reasoning.effort");

    let mut history = History::default();
    history.tools.read(fields)?;
    let manner = match text.word("verbosity", &["low", "medium", "high"])? {
        Some("low") => Some("Keep your answers brief.".into()),
        Some("high") => Some("Give thorough, detailed answers.".into()),
        _ => None,
    };
    for text in [fields.string("instructions")?, manner].into_iter().flatten().filter(|text| !text.is_empty()) {
        history.builder.say("system", text);
    }
    if fields.peek("input").is_some_and(Value::is_string) {
        history.builder.begin("user", fields.required_string("input")?);
    }
    let items = fields.objects("input")?;
    // An item that is the whole input is no history.
    let (newest, alone) = (newest_user(&items), items.len() == 1);
    for (index, item) in items.into_iter().enumerate() {
        history.reader.newest = newest == Some(index);
        history.item(item, alone)?;
    }
    let History { reader, builder, tools: ToolSet { mut tools, callables, left_out, omitted }, effort } = history;
    (conversation.notices, conversation.images) = (reader.notices, reader.images);
    for kind in &omitted {
        conversation.notices.omit_tool(kind);
    }
    if builder.messages.is_empty() {
        return Err(fields.invalid("input", "must be a string or an array with at least one message"));
    }
    if let Some(error) = left_out.filter(|_| tools.is_empty()) {
        return Err(error);
    }
    conversation.tool_choice = parameters::tool_choice(fields, &mut tools, None, |choice| {
        choice.required_word("type", &["function", "custom"])?;
        Ok(flat_name(choice.string("namespace")?.as_deref(), &choice.required_string("name")?))
    })?;
    conversation.parallel_tool_calls = fields.boolean("parallel_tool_calls")?;
    conversation.reasoning_effort = effort.or(conversation.reasoning_effort);
    Ok((Conversation { messages: builder.messages, tools, ..conversation }, callables))
}

#[derive(Default)]
struct History {
    reader: ContentReader,
    builder: MessageBuilder,
    tools: ToolSet,
    /// The last that an item set.
    effort: Option<String>,
}

impl History {
    fn item(&mut self, mut item: Fields, alone: bool) -> Result<()> {
        // A reference may have nothing but its `id`.
        let is_reference = item.peek("id").is_some() && item.peek("role").is_none();
        match item.string("type")?.as_deref().unwrap_or(if is_reference { "item_reference" } else { "message" }) {
            "message" => {
                let role = item.required_word("role", &["system", "developer", "user", "assistant"])?;
                self.builder.begin(role, self.reader.texts(&mut item, "content")?.join(BREAK));
            }
            "agent_message" => self.builder.begin("user", self.reader.texts(&mut item, "content")?.join(BREAK)),
            "reasoning" => self.builder.reason(reasoning(item, &mut self.reader)?),
            kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
                let name = item.text("name").map(|name| flat_name(item.text("namespace").as_deref(), &name));
                let (name, arguments) = match kind {
                    "function_call" => (name, item.take("arguments")),
                    "custom_tool_call" => (name, Some(json!({Tool::INPUT: item.take("input")}))),
                    _ => (Some(TOOL_SEARCH.into()), item.take("arguments")),
                };
                self.builder.call(item.text("call_id"), name, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = self.reader.texts(&mut item, "output")?.join(BREAK);
                self.builder.result(item.text("call_id"), output);
            }
            "tool_search_output" => {
                let found = self.tools.find(&mut item, &mut self.reader.notices)?;
                self.builder.result(item.text("call_id"), found);
            }
            "additional_tools" => drop(self.tools.read(&mut item)?),
            "configuration_update" => {
                item.refuse(&[("text", &[]), ("tools", &[])])?;
                self.effort = parameters::effort(&mut item.object("reasoning")?, "effort")?.or(self.effort.take());
            }
            _ if alone => {
                let problem = "must be that of a message, reasoning, or a function's or custom tool's call or output; \
                               stored items, hosted tools, audio and files are not supported, and an image belongs in a message";
                return Err(item.invalid("type", problem));
            }
            kind => {
                let is_input = kind.starts_with("input_") || kind.ends_with("_output") || kind.ends_with("_response");
                self.builder.say(if is_input { "user" } else { "assistant" }, self.reader.notices.omit(kind));
            }
        }
        Ok(())
    }
}

/// The fullest form of it that the client kept.
fn reasoning(mut item: Fields, reader: &mut ContentReader) -> Result<String> {
    let sealed = item.string("encrypted_content")?;
    let forms = [
        reader.texts(&mut item, "content")?.join(BREAK),
        sealed.as_deref().and_then(|sealed| sealed.strip_prefix(REASONING_PREFIX)).unwrap_or_default().into(),
        reader.texts(&mut item, "summary")?.join(BREAK),
    ];
    Ok(forms.into_iter().find(|form| !form.is_empty()).unwrap_or_default())
}
