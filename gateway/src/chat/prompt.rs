//! From a conversation to what a worker needs.

use std::sync::Arc;

use serde_json::Value;
use spillway_proto::{Image, ThinkingBudget};

use super::Model;
use super::conversation::Start;
use super::framing::MESSAGE;
use super::images::{self, Images};
use super::repair::Repair;
use super::{CallFormat, Conversation, Output, Parser, ToolChoice, constraint, control_tokens, history, reuse, tools};
use crate::error::{ApiError, Result};
use crate::offload::check_cancelled;
use crate::tokenizer::untokenizable;

/// Follows the text of a message that is to be continued. The space shows whether the template trims.
const CUT: &str = "SPILLWAY_CONTINUES_HERE ";

/// The first five fields are those of [`spillway_proto::Request`].
#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<Image>,
    pub reuse_points: Vec<u32>,
    pub grammar: String,
    pub thinking: Option<ThinkingBudget>,
    /// In the state that the first generated token finds it in. Each choice of a reply takes a clone.
    pub parser: Parser,
    /// What the conversation had that the model could not take as it was.
    pub notice: Option<String>,
}

impl Conversation {
    /// Takes time in proportion to the conversation's length, and more with a grammar. A prompt far beyond `context`
    /// is refused early; the exact check is the caller's. `max_tokens` bounds the thinking budget.
    pub fn prepare(mut self, model: &Arc<Model>, context: u32, max_tokens: Option<u32>) -> Result<Prompt> {
        let caps = &model.caps;
        model.chat_template()?;
        tools::check(&self, caps)?;
        // Reasoning that is not split off would spoil an answer that has to be JSON.
        if !caps.parses_reasoning() && self.output != Output::Text {
            self.thinking = Some(false);
        }
        let thinking = caps.efforts.apply(&mut self)?;
        let (messages, mut images, mut text) = self.render_history(model)?;
        let mut start = self.start(model, &text, &messages);
        if thinking == Some(false) {
            start = without_reasoning(model, &mut text, start);
        }
        let tokens = self.encode(model, &text, context)?;
        let mut reuse_points = reuse::points(model, &messages, &self.variables, &text, &tokens);
        let tokens = images::expand(tokens, &mut reuse_points, &mut images, model, self.names.messages)?;
        let grammar = constraint::grammar(&self, model, start)?;
        check_cancelled()?;
        let room = context.saturating_sub(tokens.len() as u32).min(max_tokens.unwrap_or(u32::MAX));
        let said = messages.last().filter(|_| self.continue_final_message).map_or("", history::content);
        let closer = caps.reasoning.map(|format| model.control_tokens.trust(format.closer()));
        let begun = closer.and_then(|closer| said.split_once(&closer)).map_or(said, |(_, answer)| answer);
        Ok(Prompt {
            tokens,
            images,
            reuse_points,
            grammar,
            thinking: self.budget(model, start, room)?,
            notice: self.notices.sentence(),
            parser: Parser::new(model.clone(), self, start, begun),
        })
    }

    /// The format in which the reply may call tools, if it may.
    pub(super) fn call_format(&self, model: &Model) -> Option<CallFormat> {
        model.caps.parsed_calls().filter(|_| !self.tools.is_empty() && self.tool_choice != ToolChoice::None)
    }

    /// Takes the messages out. Returns them as the template got them, their images, and its text, with control tokens marked.
    fn render_history(&mut self, model: &Model) -> Result<(Vec<Value>, Vec<Image>, String)> {
        let mut given = std::mem::take(&mut self.messages);
        history::tidy(&mut given, self.names.messages, &mut self.notices)?;
        let images = Images::read(std::mem::take(&mut self.images), &mut given, model, &mut self.notices)?;
        let (count, continued) = (given.len(), self.continue_final_message);
        for (message, number) in given.iter_mut().zip(1..) {
            model.control_tokens.escape_message(message);
            history::trust_reasoning(message, continued && number == count, model);
        }
        self.variables.values_mut().for_each(|value| model.control_tokens.escape(value));
        let instructions = self.offer_tools(model, &given);
        let mut attempt = |repair: Repair| {
            check_cancelled()?;
            let mut notices = self.notices.clone();
            let messages = repair.apply(given.clone(), continued, model, &mut notices);
            let mut messages = history::fit(messages, instructions.clone(), model);
            let placed = images.place(&mut messages, model);
            let text = self.render(model, &messages)?;
            self.notices = notices;
            Ok((messages, placed, text))
        };
        let is_text = |last: &Value| history::role(last) == "assistant" && last["tool_calls"].is_null();
        if continued && !given.last().is_some_and(is_text) {
            let problem = "must end with the assistant's text for that to be continued";
            return Err(ApiError::parameter(self.names.messages, problem));
        }
        attempt(Repair::Order)
            .or_else(|refusal| attempt(Repair::Fill).or_else(|_| attempt(Repair::Flatten)).map_err(|_| refusal))
    }

