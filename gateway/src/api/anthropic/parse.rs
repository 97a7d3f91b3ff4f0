//! From Anthropic's request bodies to the internal request.

use serde_json::Value;

use super::tools::ToolSet;
use crate::api::common::content::{ContentReader, newest_user};
use crate::api::common::fields::Fields;
use crate::api::common::messages::{BREAK, MessageBuilder};
use crate::api::common::parameters;
use crate::api::common::request::{Input, Request};
use crate::chat::{Conversation, Output};
use crate::error::Result;

/// Claude Code opens the system prompt with a line that differs between requests, and is not meant for the model.
/// Left in, it would leave no prefix to reuse.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn request(fields: &mut Fields) -> Result<(Request, ())> {
    let input = Input::Chat(Box::new(conversation(fields)?));
    Ok((Request { hosted_names: true, ..parameters::request(fields, input, false)? }, ()))
}

pub fn conversation(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = parameters::conversation(fields)?;
    output_config(fields, &mut conversation)?;
    context_management(fields, &mut conversation)?;
    let mut history = History { tools: ToolSet::read(fields)?, ..History::default() };
    history.read(fields)?;
    (conversation.notices, conversation.images) = (history.reader.notices, history.reader.images);

    conversation.reasoning_effort = history.effort.or(conversation.reasoning_effort);
    // In this protocol reasoning is something to ask for, and clients that do not expect the text to come first.
    if conversation.reasoning_effort.is_none() && conversation.thinking_budget.is_none() {
        conversation.thinking.get_or_insert(false);
    }
    history.tools.offer(fields, &mut conversation)?;
    conversation.messages = history.builder.messages;
    let prefills = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    conversation.messages.pop_if(|last| prefills(last) && last["content"] == "");
    conversation.continue_final_message = conversation.messages.last().is_some_and(prefills);
    if conversation.messages.is_empty() {
        return Err(fields.invalid("messages", "must have some content"));
    }
    Ok(conversation)
}

fn output_config(fields: &mut Fields, conversation: &mut Conversation) -> Result<()> {
    let mut config = fields.object("output_config")?;
    config.refuse(&[("task_budget", &[])])?;
    conversation.reasoning_effort = parameters::effort(&mut config, "effort")?.or(conversation.reasoning_effort.take());
    conversation.names.reasoning_effort = "output_config.effort";
    (conversation.output, conversation.names.output) = match parameters::output(fields, "output_format", false)? {
        Output::Text => (parameters::output(&mut config, "format", false)?, "output_config.format"),
        older => (older, "output_format"),
    };
    Ok(())
}

fn context_management(fields: &mut Fields, conversation: &mut Conversation) -> Result<()> {
    for mut edit in fields.object("context_management")?.objects("edits")? {
        if !edit.required_string("type")?.starts_with("clear_thinking") {
            return Err(edit.invalid("type", "must be clear_thinking; this server does not edit the context"));
        }
        parameters::keep_reasoning(
            conversation,
            edit.take("keep").is_some_and(|keep| keep == "all" || keep["type"] == "all"),
        );
    }
    Ok(())
}

#[derive(Default)]
struct History {
    reader: ContentReader,
    builder: MessageBuilder,
    tools: ToolSet,
    /// The last that a system message set.
    effort: Option<String>,
}

impl History {
    fn read(&mut self, fields: &mut Fields) -> Result<()> {
        for text in self.reader.texts(fields, "system")? {
            self.instruct(text);
        }
        let messages = fields.objects("messages")?;
        if messages.is_empty() {
            return Err(fields.invalid("messages", "must be an array of at least one message"));
        }
        let last_user = newest_user(&messages);
        for (index, mut message) in messages.into_iter().enumerate() {
            self.reader.newest = last_user == Some(index);
            match message.required_word("role", &["user", "assistant", "system"])? {
                "user" => self.user(message)?,
                "assistant" => self.assistant(message)?,
                _ => self.system(message, last_user > Some(index))?,
            }
        }
        Ok(())
    }

    fn instruct(&mut self, mut text: String) {
        if text.starts_with(BILLING_LINE) {
            text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
        }
        if !text.is_empty() {
            self.builder.say("system", text);
        }
    }

    fn system(&mut self, mut message: Fields, user_follows: bool) -> Result<()> {
        let passing = message.word("clear_at", &["next_user_message", "never"])? == Some("next_user_message");
        self.effort = parameters::effort(&mut message.object("output_config")?, "effort")?.or(self.effort.take());
        for (kind, mut block) in self.reader.parts(&mut message, "content")? {
            match kind.as_str() {
                "tool_addition" | "tool_removal" => {
                    self.tools.change(block.object("tool")?, kind == "tool_addition")?
                }
                _ if passing && user_follows => {}
                _ => {
                    let text = self.reader.text(&kind, block)?;
                    self.instruct(text);
                }
            }
        }
        Ok(())
    }

    fn user(&mut self, mut message: Fields) -> Result<()> {
        for (kind, block) in self.reader.parts(&mut message, "content")? {
            if kind == "tool_result" {
                // It is a tool's, even in the user's newest message.
                let newest = std::mem::take(&mut self.reader.newest);
                self.result(block)?;
                self.reader.newest = newest;
            } else {
                self.builder.say("user", self.reader.text(&kind, block)?);
            }
        }
        Ok(())
    }

    fn result(&mut self, mut block: Fields) -> Result<()> {
        let mut texts = Vec::new();
        for (kind, mut part) in self.reader.parts(&mut block, "content")? {
            texts.push(match kind.as_str() {
                "tool_reference" => self.tools.find(&part.text("tool_name").unwrap_or_default()),
                _ => self.reader.text(&kind, part)?,
            });
        }
        let prefix = if block.flag("is_error")? { "Error: " } else { "" };
        self.builder.result(block.text("tool_use_id"), format!("{prefix}{}", texts.join(BREAK)));
        Ok(())
    }

    fn assistant(&mut self, mut message: Fields) -> Result<()> {
        // Even with nothing in it, the turn keeps two of the user's apart.
        self.builder.say("assistant", String::new());
        for (kind, mut block) in self.reader.parts(&mut message, "content")? {
            match kind.as_str() {
                "thinking" => self.builder.reason(block.text("thinking").unwrap_or_default()),
                "redacted_thinking" => {}
                "tool_result" => self.result(block)?,
                "tool_use" => self.builder.call(block.text("id"), block.text("name"), block.take("input")),
                _ => self.builder.say("assistant", self.reader.text(&kind, block)?),
            }
        }
        Ok(())
    }
}
