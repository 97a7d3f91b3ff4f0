//! Hands a call's markup to its format, and decides whether the calls in it were meant.

use std::sync::Arc;

use crate::chat::conversation::is_name;
use crate::chat::formats::{Call, CallText};
use crate::chat::{CallFormat, Tool};

#[derive(Clone)]
pub struct CallParser {
    pub format: CallFormat,
    pub tools: Arc<[Tool]>,
}

impl CallParser {
    /// The calls that the markup begins with, and the text after them. Absent unless it has exactly one reading.
    /// `has_closer` says that it ends with the closing marker.
    pub fn read<'a>(&self, markup: &'a str, has_closer: bool) -> Option<(Vec<Call>, &'a str)> {
        // A message begins with a header, whose parts come in any order.
        let after_opener = if self.format.syntax().framing.is_some() { Some(markup) } else { self.body(markup) };
        let (body, has_opener) = (after_opener.unwrap_or(markup), after_opener.is_some());
        let body = if has_closer { body.trim_end().strip_suffix(self.format.closer()?)? } else { body };
        let (calls, rest) = self.format.parse(CallText { body, has_opener, has_closer }, &self.tools)?;
        let is_meant = |call: &Call| match self.tools.iter().find(|tool| tool.name == call.name) {
            // The grammar held it to its schema only if it began as the format says.
            Some(tool) => !tool.is_constrained() || has_opener || self.format.syntax().is_opener_optional,
            // A sound call to an unknown tool is still a call, which the client can answer with an error.
            None => is_name(&call.name) && !call.is_repaired && has_opener,
        };
        // Text before a closer belongs to the call. With no marker at all, a call that prose follows may be its subject.
        let is_alone = rest.trim().trim_end_matches(';').is_empty();
        let is_whole = !calls.is_empty() && if has_closer { rest.is_empty() } else { has_opener || is_alone };
        (is_whole && calls.iter().all(is_meant)).then_some((calls, rest))
    }

    /// The calls of a text that has nothing else.
    pub fn read_all(&self, text: &str) -> Option<Vec<Call>> {
        let closer = self.format.closer()?;
        let read = |block: &str| self.body(block).and(self.read(block, block.ends_with(closer)).map(|read| read.0));
        let blocks = text.trim().split_inclusive(closer);
        let calls: Vec<_> = blocks.map(|block| read(block.trim_start())).collect::<Option<_>>()?;
        Some(calls.concat()).filter(|calls| !calls.is_empty())
    }

    fn body<'a>(&self, markup: &'a str) -> Option<&'a str> {
        self.format.openers().iter().find_map(|opener| markup.strip_prefix(opener))
    }
}
