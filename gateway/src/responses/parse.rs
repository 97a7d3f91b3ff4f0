//! From the body of a Responses request to the internal request.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::REASONING_MARK;
use super::tools::{CUSTOM_INPUT, Callable, TOOL_SEARCH, Toolbox, flat_name, is_left_out};
use crate::chat::Conversation;
use crate::error::Result;
use crate::fields::Fields;
use crate::openai;
use crate::parameters::{self, MAX_TOP_LOGPROBS};
use crate::request::{Input, Request};
use crate::transcript::{BREAK, Transcript};

const TEXT: &[&str] = &["input_text", "output_text", "text", "refusal"];

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("prompt", &[]),
    ("personality", &[]),
    ("context_management", &["[]"]),
    ("truncation", &[r#""disabled""#]),
];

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
    fields.refuse(UNSUPPORTED)?;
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
    for item in fields.objects("input")? {
        history.item(item)?;
    }
    let History { transcript, tools: Toolbox { mut tools, callables, left_out }, effort } = history;
    if transcript.messages.is_empty() {
        return Err(fields.invalid("input", "must be a string or an array with at least one message"));
    }
    if let Some(error) = left_out.filter(|_| tools.is_empty()) {
        return Err(error);
    }
    conversation.tool_choice = openai::tool_choice(fields, &mut tools, None, |choice| {
        choice.required_word("type", &["function", "custom"])?;
        called_name(choice)
    })?;
    conversation.parallel_tool_calls = fields.boolean("parallel_tool_calls")?;
    conversation.reasoning_effort = effort.or(conversation.reasoning_effort);
    Ok((Conversation { messages: transcript.messages, tools, ..conversation }, callables))
}

fn called_name(fields: &mut Fields) -> Result<String> {
    Ok(flat_name(fields.string("namespace")?.as_deref(), &fields.required_string("name")?))
}

#[derive(Default)]
struct History {
    transcript: Transcript,
    tools: Toolbox,
    /// The last that an item set.
    effort: Option<String>,
}

impl History {
    fn item(&mut self, mut item: Fields) -> Result<()> {
        match item.string("type")?.as_deref().unwrap_or("message") {
            "message" => {
                let role = item.required_word("role", &["system", "developer", "user", "assistant"])?;
                item.require("content")?;
                self.transcript.begin(role, item.texts("content", TEXT)?.join(BREAK));
            }
            "agent_message" => self.transcript.begin("user", item.texts("content", TEXT)?.join(BREAK)),
            "reasoning" => self.transcript.reason(reasoning(item)?),
            kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
                let (name, arguments) = match kind {
                    "function_call" => (called_name(&mut item)?, item.required_string("arguments")?.into()),
                    "custom_tool_call" => {
                        (called_name(&mut item)?, json!({CUSTOM_INPUT: item.required_string("input")?}))
                    }
                    _ => (TOOL_SEARCH.into(), item.object("arguments")?.rest().into()),
                };
                self.transcript.call(item.required_string("call_id")?, name, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = item.texts("output", TEXT)?.join(BREAK);
                self.transcript.result(item.required_string("call_id")?, output);
            }
            "tool_search_output" => {
                let found = self.tools.find(&mut item)?;
                self.transcript.result(item.required_string("call_id")?, found);
            }
            "additional_tools" => drop(self.tools.read(&mut item)?),
            "configuration_update" => {
                item.refuse(&[("text", &[]), ("tools", &[])])?;
                self.effort = parameters::effort(&mut item.object("reasoning")?, "effort")?.or(self.effort.take());
            }
            _ => {
                let problem = "must be that of a message, reasoning, or a function's or custom tool's call or output; \
                               stored items, hosted tools, images, audio and files are not supported";
                return Err(item.invalid("type", problem));
            }
        }
        Ok(())
    }
}

/// The fullest form of it that the client kept.
fn reasoning(mut item: Fields) -> Result<String> {
    let sealed = item.string("encrypted_content")?;
    let forms = [
        item.texts("content", &["reasoning_text", "text"])?.join(BREAK),
        sealed.as_deref().and_then(|sealed| sealed.strip_prefix(REASONING_MARK)).unwrap_or_default().into(),
        item.texts("summary", &["summary_text"])?.join(BREAK),
    ];
    Ok(forms.into_iter().find(|form| !form.is_empty()).unwrap_or_default())
}
