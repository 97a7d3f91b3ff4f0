//! Follows the tags of a call as it arrives. Nothing in a value is escaped, so tags inside one pair like brackets.

use std::ops::Range;

use spillway_grammar::{CodeQuotes, Quote, QuoteEnd};

use super::Tags;
use crate::chat::formats::Scanner;

/// Finds functions and their parameters as the text arrives. Its ranges are of that text.
#[derive(Clone)]
pub struct TagScanner {
    tags: &'static Tags,
    length: usize,
    pub(super) functions: Vec<Function>,
    value: Option<OpenValue>,
    /// A tag or text stands where none can.
    pub(super) is_malformed: bool,
    /// No parameter's opener in mid-line is paired with a closer on a later line.
    pairs_by_line: bool,
}

#[derive(Clone)]
pub struct Function {
    /// From after the function's opener to the next tag.
    pub head: Range<usize>,
    pub parameters: Vec<Parameter>,
    pub is_closed: bool,
}

#[derive(Clone, Default)]
pub struct Parameter {
    /// From after the parameter's opener to the closing tag.
    pub range: Range<usize>,
    /// Where the value has such an opener that nothing closes or no function precedes: perhaps the next argument.
    pub suspects: Vec<usize>,
}

#[derive(Clone, Default)]
struct OpenValue {
    parameter: Parameter,
    /// The last thing was a closing tag, which ends the value if a tag or nothing follows.
    may_end: bool,
    /// The function's end has followed that.
    ends_function: bool,
    pairs_by_line: bool,
    nested: Vec<Nested>,
    has_function: bool,
    quotes: CodeQuotes,
    line_has_text: bool,
    last: u8,
    /// The latest nested opener has yet to reach its `>`.
    in_opener: bool,
}

/// A parameter's opener inside a value, yet to be closed.
#[derive(Clone, Copy)]
struct Nested {
    offset: usize,
    quote: Option<Quote>,
    /// It stands in the middle of the current line.
    is_inline: bool,
}

impl OpenValue {
    fn text(&mut self, text: &str) {
        for byte in text.bytes() {
            if self.quotes.push(byte) == Some(QuoteEnd::Closed) {
                self.forget(|nested| nested.quote.is_some());
            }
            // In XML, such a tag closes itself.
            if matches!(byte, b'>' | b'\n') && std::mem::take(&mut self.in_opener) && [self.last, byte] == *b"/>" {
                self.nested.pop();
            }
            if byte == b'\n' {
                // A tag in mid-line is only mentioned, unless a value begins on the next.
                match self.nested.last_mut() {
                    Some(nested) if self.last == b'>' && !self.pairs_by_line => nested.is_inline = false,
                    _ => self.forget(|nested| nested.is_inline),
                }
                self.line_has_text = false;
            } else if !byte.is_ascii_whitespace() {
                (self.may_end, self.ends_function) = (false, false);
                (self.line_has_text, self.last) = (true, byte);
            }
        }
    }

    fn forget(&mut self, is_mention: impl Fn(&Nested) -> bool) {
        while let Some(nested) = self.nested.pop_if(|nested| is_mention(nested)) {
            self.parameter.suspects.extend((nested.quote != Some(Quote::Span)).then_some(nested.offset));
        }
    }

    fn tag(&mut self, tags: &Tags, tag: &str, offset: usize) {
        let (is_inline, follows_backtick) = (self.line_has_text, self.line_has_text && self.last == b'`');
        self.text(tag);
        self.has_function |= tag == tags.function;
        if tag == tags.parameter {
            let quote = self.quotes.open().map(|quote| if follows_backtick { Quote::Span } else { quote });
            self.nested.push(Nested { offset, quote, is_inline });
            self.in_opener = true;
            self.parameter.suspects.extend((!self.has_function && quote != Some(Quote::Span)).then_some(offset));
        } else if tag == tags.parameter_end && self.nested.pop().is_none() {
            (self.may_end, self.parameter.range.end) = (true, offset);
        }
    }
}

