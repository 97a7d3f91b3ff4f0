//! Decides which closing marker ends a block of reasoning, for the gateway's parser and the worker's budget alike.

use crate::{Quote, QuoteEnd, Quotes};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum BlockState {
    #[default]
    Open,
    /// A closer came after an opening backtick or quotation mark. It is quoted if that is closed on the same line.
    InSpan,
    /// A closer came in a fence. It is quoted if the fence is closed.
    InFence,
    Closed,
}

#[derive(Clone, Default)]
pub struct ReasoningBlock {
    state: BlockState,
    quotes: Quotes,
    is_constrained: bool,
    /// The byte that must come next for the closer to be quoted.
    expected: Option<u8>,
}

impl ReasoningBlock {
    /// Before JSON or a forced call the grammar decides, and it takes only a closer between two backticks for quoted.
    pub fn new(is_constrained: bool) -> Self {
        Self { is_constrained, ..Self::default() }
    }

    /// Where the `closer` stands that ends the reasoning with which a finished text begins.
    pub fn end(text: &str, closer: &str) -> Option<usize> {
        let (mut block, mut done, mut latest) = (Self::default(), 0, None);
        for (at, _) in text.match_indices(closer) {
            block.text(&text.as_bytes()[done..at]);
            latest = if block.closer() { Some(at) } else { latest };
            done = at + closer.len();
        }
        block.text(&text.as_bytes()[done..]);
        block.text(b"\n");
        latest.filter(|_| block.state != BlockState::Open)
    }

    pub fn state(&self) -> BlockState {
        self.state
    }

    pub fn text(&mut self, text: &[u8]) {
        for &byte in text {
            let end = self.quotes.push(byte);
            self.settle(end, byte);
        }
    }

    /// Whether the state is now this closer's doing. If not, an earlier one is in doubt or has ended the block.
    pub fn closer(&mut self) -> bool {
        let previous = self.quotes.previous();
        let end = self.quotes.marker();
        self.settle(end, b'<');
        if self.state != BlockState::Open {
            return false;
        }
        (self.state, self.expected) = match self.quotes.open() {
            _ if self.is_constrained && previous == Some(b'`') => (BlockState::InSpan, previous),
            _ if self.is_constrained => (BlockState::Closed, None),
            Some(Quote::Span) => (BlockState::InSpan, None),
            Some(Quote::Fence) => (BlockState::InFence, None),
            _ => (BlockState::Closed, None),
        };
        true
    }

    fn settle(&mut self, end: Option<QuoteEnd>, byte: u8) {
        self.state = match (self.state, self.expected.take(), end) {
            (BlockState::Open | BlockState::Closed, ..) => return,
            (_, Some(expected), _) if expected == byte => BlockState::Open,
            (_, Some(_), _) | (_, _, Some(QuoteEnd::Lapsed)) => BlockState::Closed,
            (_, _, Some(QuoteEnd::Closed)) => BlockState::Open,
            (BlockState::InSpan, ..) if byte == b'\n' => BlockState::Closed,
            _ => return,
        };
    }
}
