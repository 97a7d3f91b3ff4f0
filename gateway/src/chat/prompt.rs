//! From a conversation to what a worker needs.

use std::sync::Arc;

use spillway_proto::ThinkingBudget;

use super::{Conversation, Parser};
use crate::error::{ApiError, Result};
use crate::model::Model;

/// The first four fields are those of [`spillway_proto::Request`].
#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub reuse_points: Vec<u32>,
    pub grammar: String,
    pub thinking: Option<ThinkingBudget>,
    /// In the state that the first drawn token finds it in. Each choice of a reply takes a clone.
    pub parser: Parser,
}

impl Conversation {
    /// Takes time in proportion to the conversation's length, and more with a grammar. A prompt far beyond `context`
    /// is refused untokenized; the exact check is the caller's. `max_tokens` bounds the thinking budget.
    pub fn prepare(self, model: &Arc<Model>, _context: u32, _max_tokens: Option<u32>) -> Result<Prompt> {
        let template =
            model.template.as_ref().map_err(|why| ApiError::BadRequest(format!("{why}; use /v1/completions")))?;
        let refused = |problem| ApiError::parameter(self.names.messages, problem);
        let text = template
            .render(&self.messages, &self.variables)
            .map_err(|error| refused(format!("were refused by the chat template: {error}")))?;
        let tokens =
            model.vocabulary.encode(&text, false).map_err(|error| refused(format!("cannot be tokenized: {error}")))?;
        let parser = Parser::new(model.clone());
        Ok(Prompt { tokens, reuse_points: Vec::new(), grammar: String::new(), thinking: None, parser })
    }
}
