//! From the body of a Responses request to the internal request.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::REASONING_MARK;
use super::tools::{CUSTOM_INPUT, Callable, TOOL_SEARCH, Toolbox, flat_name, is_left_out};
use crate::chat::Conversation;
use crate::content::{ContentReader, newest_user};
use crate::error::Result;
use crate::fields::Fields;
use crate::openai;
use crate::parameters::{self, MAX_TOP_LOGPROBS};
use crate::request::{Input, Request};
use crate::transcript::{BREAK, Transcript};

/// How the client wants the reply written.
pub struct Shape {
    /// The settings that a response repeats.
    pub settings: Value,
    pub callables: HashMap<String, Callable>,
    pub logprobs: bool,
    pub encrypted_reasoning: bool,
}

pub fn request(fields: &mut Fields) -> Result<(Request, Shape)> {
    let settings = settings(fields);
    let (conversation, callables) = conversation(fields)?;
    let include = fields.read("include", "an array", |include| include.as_array().cloned())?.unwrap_or_default();
    let includes = |wanted: &str| include.iter().any(|name| name == wanted);
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let logprobs = (top > 0 || includes("message.output_text.logprobs")).then_some(top);
    let input = Input::Chat(Box::new(conversation));
    let request = parameters::request(fields, input, false)?;
    let encrypted_reasoning = includes("reasoning.encrypted_content");
    let shape = Shape { settings, callables, logprobs: logprobs.is_some(), encrypted_reasoning };
    Ok((Request { hosted_names: true, logprobs, ..request }, shape))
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
        history.transcript.say("system", text);
    }
    if fields.peek("input").is_some_and(Value::is_string) {
        history.transcript.begin("user", fields.required_string("input")?);
    }
    let items = fields.objects("input")?;
    // An item that is the whole input is no history.
    let (newest, alone) = (newest_user(&items), items.len() == 1);
    for (index, item) in items.into_iter().enumerate() {
        history.reader.newest = newest == Some(index);
        history.item(item, alone)?;
    }
    let History { reader, transcript, tools: Toolbox { mut tools, callables, left_out, omitted }, effort } = history;
    conversation.notices = reader.notices;
    for kind in &omitted {
        conversation.notices.omit_tool(kind);
    }
    if transcript.messages.is_empty() {
        return Err(fields.invalid("input", "must be a string or an array with at least one message"));
    }
    if let Some(error) = left_out.filter(|_| tools.is_empty()) {
        return Err(error);
    }
    conversation.tool_choice = openai::tool_choice(fields, &mut tools, None, |choice| {
        choice.required_word("type", &["function", "custom"])?;
        Ok(flat_name(choice.string("namespace")?.as_deref(), &choice.required_string("name")?))
    })?;
    conversation.parallel_tool_calls = fields.boolean("parallel_tool_calls")?;
    conversation.reasoning_effort = effort.or(conversation.reasoning_effort);
    Ok((Conversation { messages: transcript.messages, tools, ..conversation }, callables))
}

#[derive(Default)]
struct History {
    reader: ContentReader,
    transcript: Transcript,
    tools: Toolbox,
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
                self.transcript.begin(role, self.reader.texts(&mut item, "content")?.join(BREAK));
            }
            "agent_message" => self.transcript.begin("user", self.reader.texts(&mut item, "content")?.join(BREAK)),
            "reasoning" => self.transcript.reason(reasoning(item, &mut self.reader)?),
            kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
                let name = item.text("name").map(|name| flat_name(item.text("namespace").as_deref(), &name));
                let (name, arguments) = match kind {
                    "function_call" => (name, item.take("arguments")),
                    "custom_tool_call" => (name, Some(json!({CUSTOM_INPUT: item.take("input")}))),
                    _ => (Some(TOOL_SEARCH.into()), item.take("arguments")),
                };
                self.transcript.call(item.text("call_id"), name, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = self.reader.texts(&mut item, "output")?.join(BREAK);
                self.transcript.result(item.text("call_id"), output);
            }
            "tool_search_output" => {
                let found = self.tools.find(&mut item)?;
                self.transcript.result(item.text("call_id"), found);
            }
            "additional_tools" => drop(self.tools.read(&mut item)?),
            "configuration_update" => {
                item.refuse(&[("text", &[]), ("tools", &[])])?;
                self.effort = parameters::effort(&mut item.object("reasoning")?, "effort")?.or(self.effort.take());
            }
            _ if alone => {
                let problem = "must be that of a message, reasoning, or a function's or custom tool's call or output; \
                               stored items, hosted tools, images, audio and files are not supported";
                return Err(item.invalid("type", problem));
            }
            kind => {
                let is_input = kind.starts_with("input_") || kind.ends_with("_output") || kind.ends_with("_response");
                self.transcript.say(if is_input { "user" } else { "assistant" }, self.reader.notices.omit(kind));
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
        sealed.as_deref().and_then(|sealed| sealed.strip_prefix(REASONING_MARK)).unwrap_or_default().into(),
        reader.texts(&mut item, "summary")?.join(BREAK),
    ];
    Ok(forms.into_iter().find(|form| !form.is_empty()).unwrap_or_default())
}