impl TagScanner {
    pub fn new(tags: &'static Tags) -> Self {
        Self { tags, length: 0, functions: Vec::new(), value: None, is_malformed: false, pairs_by_line: false }
    }

    pub(super) fn of(tags: &'static Tags, body: &str, pairs_by_line: bool) -> Self {
        let (mut scanner, mut done) = (Self { pairs_by_line, ..Self::new(tags) }, 0);
        for (at, tag) in tags.among(body).chain([(body.len(), "")]) {
            scanner.feed(&body[done..at]);
            scanner.feed(tag);
            done = at + tag.len();
        }
        scanner
    }

    /// Where the parameter starts that has no closer yet.
    pub(super) fn unclosed(&self) -> Option<usize> {
        self.value.as_ref().filter(|value| !value.may_end).map(|value| value.parameter.range.start)
    }

    pub(super) fn end_value(&mut self) {
        if let (Some(value), Some(function)) = (self.value.take(), self.functions.last_mut()) {
            function.parameters.push(value.parameter);
            function.is_closed = value.ends_function;
        }
    }
}

impl Scanner for TagScanner {
    fn feed(&mut self, text: &str) {
        let (tags, offset, end) = (self.tags, self.length, self.length + text.len());
        self.length = end;
        let is_tag = tags.all().contains(&text);
        match &mut self.value {
            Some(value) if !is_tag => return value.text(text),
            Some(value) if !value.may_end || text == tags.parameter_end => return value.tag(tags, text, offset),
            Some(value) if text == tags.function_end && !value.ends_function => return value.ends_function = true,
            _ => self.end_value(),
        }
        match self.functions.last_mut().filter(|function| !function.is_closed) {
            _ if text == tags.function => {
                self.functions.push(Function { head: end..end, parameters: Vec::new(), is_closed: false });
            }
            Some(function) if text == tags.function_end => function.is_closed = true,
            Some(_) if text == tags.parameter => {
                let parameter = Parameter { range: end..end, suspects: Vec::new() };
                let pairs_by_line = self.pairs_by_line;
                self.value = Some(OpenValue { parameter, pairs_by_line, line_has_text: true, ..OpenValue::default() });
            }
            Some(function) if !is_tag => function.head.end = end,
            _ => self.is_malformed |= !text.trim().is_empty(),
        }
    }

    fn in_value(&self) -> bool {
        self.unclosed().is_some()
    }

    fn has_markup(&self) -> bool {
        true
    }

    fn ends_in_quote(&self) -> bool {
        self.value.as_ref().is_some_and(|value| matches!(value.quotes.open(), Some(Quote::Span | Quote::Fence)))
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}

/// The first thing in a body says whether it is made of tags or of JSON.
#[derive(Clone)]
pub struct TagsOrJson {
    pub tags: &'static Tags,
    pub chosen: Option<Box<dyn Scanner>>,
}

impl Scanner for TagsOrJson {
    fn feed(&mut self, text: &str) {
        if self.chosen.is_none() && !text.trim().is_empty() {
            let has_tags = text == self.tags.function;
            self.chosen = Some(if has_tags { Box::new(TagScanner::new(self.tags)) } else { Box::default() });
        }
        self.chosen.iter_mut().for_each(|chosen| chosen.feed(text));
    }

    fn in_value(&self) -> bool {
        self.chosen.as_ref().is_some_and(|chosen| chosen.in_value())
    }

    fn has_overrun(&self) -> bool {
        self.chosen.as_ref().is_some_and(|chosen| chosen.has_overrun())
    }

    fn has_markup(&self) -> bool {
        self.chosen.as_ref().is_some_and(|chosen| chosen.has_markup())
    }

    fn ends_in_quote(&self) -> bool {
        self.chosen.as_ref().is_some_and(|chosen| chosen.ends_in_quote())
    }

    fn boxed_clone(&self) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }
}
