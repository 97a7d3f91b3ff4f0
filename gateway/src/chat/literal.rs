//! Keeps a client's text from becoming special tokens, with which it could end a turn and forge the next.
//!
//! Before rendering, each such spelling is broken by noncharacters. They are taken out again once the tokenizer has
//! picked out the template's own special tokens.

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::text::Vocabulary;

const ESCAPE: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
/// Stands for an `ESCAPE` that the client wrote.
const ESCAPED: &str = "\u{fdd0}\u{fdd2}";

/// Finds the spellings of special tokens.
pub struct Specials(AhoCorasick);

impl Specials {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let spellings = added.filter(|token| token.special && !token.content.is_empty()).map(|token| token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        finder.map(Self).map_err(|error| error.to_string())
    }

    /// How many special tokens a rendered text has.
    pub fn count(&self, text: &[u8]) -> usize {
        self.0.find_iter(text).count()
    }

    /// Changes every string in the value, keys included.
    pub fn escape(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.escape_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape(item)),
            Value::Object(fields) => {
                for (mut key, mut value) in std::mem::take(fields) {
                    self.escape_text(&mut key);
                    self.escape(&mut value);
                    fields.insert(key, value);
                }
            }
            _ => {}
        }
    }

    fn escape_text(&self, text: &mut String) {
        if text.contains(ESCAPE) {
            *text = text.replace(ESCAPE, ESCAPED);
        }
        let (mut broken, mut rest) = (String::new(), text.as_str());
        while let Some(found) = self.0.find(rest) {
            let first = rest[found.start()..].chars().next().map_or(0, char::len_utf8);
            let (before, after) = rest.split_at(found.start() + first);
            broken.extend([before, BREAK]);
            rest = after;
        }
        if !broken.is_empty() {
            *text = broken + rest;
        }
    }
}

/// Tokenizes what a template made of escaped text. The template has put in whatever marks the model wants.
pub fn encode(vocabulary: &Vocabulary, text: &str) -> tokenizers::Result<Vec<u32>> {
    let mut parts = vocabulary.parts(text);
    if text.contains(ESCAPE) {
        parts.normalize(|part| part.replace(BREAK, "").and_then(|()| part.replace(ESCAPED, ESCAPE)))?;
    }
    vocabulary.encode_parts(parts)
}
