//! Splits generated tokens into reasoning, text and tool calls as they arrive.
//!
//! A call is held until it is whole, because one that turns out malformed or cut short has to come back as text.

mod answer;
mod answer_tags;
mod calls;
mod deltas;
mod lexer;
mod markup;
mod messages;
mod reasoning;

use std::mem::take;
use std::sync::Arc;

use spillway_grammar::Quotes;

use self::answer::{OpenCall, Undecided};
use self::answer_tags::AnswerTags;
use self::calls::CallParser;
use self::deltas::DeltaBuffer;
use self::lexer::{Lexeme, Lexer};
use self::reasoning::Reasoning;
use super::conversation::Start;
use super::framing::Framing;
use super::{CallFormat, Conversation, Output, ReasoningFormat, ToolChoice};
use crate::chat::Model;

/// A stretch of a reply. No string in it is empty.
#[derive(Debug, Clone, PartialEq)]
pub enum Delta {
    Reasoning(String),
    Text(String),
    /// Begins a tool call. The id is one that the model's template will take back.
    Call {
        id: String,
        name: String,
    },
    /// Of the latest call. Joined, they are a JSON object.
    Arguments(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    /// Nothing but whitespace has come, or has followed the reasoning.
    Opening,
    Reasoning,
    Text,
    Call,
    /// In the header of a message.
    Header,
}

#[derive(Clone)]
pub struct Parser {
    lexer: Lexer,
    framing: Option<Framing>,
    /// The formats that are parsed. Other markup is text.
    reasoning: Option<ReasoningFormat>,
    calls: Option<CallParser>,
    /// The answer is not JSON that a grammar asked for, so it may hold a call with no marker.
    is_free: bool,
    /// A grammar says what follows the reasoning.
    is_constrained: bool,
    state: State,
    /// Opening whitespace, a message's header, or reasoning that may turn out to be calls.
    held: String,
    thought: Reasoning,
    call: OpenCall,
    quotes: Quotes,
    undecided: Vec<Undecided>,
    sentence: answer::Sentence,
    example: messages::Example,
    deltas: DeltaBuffer,
    /// The last token was a stop token, so what is unclosed was not cut short.
    stopped: bool,
    /// The tokens that may come before the worker closes the reasoning.
    budget: Option<u32>,
    reasoning_tokens: usize,
    header_tokens: usize,
}

impl Parser {
    /// `begun` is the part of the reasoning or the answer that the prompt has, whose quotes may still be open.
    pub(super) fn new(model: Arc<Model>, conversation: Conversation, start: Start, begun: &str) -> Self {
        let caps = &model.caps;
        let framing = caps.framing();
        let format = conversation.call_format(&model);
        let of_reasoning = || caps.reasoning.iter().flat_map(|format| [format.opener(), format.closer()]).collect();
        let mut markers = framing.map_or_else(of_reasoning, Framing::markers);
        // Without tools, only a marker that is a special token needs finding, lest it vanish.
        if let Some(syntax) = caps.calls.map(|format| format.syntax()) {
            let of_calls =
                [syntax.openers, syntax.closer.as_slice(), syntax.inner_markers, syntax.body_openers].concat();
            markers.extend(of_calls.into_iter().filter(|marker| format.is_some() || model.markers.has_token(marker)));
        }
        let reasoning = caps.reasoning.filter(|_| caps.parses_reasoning());
        let is_free = conversation.output == Output::Text || conversation.tool_choice != ToolChoice::Auto;
        let is_constrained = conversation.output != Output::Text || conversation.tool_choice.is_forced();
        let state = match start {
            Start::Reasoning if reasoning.is_some() => State::Reasoning,
            Start::Reasoning | Start::Answer => State::Text,
            _ if framing.is_some() => State::Header,
            _ => State::Opening,
        };
        let continues = conversation.continue_final_message;
        let trims_reasoning = reasoning.is_some_and(ReasoningFormat::is_padded);
        let thinks = conversation.variables.get("enable_thinking").is_some_and(|switch| *switch == true);
        let answer_tags = AnswerTags::new(caps.wraps_answer && thinks && reasoning.is_some() && start != Start::Answer);
        let several_calls = conversation.parallel_tool_calls != Some(false);
        let mut quotes = Quotes::default();
        quotes.feed(if state == State::Text { begun } else { "" });
        Self {
            deltas: DeltaBuffer::new(format, several_calls, trims_reasoning, continues, answer_tags),
            calls: format.map(|format| CallParser { format, tools: conversation.tools.into() }),
            lexer: Lexer::new(model, markers, !continues),
            framing,
            reasoning,
            is_free,
            is_constrained,
            state,
            held: String::new(),
            thought: Reasoning::new(is_constrained, begun),
            call: OpenCall::default(),
            quotes,
            undecided: Vec::new(),
            sentence: answer::Sentence::default(),
            example: messages::Example::default(),
            budget: conversation.thinking_budget,
            stopped: false,
            reasoning_tokens: 0,
            header_tokens: 0,
        }
    }

