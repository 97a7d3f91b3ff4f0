//! Reasoning between two markers. What follows a closer that may be quoted is held until that is known.

use std::mem::take;

use spillway_grammar::{BlockState, ReasoningBlock};

use super::lexer::Lexeme;
use super::markup::Markup;
use super::{Parser, State};

#[derive(Clone)]
pub struct Reasoning {
    block: ReasoningBlock,
    /// All since the first closer that may yet prove to be the end.
    held: Markup,
    latest: Closer,
    /// The first closer in a fence. What seemed to close that fence may have opened one in the answer, so this is the
    /// end after all if the model stops with no other.
    fenced: Option<Closer>,
    /// An opener of calls has come, and since then only whitespace.
    awaits_body: bool,
}

#[derive(Clone, Copy, Default)]
struct Closer {
    /// In the text that is held.
    offset: usize,
    /// Up to and with this closer.
    reasoning_tokens: usize,
}

impl Reasoning {
    pub fn new(is_constrained: bool, begun: &str) -> Self {
        let mut block = ReasoningBlock::new(is_constrained);
        block.text(begun.as_bytes());
        Self { block, held: Markup::default(), latest: Closer::default(), fenced: None, awaits_body: false }
    }
}

impl Parser {
    pub(super) fn reason(&mut self, lexeme: Lexeme) {
        let thought = &mut self.thought;
        let mut is_forced = false;
        if self.reasoning.is_none_or(|format| lexeme.marker() != Some(format.closer())) {
            thought.block.text(lexeme.as_str().as_bytes());
        } else if thought.block.closer() {
            thought.latest = Closer { offset: thought.held.text.len(), reasoning_tokens: self.reasoning_tokens + 1 };
            is_forced = self.budget == Some(0) && !self.is_constrained;
        }
        thought.held.push(&lexeme);
        match thought.block.state() {
            state if is_forced || state == BlockState::Closed => self.close_reasoning(self.thought.latest),
            BlockState::InFence => thought.fenced = thought.fenced.or(Some(thought.latest)),
            BlockState::Open if thought.fenced.is_none() => self.release_reasoning(),
            _ => {}
        }
    }

    fn release_reasoning(&mut self) {
        for lexeme in self.thought.held.split_off(0) {
            self.think(&lexeme);
        }
    }

    /// Holds what begins like a call, for [`Self::finish_reasoning`].
    fn think(&mut self, lexeme: &Lexeme) {
        let text = lexeme.as_str();
        let format = self.calls.as_ref().map(|reader| reader.format).filter(|format| format.closer().is_some());
        if self.thought.awaits_body && !text.trim().is_empty() {
            self.thought.awaits_body = false;
            let openers = format.map_or(&[][..], |format| format.syntax().body_openers);
            if !openers.is_empty() && !lexeme.marker().is_some_and(|marker| openers.contains(&marker)) {
                self.deltas.reasoning(&take(&mut self.held));
            }
        }
        if self.held.is_empty() {
            if format.is_none_or(|format| lexeme.marker() != Some(format.openers()[0])) {
                return self.deltas.reasoning(text);
            }
            self.thought.awaits_body = true;
        }
        self.held += text;
    }

    fn close_reasoning(&mut self, closer: Closer) {
        let answer = self.thought.held.split_off(closer.offset);
        self.release_reasoning();
        self.deltas.reasoning(&take(&mut self.held));
        self.deltas.close_reasoning();
        self.reasoning_tokens = closer.reasoning_tokens;
        (self.state, self.reasoning) = (State::Opening, None);
        for lexeme in answer.into_iter().skip(1) {
            self.take(lexeme);
        }
    }

    pub(super) fn finish_reasoning(&mut self) {
        // The line break ends a run of backticks, and then the line.
        self.thought.block.text(b"\n");
        let fenced = self.thought.fenced.filter(|_| self.stopped);
        let closer = if self.thought.block.state() == BlockState::Open { fenced } else { Some(self.thought.latest) };
        if let Some(closer) = closer {
            return self.close_reasoning(closer);
        }
        self.release_reasoning();
        // Models sometimes call a tool and stop with their reasoning still open. Anywhere else in it, a call is only
        // being thought about.
        let held = take(&mut self.held);
        match self.calls.as_ref().filter(|_| self.stopped).and_then(|calls| calls.read_all(&held)) {
            Some(calls) => {
                self.deltas.close_reasoning();
                self.deltas.calls(calls);
                self.state = State::Text;
            }
            None => self.deltas.reasoning(&held),
        }
    }
}
