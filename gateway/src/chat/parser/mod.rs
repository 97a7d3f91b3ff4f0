//! Splits drawn tokens into reasoning, text and tool calls as they arrive.
//!
//! A call is held until it is whole, because one that turns out malformed or cut short has to come back as text.

mod answer;
mod arguments;
mod calls;
mod harmony;
mod json;
mod lexer;
mod markup;
mod outbox;
mod reasoning;
mod tags;
mod wrapper;

use std::mem::take;
use std::sync::Arc;

use spillway_grammar::Quotes;

use self::answer::{OpenCall, Undecided};
use self::calls::Reader;
use self::lexer::{Lexer, Unit};
use self::outbox::Outbox;
use self::reasoning::Reasoning;
use self::wrapper::Wrapper;
use super::marks::{ARGUMENTS, CALL_ID};
use super::prompt::Start;
use super::{CallFormat, Conversation, Output, ReasoningFormat, ToolChoice};
use crate::model::Model;

/// A stretch of a reply. No string in it is empty.
#[derive(Debug, Clone, PartialEq)]
pub enum Piece {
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
    /// In the header of a Harmony message.
    Header,
}

#[derive(Clone)]
pub struct Parser {
    lexer: Lexer,
    is_harmony: bool,
    /// The formats that are parsed. Other markup is text.
    reasoning: Option<ReasoningFormat>,
    calls: Option<Reader>,
    /// The answer is not JSON that a grammar asked for, so it may hold a call with no mark.
    is_free: bool,
    /// A grammar says what follows the reasoning.
    is_constrained: bool,
    state: State,
    /// Opening whitespace, a Harmony header, or reasoning that may turn out to be calls.
    held: String,
    thought: Reasoning,
    call: OpenCall,
    quotes: Quotes,
    undecided: Vec<Undecided>,
    example: harmony::Example,
    outbox: Outbox,
    /// The last token was a stop token, so what is unclosed was not cut short.
    stopped: bool,
    /// The tokens that may come before the worker closes the reasoning.
    budget: Option<u32>,
    reasoning_tokens: usize,
    header_tokens: usize,
}

impl Parser {
    pub(super) fn new(model: Arc<Model>, conversation: Conversation, start: Start) -> Self {
        let dialect = &model.dialect;
        let is_harmony = dialect.is_harmony();
        let format = conversation.call_format(&model);
        let mut marks = Vec::new();
        if is_harmony {
            marks.extend(harmony::MARKS);
        } else {
            marks.extend(dialect.reasoning.iter().flat_map(|format| [format.opener(), format.closer()]));
            // Without tools, only a mark that is a special token needs finding, lest it vanish.
            let of_calls =
                dialect.calls.iter().flat_map(|format| format.openers().iter().copied().chain(format.closer()));
            marks.extend(of_calls.filter(|mark| format.is_some() || model.marks.id(mark).is_some()));
            marks.extend([ARGUMENTS, CALL_ID].iter().filter(|mark| model.marks.id(mark).is_some()));
            if format.and_then(CallFormat::closer).is_some() {
                marks.extend(tags::TAGS.into_iter().chain(answer::BODY_OPENERS));
            }
        }
        let reasoning = dialect.reasoning.filter(|_| dialect.parses_reasoning());
        let is_free = conversation.output == Output::Text || conversation.tool_choice != ToolChoice::Auto;
        let is_constrained = conversation.output != Output::Text || conversation.tool_choice.is_forced();
        let state = match start {
            Start::Reasoning if reasoning.is_some() => State::Reasoning,
            Start::Reasoning | Start::Answer => State::Text,
            _ if is_harmony => State::Header,
            _ => State::Opening,
        };
        let continues = conversation.continue_final_message;
        let trims_reasoning = reasoning == Some(ReasoningFormat::Think);
        let thinks = conversation.variables.get("enable_thinking").is_some_and(|switch| *switch == true);
        let wrapper = Wrapper::new(dialect.wraps_answer && thinks && reasoning.is_some() && start != Start::Answer);
        let several_calls = conversation.parallel_tool_calls != Some(false);
        Self {
            outbox: Outbox::new(format, several_calls, trims_reasoning, continues, wrapper),
            calls: format.map(|format| Reader { format, tools: conversation.tools.into() }),
            lexer: Lexer::new(model, marks, !continues),
            is_harmony,
            reasoning,
            is_free,
            is_constrained,
            state,
            held: String::new(),
            thought: Reasoning::new(is_constrained),
            call: OpenCall::default(),
            quotes: Quotes::default(),
            undecided: Vec::new(),
            example: harmony::Example::default(),
            budget: conversation.thinking_budget,
            stopped: false,
            reasoning_tokens: 0,
            header_tokens: 0,
        }
    }

    /// Takes every drawn token, special and stop tokens too, and does the detokenizing.
    pub fn push(&mut self, id: u32) -> Vec<Piece> {
        self.stopped = self.lexer.is_stop(id);
        let was_reasoning = self.in_reasoning();
        self.lexer.push(id).into_iter().for_each(|unit| self.take(unit));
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
        self.outbox.drain()
    }

    /// What was held back, when no token will follow.
    pub fn finish(&mut self) -> Vec<Piece> {
        if let Some(unit) = self.lexer.flush() {
            self.take(unit);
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
        self.outbox.flush();
        self.outbox.drain()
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
        self.outbox.is_full()
    }

    fn take(&mut self, unit: Unit) {
        match self.state {
            _ if self.is_done() => {}
            _ if self.is_harmony => self.harmony(unit),
            State::Opening => self.opening(unit),
            State::Reasoning => self.reason(unit),
            _ => self.answer(unit),
        }
    }

    fn opening(&mut self, unit: Unit) {
        // These formats take JSON for a call with no mark only at the start.
        let reader = self.calls.as_ref().filter(|reader| self.is_free && reader.format.closer().is_none());
        let may_be_bare_call = reader.is_some() && unit.mark().is_none();
        if unit.as_str().trim().is_empty() && (self.reasoning.is_some() || may_be_bare_call) {
            self.held += unit.as_str();
        } else if self.reasoning.is_some_and(|format| unit.mark() == Some(format.opener())) {
            self.held.clear();
            self.state = State::Reasoning;
        } else if may_be_bare_call {
            let text = take(&mut self.held) + unit.as_str();
            self.begin_call(false);
            self.continue_call(Unit::Text(text));
        } else {
            self.release();
            self.answer(unit);
        }
    }

    /// What was held is text after all.
    fn release(&mut self) {
        let held = take(&mut self.held);
        self.prose(&held);
        self.state = State::Text;
    }
}
