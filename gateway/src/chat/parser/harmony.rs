//! Harmony, in which a reply is a series of messages, and each one's header says what it is.

use std::mem::take;

use super::{Parser, State};
use crate::chat::marks::{ASSISTANT, CHANNEL, CONSTRAIN, END, MESSAGE, START};

pub const MARKS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];

/// More than the longest tool name needs.
const MAX_HEADER_BYTES: usize = 512;

fn word_after<'a>(header: &'a str, label: &str) -> Option<&'a str> {
    header.split_once(label)?.1.split(|c: char| c.is_whitespace() || c == '<').next()
}

pub fn recipient(header: &str) -> Option<&str> {
    word_after(header, "to=").filter(|&name| name != "assistant")
}

/// What a header has beyond the words that every one begins with.
fn particulars(header: &str) -> &str {
    if ASSISTANT.starts_with(header) { "" } else { header.strip_prefix(ASSISTANT).unwrap_or(header) }
}

impl Parser {
    pub(super) fn harmony_mark(&mut self, mark: &'static str) {
        match (self.state, mark) {
            (State::Header, MESSAGE) => self.open_message(),
            (State::Header, START | END) | (State::Reasoning | State::Text | State::Call, START | CHANNEL | END) => {
                match self.state {
                    State::Header => self.abandon_header(),
                    State::Call => self.settle_call(true),
                    _ => {}
                }
                (self.state, self.held) = (State::Header, if mark == END { "" } else { mark }.into());
            }
            _ => self.text(mark),
        }
    }

    /// A model that answers with no header is not kept waiting for one.
    pub(super) fn check_header(&mut self) {
        let begun = particulars(&self.held).trim_start();
        let is_header = ["<|", "to="].iter().any(|start| begun.starts_with(start) || start.starts_with(begun));
        if !is_header || self.held.len() > MAX_HEADER_BYTES {
            self.abandon_header();
        }
    }

    pub(super) fn abandon_header(&mut self) {
        self.held = particulars(&self.held).into();
        self.release();
    }

    fn open_message(&mut self) {
        let header = take(&mut self.held);
        let is_call = recipient(&header).is_some();
        let channel = word_after(&header, CHANNEL);
        self.state = match channel {
            _ if is_call && self.calls.is_some() => State::Call,
            Some("analysis") if !is_call && self.reasoning.is_some() => State::Reasoning,
            _ => State::Text,
        };
        let markup = [particulars(&header), MESSAGE].concat();
        if self.state == State::Call {
            self.held = markup;
            return;
        }
        self.outbox.new_message(self.in_reasoning());
        // What is not meant for the user keeps its header.
        if self.state == State::Text && (is_call || !matches!(channel, Some("final" | "commentary"))) {
            self.outbox.text(&markup);
        }
    }
}
