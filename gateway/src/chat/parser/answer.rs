//! The answer: prose, and the calls in it. A call in a quote waits until that is known to be closed,
//! which makes it an example, or known not to be. So does one in mid-sentence, until its line is known to end with it.

use std::mem::take;

use spillway_grammar::{Quote, QuoteEnd, Quotes};

use super::calls::CallParser;
use super::lexer::Lexeme;
use super::markup::Markup;
use super::{Parser, State};
use crate::chat::formats::{Call, Scanner};

/// More than the longest name and the markup around it.
const MAX_HEAD_BYTES: usize = 512;

/// How often the rest of a reply is read again after a value that never ended. It keeps the time linear.
const MAX_REREADS: usize = 32;

/// Markup that may become a call.
#[derive(Clone, Default)]
pub struct OpenCall {
    markup: Markup,
    has_opener: bool,
    /// The beginning without its whitespace, until it is known to be that of a call.
    head: Option<String>,
    scanner: Box<dyn Scanner>,
    /// After a closer in a value's own quote. The call ends there unless the quote is closed next.
    doubtful_end: Option<usize>,
}

impl OpenCall {
    /// Whether a marker here is only part of an argument.
    pub fn in_value(&self) -> bool {
        self.scanner.in_value()
    }

    /// False if this cannot be a call, and then the lexeme is not taken.
    fn push(&mut self, lexeme: &Lexeme, reader: &CallParser) -> bool {
        let text = lexeme.as_str();
        for letter in text.chars().filter(|letter| !letter.is_whitespace()) {
            let Some(head) = &mut self.head else { break };
            head.push(letter);
            match reader.format.can_begin(head, self.has_opener, &reader.tools) {
                Some(true) => self.head = None,
                None if head.len() < MAX_HEAD_BYTES => {}
                _ => return false,
            }
        }
        self.scanner.feed(text);
        // Only the closing marker makes a call of JSON that had no opening one.
        if !self.has_opener && reader.format.closer().is_some() && self.scanner.has_overrun() {
            return false;
        }
        self.markup.push(lexeme);
        true
    }

    /// Where a call whose value never ended did end, if more follows: at a closer that no opener came before, or else,
    /// if it was only a fragment in the prose, at the next opener that is not quoted.
    fn end(&self, reader: &CallParser, mut quotes: Quotes) -> Option<usize> {
        let (text, closer) = (&self.markup.text, reader.format.closer());
        let is_opener = |marker| reader.format.openers().contains(&marker);
        let later = || self.markup.markers.iter().copied().filter(|&(at, _)| at > 0);
        if let Some((at, marker)) = later().find(|&(_, marker)| is_opener(marker) || Some(marker) == closer)
            && Some(marker) == closer
        {
            let next = later().find(|&(next, marker)| next > at && marker != "{");
            return next.is_none_or(|(_, next)| is_opener(next)).then_some(at + marker.len());
        }
        quotes.marker();
        if quotes.open().is_none() && (self.has_opener || self.scanner.has_markup()) {
            return None;
        }
        let mut done = 0;
        later().filter(|&(_, marker)| is_opener(marker)).map(|(at, _)| at).find(|&at| {
            quotes.feed(&text[std::mem::replace(&mut done, at)..at]);
            quotes.marker();
            quotes.open().is_none()
        })
    }
}

/// A stretch of the answer from a call on, while that may be an example.
#[derive(Clone)]
pub struct Undecided {
    text: String,
    /// What the text is if it is meant. Empty for prose.
    calls: Vec<Call>,
}

/// Where the prose stands.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sentence {
    #[default]
    Ended,
    Unfinished,
    /// The calls that wait are examples if it goes on after them.
    AroundCalls,
}

impl Sentence {
    fn after(self, text: &str) -> Self {
        match text.trim_end_matches([' ', '\t']).chars().next_back() {
            Some(last) if last.is_alphanumeric() || ",(*_".contains(last) => Self::Unfinished,
            Some(_) => Self::Ended,
            None => self,
        }
    }
}

impl Parser {
    pub(super) fn prose(&mut self, text: &str) {
        let mut letters = text.chars();
        while let Some(last) = self.undecided.last_mut()
            && let Some(letter) = letters.next()
        {
            if last.calls.is_empty() {
                last.text.push(letter);
            } else {
                self.undecided.push(Undecided { text: letter.into(), calls: Vec::new() });
            }
            // A fence may have been left open by mistake only if calls are all that is left of the reply.
            if self.quotes.open() == Some(Quote::Fence) && !letter.is_whitespace() {
                self.decide(Some(QuoteEnd::Closed));
            }
            if self.sentence == Sentence::AroundCalls && !matches!(letter, ' ' | '\t') {
                self.decide(Some(if letter.is_whitespace() { QuoteEnd::Lapsed } else { QuoteEnd::Closed }));
            }
            let end = self.quotes.feed(letter.encode_utf8(&mut [0; 4]));
            self.decide(end);
        }
        self.sentence = self.sentence.after(text);
        self.quotes.feed(letters.as_str());
        self.deltas.text(letters.as_str());
    }

