//! Turns tokens into text and marks.

use std::sync::Arc;

use crate::model::Model;
use crate::text::Detokenizer;

pub enum Unit {
    Text(String),
    Mark(&'static str),
}

impl Unit {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Mark(mark) => mark,
        }
    }

    pub fn mark(&self) -> Option<&'static str> {
        match self {
            Self::Text(_) => None,
            Self::Mark(mark) => Some(mark),
        }
    }
}

/// A mark that is a token is known by its id alone, so the same letters in ordinary tokens stay text.
#[derive(Clone)]
pub struct Lexer {
    model: Arc<Model>,
    tokens: Vec<(u32, &'static str)>,
    spelled: Vec<&'static str>,
    detokenizer: Detokenizer,
    /// Text that may be the start of a spelled mark.
    held: String,
}

impl Lexer {
    pub fn new(model: Arc<Model>, marks: Vec<&'static str>, opens: bool) -> Self {
        Self {
            tokens: marks.iter().filter_map(|&mark| Some((model.marks.id(mark)?, mark))).collect(),
            spelled: marks.into_iter().filter(|mark| model.marks.id(mark).is_none()).collect(),
            model,
            detokenizer: Detokenizer::new(opens),
            held: String::new(),
        }
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.model.stop_token_ids.contains(&id)
    }

    pub fn push(&mut self, id: u32) -> Vec<Unit> {
        if let Some(&(_, mark)) = self.tokens.iter().find(|token| token.0 == id) {
            return self.flush().into_iter().chain([Unit::Mark(mark)]).collect();
        }
        if self.is_stop(id) || self.model.vocabulary.is_special(id) {
            return Vec::new();
        }
        self.held += &self.detokenizer.push(&self.model.vocabulary, id);
        let mut units = Vec::new();
        while let Some((at, mark)) = self.spelled.iter().filter_map(|&mark| Some((self.held.find(mark)?, mark))).min() {
            units.extend(self.release(at));
            units.push(Unit::Mark(mark));
            self.held.drain(..mark.len());
        }
        let begun = |mark: &&str| (1..mark.len()).rev().find(|&length| self.held.ends_with(&mark[..length]));
        let undecided = self.spelled.iter().filter_map(begun).max().unwrap_or(0);
        units.extend(self.release(self.held.len() - undecided));
        units
    }

    pub fn flush(&mut self) -> Option<Unit> {
        self.held += &self.detokenizer.flush();
        self.release(self.held.len())
    }

    fn release(&mut self, length: usize) -> Option<Unit> {
        (length > 0).then(|| Unit::Text(self.held.drain(..length).collect()))
    }
}
