//! From a conversation to what a worker needs.

use std::sync::Arc;

use serde_json::Value;
use spillway_proto::ThinkingBudget;

use super::marks::{CHANNEL, MESSAGE};
use super::{CallFormat, Conversation, Output, Parser, ToolChoice, history, lark, literal, reuse, tools};
use crate::error::{ApiError, Result};
use crate::model::Model;
use crate::request::refuse_oversize;

/// Follows the text of a message that is to be continued. The space shows whether the template trims.
const CUT: &str = "SPILLWAY_CONTINUES_HERE ";

/// The first four fields are those of [`spillway_proto::Request`].
#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub reuse_points: Vec<u32>,
    pub grammar: String,
    pub thinking: Option<ThinkingBudget>,
    /// In the state that the first drawn token finds it in. Each choice of a reply takes a clone.
    pub parser: Parser,
}

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    /// It may open its reasoning.
    Fresh,
    Reasoning,
    /// Its reasoning is closed, or it has none.
    Reasoned,
    /// In the middle of its answer.
    Answer,
}

impl Conversation {
    /// Takes time in proportion to the conversation's length, and more with a grammar. A prompt far beyond `context`
    /// is refused untokenized; the exact check is the caller's. `max_tokens` bounds the thinking budget.
    pub fn prepare(mut self, model: &Arc<Model>, context: u32, max_tokens: Option<u32>) -> Result<Prompt> {
        let dialect = &model.dialect;
        model.chat_template()?;
        tools::check(&self, dialect)?;
        // Reasoning that is not split off would spoil an answer that has to be JSON.
        if !dialect.parses_reasoning() && self.output != Output::Text {
            self.thinking = Some(false);
        }
        let thinking = dialect.efforts.apply(&mut self)?;
        let messages = self.fitted_messages(model)?;
        let mut text = self.render(model, &messages)?;
        refuse_oversize(model, &text, context)?;
        let mut start = self.start(model, &text, &messages);
        if thinking == Some(false) {
            start = without_reasoning(model, &mut text, start);
        }
        let grammar = lark::grammar(&self, model, start)?;
        let tokens = self.encode(model, &text)?;
        let room = context.saturating_sub(tokens.len() as u32).min(max_tokens.unwrap_or(u32::MAX));
        Ok(Prompt {
            reuse_points: reuse::points(model, &messages, &self.variables, &text, &tokens),
            tokens,
            grammar,
            thinking: self.budget(model, start, room)?,
            parser: Parser::new(model.clone(), self, start),
        })
    }

    /// The format in which the reply may call tools, if it may.
    pub(super) fn call_format(&self, model: &Model) -> Option<CallFormat> {
        model.dialect.parsed_calls().filter(|_| !self.tools.is_empty() && self.tool_choice != ToolChoice::None)
    }

    /// Takes the messages out, and puts the tools among the variables.
    fn fitted_messages(&mut self, model: &Model) -> Result<Vec<Value>> {
        let dialect = &model.dialect;
        let mut messages = std::mem::take(&mut self.messages);
        history::tidy(&mut messages, self.names.messages)?;
        // A model that is shown tools and then kept from them stammers. Once it has used them, they stay for the sake
        // of the cached prefix.
        let hidden =
            self.tool_choice == ToolChoice::None && messages.iter().all(|message| message["tool_calls"].is_null());
        let listed = self.tools.iter().filter(|tool| !tool.found && !hidden);
        let mut definitions: Vec<_> = listed.map(|tool| tools::definition(tool, dialect)).collect();
        messages.iter_mut().chain(&mut definitions).for_each(|value| model.specials.escape(value));
        let mut instructions = None;
        match dialect.calls.filter(|_| dialect.lacks.tools) {
            _ if definitions.is_empty() => {}
            Some(format) => instructions = Some(tools::instructions(&definitions, format)),
            None => drop(self.variables.entry("tools").or_insert(definitions.into())),
        }
        Ok(history::fit(messages, instructions, dialect))
    }