    fn decide(&mut self, end: Option<QuoteEnd>) {
        let Some(end) = end else { return };
        if self.sentence == Sentence::AroundCalls {
            self.sentence = Sentence::Ended;
        }
        for Undecided { text, calls } in take(&mut self.undecided) {
            if end == QuoteEnd::Lapsed && !calls.is_empty() {
                self.deltas.calls(calls);
            } else {
                self.deltas.text(&text);
            }
        }
    }

    /// Takes a lexeme of an answer that is not made of messages.
    pub(super) fn answer(&mut self, lexeme: Lexeme) {
        let Some(format) = self.calls.as_ref().map(|reader| reader.format) else { return self.prose(lexeme.as_str()) };
        if let Some(end) = self.call.doubtful_end.take_if(|_| !lexeme.as_str().trim().is_empty())
            && !lexeme.as_str().trim_start().starts_with(['`', '~'])
        {
            let gap = self.call.markup.text.split_off(end);
            self.settle_call(true);
            self.prose(&gap);
        }
        let marker = lexeme.marker().filter(|_| !self.call.in_value());
        let opens = marker.is_some_and(|marker| format.openers().contains(&marker));
        match self.state {
            State::Call if opens => {
                self.settle_call(true);
                self.answer(lexeme);
            }
            State::Call if marker.is_some() && marker == format.closer() => {
                self.call.markup.push(&lexeme);
                if self.call.scanner.ends_in_quote() {
                    self.call.doubtful_end = Some(self.call.markup.text.len());
                } else {
                    self.settle_call(true);
                }
            }
            State::Call => self.continue_call(lexeme),
            _ if opens => {
                self.begin_call(true);
                self.call.markup.push(&lexeme);
            }
            _ if self.is_free && marker.is_some_and(|marker| format.syntax().body_openers.contains(&marker)) => {
                self.begin_call(false);
                self.continue_call(lexeme);
            }
            _ => self.prose(lexeme.as_str()),
        }
    }

    pub(super) fn begin_call(&mut self, has_opener: bool) {
        let scanner = self.calls.as_ref().map(|reader| reader.format.scanner()).unwrap_or_default();
        self.call = OpenCall { has_opener, scanner, head: Some(String::new()), ..OpenCall::default() };
        self.state = State::Call;
    }

    pub(super) fn continue_call(&mut self, lexeme: Lexeme) {
        if !self.calls.as_ref().is_some_and(|reader| self.call.push(&lexeme, reader)) {
            let call = take(&mut self.call);
            self.state = State::Text;
            self.prose(&call.markup.text);
            self.answer(lexeme);
        }
    }

    /// `is_whole` says that the model itself ended the call, whether or not it closed it.
    pub(super) fn settle_call(&mut self, is_whole: bool) {
        let markup = take(&mut self.call).markup;
        self.state = State::Text;
        let reader = self.calls.as_ref().filter(|reader| is_whole || reader.format.closer().is_none());
        let read = reader.and_then(|reader| {
            reader.read(&markup.text, reader.format.closer().is_some_and(|closer| markup.ends_with_marker(closer)))
        });
        let Some((calls, rest)) = read else { return self.prose(&markup.text) };
        let end = self.quotes.marker();
        self.decide(end);
        let text = markup.text[..markup.text.len() - rest.len()].into();
        self.undecided.push(Undecided { text, calls });
        if self.quotes.in_block() {
            self.decide(Some(QuoteEnd::Closed));
        } else if self.quotes.open().is_none() {
            match self.sentence {
                Sentence::Ended => self.decide(Some(QuoteEnd::Lapsed)),
                _ => self.sentence = Sentence::AroundCalls,
            }
        }
        self.prose(rest);
    }

    pub(super) fn finish_answer(&mut self) {
        let mut rereads = 0..MAX_REREADS;
        while self.state == State::Call && !self.is_done() {
            let reader = self.calls.as_ref().filter(|_| self.stopped && self.framing.is_none() && self.call.in_value());
            let end = reader.and_then(|reader| self.call.end(reader, self.quotes.clone()));
            let rest = rereads.next().and(end).map(|end| self.call.markup.split_off(end)).unwrap_or_default();
            // A message's closer leaves it open until the next marker.
            let closer =
                self.calls.as_ref().and_then(|reader| reader.format.closer()).filter(|_| self.framing.is_some());
            let is_closed = closer.is_some_and(|closer| self.call.markup.ends_with_marker(closer));
            self.settle_call(self.stopped || is_closed || self.call.doubtful_end.is_some());
            for lexeme in rest {
                self.take(lexeme);
            }
        }
        if self.sentence == Sentence::AroundCalls {
            self.decide(Some(QuoteEnd::Lapsed));
        }
        // A reply that was cut short might have gone on to close its quote.
        let is_quoted = !self.stopped || self.quotes.push(b'\n') == Some(QuoteEnd::Closed);
        self.decide(Some(if is_quoted { QuoteEnd::Closed } else { QuoteEnd::Lapsed }));
    }
}
