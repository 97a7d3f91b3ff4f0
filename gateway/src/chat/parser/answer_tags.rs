//! Takes off the tags that Granite 3.3 puts around its answer when it reasons.

use std::mem::take;

use crate::chat::markers::{ANSWER_CLOSER, ANSWER_OPENER};

/// Only a tag that begins the answer is markup, and then one that ends it.
#[derive(Clone, Default)]
pub struct AnswerTags {
    is_expected: bool,
    is_open: bool,
    /// Text that may turn out to be either tag.
    held: String,
}

impl AnswerTags {
    pub fn new(is_expected: bool) -> Self {
        Self { is_expected, ..Self::default() }
    }

    /// Whether text has to go through [`Self::push`].
    pub fn is_active(&self) -> bool {
        self.is_expected || self.is_open
    }

    /// Gives what is now known to be the answer's.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        if self.is_expected {
            let begun = self.held.trim_start();
            match begun.strip_prefix(ANSWER_OPENER) {
                Some(rest) => (self.held, self.is_open) = (rest.into(), true),
                None if ANSWER_OPENER.starts_with(begun) => return String::new(),
                None => {}
            }
            self.is_expected = false;
        }
        let may_close = |rest: &str| ANSWER_CLOSER.starts_with(rest) || rest.trim_end() == ANSWER_CLOSER;
        let undecided = self.held.rfind('<').filter(|&at| self.is_open && may_close(&self.held[at..]));
        self.held.drain(..undecided.unwrap_or(self.held.len())).collect()
    }

    /// What was held back, when a call or nothing follows.
    pub fn flush(&mut self) -> String {
        Some(take(&mut self.held)).filter(|held| held.trim_end() != ANSWER_CLOSER).unwrap_or_default()
    }
}
