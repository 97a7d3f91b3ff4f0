//! Splits a [framed](Framing) reply into its messages.

use std::mem::take;

use spillway_grammar::{Quote, Quotes};

use super::lexer::Lexeme;
use super::{Parser, State};
use crate::chat::framing::{ASSISTANT, CHANNEL, Framing, MESSAGE, Purpose, START};

/// More than the longest tool name needs.
const MAX_HEADER_BYTES: usize = 512;

/// What is known of markers in the quote that is open.
#[derive(Clone, Default)]
pub struct Example {
    /// It has a header, so an end in it is that message's.
    has_header: bool,
    /// An end came last, which is meant if a header follows.
    has_end: bool,
    /// The message is the final one, which no other should follow.
    is_final: bool,
}

/// Whether a marker can begin a header.
fn is_start(marker: &str) -> bool {
    matches!(marker, START | CHANNEL)
}

/// What a header has beyond the words that every one begins with.
fn particulars(header: &str) -> &str {
    if ASSISTANT.starts_with(header) { "" } else { header.strip_prefix(ASSISTANT).unwrap_or(header) }
}

impl Parser {
    pub(super) fn message(&mut self, framing: Framing, lexeme: Lexeme) {
        self.settle_end(lexeme.marker());
        let frames = |marker| is_start(marker) || marker == framing.end();
        match (self.state, lexeme.marker()) {
            (State::Header, Some(MESSAGE)) => self.open_message(framing),
            (State::Header, Some(marker)) if marker == START || marker == framing.end() => {
                if !framing.has_only_keywords(&self.held) {
                    self.abandon_header();
                }
                self.open_header(marker);
            }
            (State::Header, _) => {
                self.held += lexeme.as_str();
                self.check_header(framing);
            }
            (State::Call, Some(marker)) if frames(marker) && !self.call.in_value() => {
                self.settle_call(true);
                self.open_header(marker);
            }
            (State::Call, _) => self.continue_call(lexeme),
            (_, Some(marker)) if frames(marker) => self.marker_in_message(marker),
            _ => self.message_text(lexeme.as_str()),
        }
    }

    fn marker_in_message(&mut self, marker: &'static str) {
        let (previous, was_open) = (self.quotes.previous(), self.quotes.is_plainly_open());
        self.example.has_header &= self.quotes.marker().is_none();
        let is_quoted = matches!(self.quotes.open(), Some(Quote::Span | Quote::Fence));
        // Where a grammar or a budget ends the reasoning, an example that was never closed must not outlast it.
        let is_forced = self.in_reasoning() && (self.is_constrained || self.budget == Some(0));
        let begins_example = self.quotes.is_plainly_open() && (self.example.is_final || !was_open);
        let is_text = match is_start(marker) {
            false => !is_forced && self.quotes.open().is_some() && self.example.has_header,
            true => self.quotes.open().is_some() || self.quotes.in_block(),
        };
        if is_text || begins_example && !is_forced {
            self.example.has_header |= is_start(marker);
            self.message_text(marker);
        } else if !is_start(marker) && (is_quoted || previous == Some(b'`')) {
            self.example.has_end = true;
        } else {
            self.open_header(marker);
        }
    }

    /// Decides on a quoted end by the marker that follows it, if one does.
    pub(super) fn settle_end(&mut self, next: Option<&str>) {
        match self.framing.filter(|_| take(&mut self.example.has_end)) {
            Some(framing) if next.is_some_and(is_start) => self.open_header(framing.end()),
            Some(framing) => self.message_text(framing.end()),
            None => {}
        }
    }

    fn message_text(&mut self, text: &str) {
        self.example.has_header &= self.quotes.feed(text).is_none();
        if self.in_reasoning() { self.deltas.reasoning(text) } else { self.deltas.text(text) }
    }

    fn open_header(&mut self, marker: &str) {
        (self.state, self.held) = (State::Header, if is_start(marker) { marker } else { "" }.into());
        (self.quotes, self.example) = (Quotes::default(), Example::default());
    }

    fn is_call(&self, framing: Framing, header: &str) -> bool {
        self.calls.as_ref().is_some_and(|reader| framing.recipient(header, &reader.tools).is_some())
    }

    /// A model that answers with no header is not kept waiting for one.
    fn check_header(&mut self, framing: Framing) {
        let begun = self.held.trim_start();
        let is_header = ["<|", "to="].iter().any(|start| begun.starts_with(start) || start.starts_with(begun));
        // Arguments may follow with no `<|message|>`.
        let start = framing.arguments_start(&self.held).filter(|&at| is_header && at <= MAX_HEADER_BYTES);
        if start.is_some_and(|at| self.is_call(framing, &self.held[..at])) {
            self.open_call("");
        } else if !is_header || self.held.len() > MAX_HEADER_BYTES {
            self.abandon_header();
        }
    }

    pub(super) fn abandon_header(&mut self) {
        self.held = particulars(&self.held).into();
        self.release();
    }

    fn open_call(&mut self, marker: &str) {
        let markup = [particulars(&take(&mut self.held)), marker].concat();
        self.begin_call(true);
        self.continue_call(Lexeme::Text(markup));
    }

    fn open_message(&mut self, framing: Framing) {
        if self.is_call(framing, &self.held) {
            return self.open_call(MESSAGE);
        }
        let header = take(&mut self.held);
        let purpose = framing.purpose(&header);
        let is_reasoning = purpose == Purpose::Reasoning && self.reasoning.is_some();
        self.state = if is_reasoning { State::Reasoning } else { State::Text };
        self.example.is_final = purpose == Purpose::Final;
        self.deltas.new_message(is_reasoning);
        // What is not meant for the user keeps its header.
        if !is_reasoning && matches!(purpose, Purpose::Reasoning | Purpose::Unknown) {
            self.deltas.text(&[particulars(&header), MESSAGE].concat());
        }
    }
}