    fn render(&mut self, model: &Model, messages: &[Value]) -> Result<String> {
        let template = model.chat_template()?;
        let invalid = |problem: &str| ApiError::parameter(self.names.messages, problem);
        let refused = |error| invalid(&format!("were refused by the chat template: {error}"));
        if !self.continue_final_message {
            return template.render(messages, &self.variables).map_err(refused);
        }
        let mut messages = messages.to_vec();
        let last =
            messages.last_mut().filter(|last| history::role(last) == "assistant" && last["tool_calls"].is_null());
        let last = last.ok_or_else(|| invalid("must end with the assistant's text for that to be continued"))?;
        last["content"] = [history::content(last), CUT].concat().into();
        self.variables.insert("add_generation_prompt".into(), false.into());
        let text = template.render(&messages, &self.variables).map_err(refused)?;
        let cut =
            text.rfind(CUT.trim_end()).ok_or_else(|| invalid("end with a message that the chat template drops"))?;
        Ok(if text[cut..].starts_with(CUT) { &text[..cut] } else { text[..cut].trim_end() }.into())
    }

    fn start(&self, model: &Model, text: &str, messages: &[Value]) -> Start {
        let format = model.dialect.reasoning;
        if self.continue_final_message {
            let said = messages.last().map(history::content).unwrap_or_default();
            let is_open = format.is_some_and(|format| said.rfind(format.opener()) > said.rfind(format.closer()));
            return if is_open { Start::Reasoning } else { Start::Answer };
        }
        let end = text.trim_end();
        match format {
            Some(format) if end.ends_with(format.opener()) => Start::Reasoning,
            _ if model.dialect.is_harmony() && end.ends_with(MESSAGE) => Start::Answer,
            Some(format) if !end.ends_with(format.closing().trim()) => Start::Fresh,
            // Harmony's generation prompt is the same before reasoning and after it.
            _ if model.dialect.is_harmony() => Start::Fresh,
            _ => Start::Reasoned,
        }
    }

    fn encode(&self, model: &Model, text: &str) -> Result<Vec<u32>> {
        literal::encode(&model.vocabulary, text)
            .map_err(|error| ApiError::parameter(self.names.messages, format!("cannot be tokenized: {error}")))
    }

    /// `room` is the most tokens that the reply can have.
    fn budget(&self, model: &Model, start: Start, room: u32) -> Result<Option<ThinkingBudget>> {
        let (Some(wanted), Some(format), Start::Fresh | Start::Reasoning) =
            (self.thinking_budget, model.dialect.reasoning, start)
        else {
            return Ok(None);
        };
        let unseen = || {
            ApiError::parameter(
                self.names.thinking_budget,
                "cannot be kept: this model has no token that ends reasoning",
            )
        };
        let closer = model.marks.id(format.closer()).ok_or_else(unseen)?;
        let mut closing = format.closing().to_owned();
        if model.dialect.is_harmony() && self.call_format(model).is_none() {
            closing.extend([CHANNEL, "final", MESSAGE]);
        }
        let closing = self.encode(model, &closing)?;
        let latest = room.saturating_sub(closing.len() as u32);
        Ok(Some(ThinkingBudget {
            // A budget that would leave no room for an answer gives a quarter of the room to it.
            tokens: if wanted < latest { wanted } else { latest - latest.div_ceil(4) },
            opener: if start == Start::Fresh { self.encode(model, format.opener())? } else { Vec::new() },
            closer: vec![closer],
            closing,
        }))
    }
}

/// Some templates have no switch, so the prompt itself has to close the block.
fn without_reasoning(model: &Model, text: &mut String, start: Start) -> Start {
    match (model.dialect.reasoning, start) {
        (Some(format), Start::Reasoning) => text.push_str(format.closing()),
        (Some(format), Start::Fresh) if model.dialect.is_harmony() => text.extend([format.opener(), format.closing()]),
        (_, Start::Answer) => return start,
        _ => {}
    }
    Start::Reasoned
}
