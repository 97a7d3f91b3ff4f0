//! Splits drawn tokens into reasoning, text and tool calls as they arrive.
//!
//! A call is held until it is whole, because one that turns out malformed or cut short has to come back as text.

mod calls;
mod harmony;
mod lexer;
mod outbox;
mod tags;
mod wrapper;

use std::mem::take;
use std::sync::Arc;

use self::calls::Reader;
use self::lexer::{Lexer, Unit};
use self::outbox::Outbox;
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
    /// Nothing but whitespace has come.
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
    /// A reply that begins with this is held, in case it is a call with no mark.
    bare_call: Option<char>,
    state: State,
    /// The markup that is not yet decided, marks included.
    held: String,
    outbox: Outbox,
    /// The last token was a stop token, so what is unclosed was not cut short.
    stopped: bool,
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
        }
        let reasoning = dialect.reasoning.filter(|_| dialect.parses_reasoning());
        let is_free = conversation.output == Output::Text || conversation.tool_choice != ToolChoice::Auto;
        let bare_call = match format {
            Some(CallFormat::Llama) if is_free => Some('{'),
            Some(CallFormat::Granite) if is_free => Some('['),
            _ => None,
        };
        let state = match start {
            Start::Reasoning if reasoning.is_some() => State::Reasoning,
            Start::Reasoning | Start::Answer => State::Text,
            _ if is_harmony => State::Header,
            _ if reasoning.is_some() || bare_call.is_some() => State::Opening,
            _ => State::Text,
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
            bare_call,
            state,
            held: String::new(),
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
            State::Header if !was_reasoning => self.header_tokens + 1,
            _ if was_reasoning || self.in_reasoning() => {
                self.reasoning_tokens += self.header_tokens + usize::from(!self.stopped);
                0
            }
            _ => 0,
        };
        self.outbox.drain()
    }

    /// What was held back, when no token will follow.
    pub fn finish(&mut self) -> Vec<Piece> {
        if let Some(unit) = self.lexer.flush() {
            self.take(unit);
        }
        match self.state {
            State::Reasoning => self.finish_reasoning(),
            State::Call => self.settle_call(self.stopped),
            State::Header => self.abandon_header(),
            State::Opening | State::Text => self.outbox.text(&take(&mut self.held)),
        }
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
        match unit {
            _ if self.is_done() => {}
            Unit::Text(text) => self.text(&text),
            Unit::Mark(mark) if self.is_harmony => self.harmony_mark(mark),
            Unit::Mark(mark) => self.mark(mark),
        }
    }

    fn text(&mut self, text: &str) {
        if self.state == State::Text {
            return self.outbox.text(text);
        }
        self.held += text;
        match self.state {
            State::Opening => match self.held.trim_start().chars().next() {
                None => {}
                first if first == self.bare_call => self.state = State::Call,
                _ => self.release(),
            },
            State::Reasoning if !self.calls.as_ref().is_some_and(|calls| calls.may_begin(&self.held)) => {
                self.outbox.reasoning(&take(&mut self.held));
            }
            State::Header => self.check_header(),
            _ => {}
        }
    }

    fn mark(&mut self, mark: &'static str) {
        let format = self.calls.as_ref().map(|calls| calls.format);
        let opens_call = format.is_some_and(|format| format.openers().contains(&mark));
        let closes_call = format.and_then(CallFormat::closer) == Some(mark);
        let is_quoted =
            self.state == State::Call && self.calls.as_ref().is_some_and(|calls| calls.is_in_value(&self.held));
        match self.state {
            State::Opening if self.reasoning.is_some_and(|format| format.opener() == mark) => {
                self.held.clear();
                self.state = State::Reasoning;
            }
            State::Reasoning if self.reasoning.is_some_and(|format| format.closer() == mark) => {
                self.outbox.reasoning(&take(&mut self.held));
                self.outbox.close_reasoning();
                (self.state, self.reasoning) = (State::Text, None);
            }
            State::Opening | State::Text if opens_call => {
                self.release();
                (self.state, self.held) = (State::Call, mark.into());
            }
            State::Call if opens_call && !is_quoted => {
                self.settle_call(true);
                self.take(Unit::Mark(mark));
            }
            State::Call if closes_call && !is_quoted => {
                self.held += mark;
                self.settle_call(true);
            }
            _ => self.text(mark),
        }
    }

    /// What was held is text after all.
    fn release(&mut self) {
        self.outbox.text(&take(&mut self.held));
        self.state = State::Text;
    }

    /// `is_whole` says that the model itself ended the call, whether or not it closed it.
    fn settle_call(&mut self, is_whole: bool) {
        let calls = self.calls.as_ref().filter(|calls| is_whole || calls.format.closer().is_none());
        if let Some((calls, rest)) = calls.and_then(|calls| calls.read(&self.held)) {
            self.outbox.calls(calls);
            self.held = rest.into();
        }
        self.release();
    }

    /// Models sometimes call a tool and stop with their reasoning still open. Anywhere else in it, a call is only
    /// being thought about.
    fn finish_reasoning(&mut self) {
        let held = take(&mut self.held);
        match self.calls.as_ref().filter(|_| self.stopped).and_then(|calls| calls.read_all(&held)) {
            Some(calls) => {
                self.outbox.close_reasoning();
                self.outbox.calls(calls);
                self.state = State::Text;
            }
            None => self.outbox.reasoning(&held),
        }
    }
}
