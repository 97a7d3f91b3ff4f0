//! Follows Markdown's code spans and fences a byte at a time.
//!
//! It departs from CommonMark where models do: a fence may open in a list at any depth or at the end of a sentence, and
//! may close straight after markup. A stray backtick does not pair with one that plainly opens a span.

use super::{Quote, QuoteEnd};

const MIN_FENCE: usize = 3;
const CODE_INDENT: usize = 4;

/// Backticks or tildes in a row.
#[derive(Clone, Copy)]
struct Run {
    byte: u8,
    length: usize,
    begins_line: bool,
    follows_space: bool,
    follows_markup: bool,
}

#[derive(Clone, Default)]
struct Line {
    indent: usize,
    /// It has more than whitespace.
    has_content: bool,
    /// It has more than whitespace and the bullets of lists and block quotes.
    has_text: bool,
    is_block_quote: bool,
    is_indented_code: bool,
    /// Words have followed the run that opened a span, which therefore is no fence with its language.
    has_words: bool,
    /// A run that closes the fence if the line has nothing else.
    has_closing_run: bool,
}

#[derive(Clone, Default)]
pub struct CodeQuotes {
    open: Option<(Quote, Run)>,
    run: Option<Run>,
    line: Line,
    previous: Option<u8>,
    has_paragraph: bool,
    may_indent_code: bool,
    /// The run that opened the span stood as one that is meant to.
    is_plain: bool,
}

impl CodeQuotes {
    /// The quote that is open. Whether it will ever be closed is not yet known.
    pub fn open(&self) -> Option<Quote> {
        self.open.map(|(quote, _)| quote)
    }

    pub(super) fn is_plainly_open(&self) -> bool {
        self.open() == Some(Quote::Span) && self.is_plain
    }

    /// Whether the line is in a block quote or in indented code, which need no closing.
    pub(super) fn in_block(&self) -> bool {
        self.open() != Some(Quote::Fence) && (self.line.is_block_quote || self.line.is_indented_code)
    }

    /// The first end of a quote in the text.
    pub fn feed(&mut self, text: &str) -> Option<QuoteEnd> {
        text.bytes().fold(None, |first, byte| first.or(self.push(byte)))
    }

    /// Moves past markup, whose own text is not Markdown. It may follow a closing fence with no line break.
    pub(super) fn marker(&mut self) -> Option<QuoteEnd> {
        let end = self.end_run(b'<').or_else(|| self.close_fence());
        end.or(self.push(b'<'))
    }

    pub fn push(&mut self, byte: u8) -> Option<QuoteEnd> {
        if let Some(run) = self.run.as_mut().filter(|run| run.byte == byte) {
            run.length += 1;
            return None;
        }
        let mut end = self.end_run(byte);
        let previous = self.previous.replace(byte);
        if byte == b'\n' {
            return end.or(self.end_line());
        }
        let line = &mut self.line;
        if byte.is_ascii_whitespace() {
            line.indent += if byte == b'\t' { CODE_INDENT } else { 1 };
            return end;
        }
        if std::mem::take(&mut line.has_closing_run) {
            // Another fence opens, with its language.
            end = Some(QuoteEnd::Lapsed);
        }
        if !std::mem::replace(&mut line.has_content, true) {
            line.is_indented_code = self.may_indent_code && line.indent >= CODE_INDENT;
        }
        line.is_block_quote |= byte == b'>' && !line.has_text && previous.is_none_or(|byte| byte.is_ascii_whitespace());
        let is_escaped = previous == Some(b'\\') && self.open.is_none();
        if matches!(byte, b'`' | b'~') && !is_escaped {
            let follows_space = previous.is_none_or(|byte| byte.is_ascii_whitespace() || byte == b'(');
            let follows_markup = previous.is_some_and(|byte| b"<>]}".contains(&byte));
            self.run = Some(Run { byte, length: 1, begins_line: !line.has_text, follows_space, follows_markup });
        }
        line.has_words |= previous == Some(b' ');
        line.has_text |= !(byte.is_ascii_digit() || b">-*+.)".contains(&byte));
        end
    }

    fn end_run(&mut self, next: u8) -> Option<QuoteEnd> {
        let run = self.run.take()?;
        let is_fence = run.length >= MIN_FENCE && run.begins_line;
        let looks_opening = run.follows_space && !next.is_ascii_whitespace() && !b".,;:)".contains(&next);
        match self.open {
            Some((Quote::Fence, fence)) => {
                let stands_alone = run.begins_line || run.follows_markup && matches!(next, b'\r' | b'\n');
                self.line.has_closing_run = stands_alone && run.byte == fence.byte && run.length >= fence.length;
                None
            }
            _ if run.byte == b'~' && !is_fence => None,
            Some((_, span)) if (span.byte, span.length) == (run.byte, run.length) && !looks_opening && !is_fence => {
                self.open = None;
                Some(QuoteEnd::Closed)
            }
            Some((Quote::Span, span)) if span.length != run.length && !is_fence => None,
            earlier => {
                self.open = Some((if run.byte == b'~' { Quote::Fence } else { Quote::Span }, run));
                (self.line.has_words, self.is_plain) = (false, looks_opening && run.length == 1 || run.length == 2);
                // A fence ends a paragraph, unless it is the end of a span that began like one.
                let closes = |span: Run| is_fence && span.length == run.length && !looks_opening;
                earlier.map(|(_, span)| if closes(span) { QuoteEnd::Closed } else { QuoteEnd::Lapsed })
            }
        }
    }

    fn close_fence(&mut self) -> Option<QuoteEnd> {
        std::mem::take(&mut self.line.has_closing_run).then(|| {
            self.open = None;
            QuoteEnd::Closed
        })
    }

    fn end_line(&mut self) -> Option<QuoteEnd> {
        let end = self.close_fence();
        let line = std::mem::take(&mut self.line);
        self.has_paragraph |= line.has_content;
        self.may_indent_code = line.is_indented_code || self.has_paragraph && !line.has_content;
        match &mut self.open {
            Some((quote @ Quote::Span, run)) => {
                let is_fence = run.length >= MIN_FENCE && (run.begins_line || !line.has_words);
                *quote = if is_fence { Quote::Fence } else { Quote::WrappedSpan };
            }
            Some((Quote::WrappedSpan, _)) if !line.has_content => {
                self.open = None;
                return Some(QuoteEnd::Lapsed);
            }
            _ => {}
        }
        end
    }
}
