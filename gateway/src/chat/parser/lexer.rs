//! Turns tokens into text and markers.

use std::sync::Arc;

use crate::chat::Model;
use crate::tokenizer::Detokenizer;

pub enum Lexeme {
    Text(String),
    Marker(&'static str),
}

impl Lexeme {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Marker(marker) => marker,
        }
    }

    pub fn marker(&self) -> Option<&'static str> {
        match self {
            Self::Text(_) => None,
            Self::Marker(marker) => Some(marker),
        }
    }
}

/// A marker that is a token is known by its id alone, so the same letters in ordinary tokens stay text.
#[derive(Clone)]
pub struct Lexer {
    model: Arc<Model>,
    tokens: Vec<(u32, &'static str)>,
    spelled: Vec<&'static str>,
    /// The tokens within spelled markers, which are text even if they are special.
    parts: Vec<u32>,
    detokenizer: Detokenizer,
    /// Text that may be the start of a spelled marker.
    held: String,
}

impl Lexer {
    pub fn new(model: Arc<Model>, markers: Vec<&'static str>, opens: bool) -> Self {
        Self {
            tokens: markers.iter().filter_map(|&marker| Some((model.markers.id(marker)?, marker))).collect(),
            parts: markers.iter().flat_map(|marker| model.markers.parts(marker)).collect(),
            spelled: markers.into_iter().filter(|marker| model.markers.id(marker).is_none()).collect(),
            model,
            detokenizer: Detokenizer::new(opens),
            held: String::new(),
        }
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.model.stop_token_ids.contains(&id)
    }

    pub fn push(&mut self, id: u32) -> Vec<Lexeme> {
        if let Some(&(_, marker)) = self.tokens.iter().find(|token| token.0 == id) {
            return self.flush().into_iter().chain([Lexeme::Marker(marker)]).collect();
        }
        if self.is_stop(id) || self.model.vocabulary.is_special(id) && !self.parts.contains(&id) {
            return Vec::new();
        }
        self.held += &self.detokenizer.push(&self.model.vocabulary, id);
        let mut lexemes = Vec::new();
        while let Some((at, marker)) =
            self.spelled.iter().filter_map(|&marker| Some((self.held.find(marker)?, marker))).min()
        {
            lexemes.extend(self.release(at));
            lexemes.push(Lexeme::Marker(marker));
            self.held.drain(..marker.len());
        }
        let begun = |marker: &&str| {
            marker.char_indices().rev().map(|(at, _)| at).find(|&at| self.held.ends_with(&marker[..at]))
        };
        let undecided = self.spelled.iter().filter_map(begun).max().unwrap_or(0);
        lexemes.extend(self.release(self.held.len() - undecided));
        lexemes
    }

    pub fn flush(&mut self) -> Option<Lexeme> {
        self.held += &self.detokenizer.flush();
        self.release(self.held.len())
    }

    fn release(&mut self, length: usize) -> Option<Lexeme> {
        (length > 0).then(|| Lexeme::Text(self.held.drain(..length).collect()))
    }
}
