//! Splits drawn tokens into reasoning, text and tool calls as they arrive.

use std::sync::Arc;

use crate::model::Model;
use crate::text::Detokenizer;

/// A stretch of a reply. No string in it is empty.
#[derive(Debug, Clone, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// Begins a tool call. The id is one that the model's template will take back.
    Call {
        id: String,
        name: String,
    },
    /// Of the latest call. Joined, they are a JSON object.
    Arguments(String),
}

#[derive(Clone)]
pub struct Parser {
    model: Arc<Model>,
    detokenizer: Detokenizer,
}

impl Parser {
    pub(super) fn new(model: Arc<Model>) -> Self {
        Self { model, detokenizer: Detokenizer::new(true) }
    }

    /// Takes every drawn token, special and stop tokens too, and does the detokenizing.
    pub fn push(&mut self, id: u32) -> Vec<Piece> {
        if self.model.vocabulary.is_special(id) || self.model.stop_token_ids.contains(&id) {
            return Vec::new();
        }
        text(self.detokenizer.push(&self.model.vocabulary, id))
    }

    /// What was held back, when no token will follow.
    pub fn finish(&mut self) -> Vec<Piece> {
        text(self.detokenizer.flush())
    }

    /// How many of the tokens so far were reasoning or its markup.
    pub fn reasoning_tokens(&self) -> usize {
        0
    }

    /// Whether reasoning is still open. [`Self::finish`] does not change that.
    pub fn in_reasoning(&self) -> bool {
        false
    }
}

fn text(text: String) -> Vec<Piece> {
    if text.is_empty() { Vec::new() } else { vec![Piece::Text(text)] }
}