    /// Takes every generated token, special and stop tokens too, and does the detokenizing.
    pub fn push(&mut self, id: u32) -> Vec<Delta> {
        self.stopped = self.lexer.is_stop(id);
        let was_reasoning = self.in_reasoning();
        self.lexer.push(id).into_iter().for_each(|lexeme| self.take(lexeme));
        self.header_tokens = match self.state {
            // The closer that ended the reasoning has set the count.
            _ if self.reasoning.is_none() => 0,
            State::Header if !was_reasoning => self.header_tokens + 1,
            _ if was_reasoning || self.in_reasoning() => {
                self.reasoning_tokens += self.header_tokens + usize::from(!self.stopped);
                0
            }
            _ => 0,
        };
        self.budget = self.budget.map(|left| left.saturating_sub(1));
        self.deltas.drain()
    }

    /// What was held back, when no token will follow.
    pub fn finish(&mut self) -> Vec<Delta> {
        if let Some(lexeme) = self.lexer.flush() {
            self.take(lexeme);
        }
        self.settle_end(None);
        if self.state == State::Reasoning {
            self.finish_reasoning();
        }
        match self.state {
            State::Header => self.abandon_header(),
            State::Opening => self.release(),
            _ => {}
        }
        self.finish_answer();
        self.deltas.flush();
        self.deltas.drain()
    }

    /// How many of the tokens so far were reasoning or its markup.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Whether reasoning is still open.
    pub fn in_reasoning(&self) -> bool {
        self.state == State::Reasoning
    }

    /// Whether the reply has the one call that it may have, and should end here as if it had stopped.
    pub fn is_done(&self) -> bool {
        self.deltas.is_full()
    }

    fn take(&mut self, lexeme: Lexeme) {
        match self.state {
            _ if self.is_done() => {}
            _ if let Some(framing) = self.framing => self.message(framing, lexeme),
            State::Opening => self.opening(lexeme),
            State::Reasoning => self.reason(lexeme),
            _ => self.answer(lexeme),
        }
    }

    fn opening(&mut self, lexeme: Lexeme) {
        // These formats take a call with no marker only at the start.
        let takes_bare_call = |format: CallFormat| format.closer().is_none() || format.syntax().begins_with_name;
        let reader = self.calls.as_ref().filter(|reader| self.is_free && takes_bare_call(reader.format));
        let may_be_bare_call = reader.is_some() && lexeme.marker().is_none();
        if lexeme.as_str().trim().is_empty() && (self.reasoning.is_some() || may_be_bare_call) {
            self.held += lexeme.as_str();
        } else if let Some(format) = self.reasoning.filter(|format| lexeme.marker() == Some(format.opener())) {
            self.held.clear();
            self.deltas.expect_label(format.label());
            self.state = State::Reasoning;
        } else if self.reasoning.take_if(|it| it.may_skip() && lexeme.marker() == Some(it.closer())).is_some() {
            self.held.clear();
        } else if may_be_bare_call {
            let text = take(&mut self.held) + lexeme.as_str();
            self.begin_call(false);
            self.continue_call(Lexeme::Text(text));
        } else {
            self.release();
            self.answer(lexeme);
        }
    }

    /// What was held is text after all.
    fn release(&mut self) {
        let held = take(&mut self.held);
        self.prose(&held);
        self.state = State::Text;
    }
}