    /// Puts the tools among the variables or, if the template has no place for them, returns them in words.
    fn offer_tools(&mut self, model: &Model, messages: &[Value]) -> Option<String> {
        let caps = &model.caps;
        // A model that is shown tools and then kept from them stammers. Once it has used them, they stay for the sake
        // of the cached prefix.
        let hidden =
            self.tool_choice == ToolChoice::None && messages.iter().all(|message| message["tool_calls"].is_null());
        let listed = self.tools.iter().filter(|tool| !tool.found && !hidden);
        let mut definitions: Vec<_> = listed.map(|tool| tools::definition(tool, caps)).collect();
        definitions.iter_mut().for_each(|value| model.control_tokens.escape(value));
        match caps.calls.filter(|_| caps.lacks.tools) {
            _ if definitions.is_empty() => {}
            Some(_) => return Some(history::instructions(&definitions, model)),
            None => drop(self.variables.entry("tools").or_insert(definitions.into())),
        }
        None
    }

    fn render(&mut self, model: &Model, messages: &[Value]) -> Result<String> {
        let template = model.control_tokens.template(model.chat_template()?)?;
        let invalid = |problem: &str| ApiError::parameter(self.names.messages, problem);
        let refused =
            |error| invalid(&control_tokens::without_sentinels(&format!("were refused by the chat template: {error}")));
        if !self.continue_final_message {
            return template.render(messages, &self.variables).map_err(refused);
        }
        let mut messages = messages.to_vec();
        if let Some(last) = messages.last_mut() {
            last["content"] = [history::content(last), CUT].concat().into();
        }
        self.variables.insert("add_generation_prompt".into(), false.into());
        let text = template.render(&messages, &self.variables).map_err(refused)?;
        let cut =
            text.rfind(CUT.trim_end()).ok_or_else(|| invalid("end with a message that the chat template drops"))?;
        Ok(if text[cut..].starts_with(CUT) { &text[..cut] } else { text[..cut].trim_end() }.into())
    }

    fn start(&self, model: &Model, text: &str, messages: &[Value]) -> Start {
        let (format, marker) = (model.caps.reasoning, |markup: &str| model.control_tokens.trust(markup));
        if self.continue_final_message {
            let said = messages.last().map(history::content).unwrap_or_default();
            let is_open = format
                .is_some_and(|format| said.rfind(&marker(format.opener())) > said.rfind(&marker(format.closer())));
            return if is_open { Start::Reasoning } else { Start::Answer };
        }
        let (end, is_framed) = (text.trim_end(), model.caps.framing().is_some());
        match format {
            Some(format) if end.ends_with(&(marker(format.opener()) + format.label())) => Start::Reasoning,
            _ if is_framed && end.ends_with(&marker(MESSAGE)) => Start::Answer,
            Some(format) if !end.ends_with(&marker(format.closing().trim())) => Start::Fresh,
            // Every message begins alike, before reasoning and after it.
            _ if is_framed => Start::Fresh,
            _ => Start::Reasoned,
        }
    }

    fn encode(&self, model: &Model, text: &str, context: u32) -> Result<Vec<u32>> {
        let ids = model.control_tokens.encode(&model.vocabulary, text, &self.cache_scope, context);
        ids.map_err(|error| untokenizable(self.names.messages, error))
    }

    /// `room` is the most tokens that the reply can have.
    fn budget(&self, model: &Model, start: Start, room: u32) -> Result<Option<ThinkingBudget>> {
        let (Some(wanted), Some(format), Start::Fresh | Start::Reasoning) =
            (self.thinking_budget, model.caps.reasoning, start)
        else {
            return Ok(None);
        };
        let unseen = || {
            ApiError::parameter(
                self.names.thinking_budget,
                "cannot be kept: this model has no token that ends reasoning",
            )
        };
        let closer = model.markers.id(format.closer()).ok_or_else(unseen)?;
        let mut closing = format.closing().to_owned();
        if let Some(framing) = model.caps.framing().filter(|_| self.call_format(model).is_none()) {
            let [.., answer] = framing.headers();
            closing.extend([answer, MESSAGE]);
        }
        let closing = self.encode(model, &model.control_tokens.trust(&closing), u32::MAX)?;
        let opener = if start == Start::Fresh { format.opener() } else { "" };
        let latest = room.saturating_sub(closing.len() as u32);
        Ok(Some(ThinkingBudget {
            // A budget that would leave no room for an answer gives a quarter of the room to it.
            tokens: if wanted < latest { wanted } else { latest - latest.div_ceil(4) },
            opener: self.encode(model, &model.control_tokens.trust(opener), u32::MAX)?,
            closer: vec![closer],
            closing,
        }))
    }
}

/// Some templates have no switch, so the prompt itself has to close the block.
fn without_reasoning(model: &Model, text: &mut String, start: Start) -> Start {
    let marker = |markup| model.control_tokens.trust(markup);
    match (model.caps.reasoning, start) {
        (Some(format), Start::Reasoning) => text.push_str(&marker(format.closing())),
        (Some(format), Start::Fresh) if model.caps.framing().is_some() => {
            text.extend([format.opener(), format.closing()].map(marker))
        }
        (_, Start::Answer) => return start,
        _ => {}
    }
    Start::Reasoned
}
