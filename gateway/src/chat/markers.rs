//! The added tokens that spell markers.

use std::collections::HashMap;

use tokenizers::Tokenizer;

pub const ANSWER_OPENER: &str = "<response>";
pub const ANSWER_CLOSER: &str = "</response>";
/// The token that MiniMax-M3 puts before each tag of a call.
pub const NAMESPACE: &str = "]<]minimax[>[";

/// A tokenizer's added tokens that are markup.
pub struct MarkerTokens(HashMap<String, u32>);

impl MarkerTokens {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let markup = added.filter(|(_, token)| spillway_grammar::is_markup(&token.content, token.special));
        Self(markup.map(|(id, token)| (token.content, id)).collect())
    }

    /// Absent if the model has to spell the marker in ordinary tokens.
    pub fn id(&self, marker: &str) -> Option<u32> {
        self.0.get(marker).copied()
    }

    /// The tokens within a marker that is a tag after [`NAMESPACE`].
    pub fn parts(&self, marker: &str) -> Vec<u32> {
        marker
            .strip_prefix(NAMESPACE)
            .into_iter()
            .flat_map(|tag| [NAMESPACE, tag])
            .filter_map(|it| self.id(it))
            .collect()
    }

    /// Whether it is a token, or has one.
    pub fn has_token(&self, marker: &str) -> bool {
        self.id(marker).is_some() || !self.parts(marker).is_empty()
    }

    pub fn at_start(&self, text: &str) -> Option<u32> {
        let found = self.0.iter().filter(|(marker, _)| text.starts_with(*marker));
        found.max_by_key(|(marker, _)| marker.len()).map(|(_, &id)| id)
    }
}
