//! Mistral's Tekken tokenizers.
//!
//! Some were converted to `tokenizer.json` with another family's pattern, which cuts `iPhone` or `don't` otherwise than
//! in training. They are known by their vocabulary, as `config.json` says nothing reliable of a tokenizer: Qwen's has
//! a pattern much like the wrong one, and for Qwen it is right.

mod native;
mod template;

use serde_json::Value;

pub use self::native::{FILE, NAMED, read};
use crate::gguf::PreTokenizer;

const PATTERN: &str = "/pretokenizers/0/pattern/Regex";
/// Every version of Tekken has these ids. So have Mistral's older tokenizers, which are a quarter of its size.
const MARKER_TOKENS: [(&str, u64); 2] = [("[INST]", 3), ("[/INST]", 4)];
const MIN_TOKENS: u32 = 100_000;

pub fn is_tekken(largest_id: u32, id_of: impl Fn(&str) -> Option<u64>) -> bool {
    largest_id >= MIN_TOKENS && MARKER_TOKENS.iter().all(|&(text, id)| id_of(text) == Some(id))
}

/// The text of a Tekken `tokenizer.json` with the right pattern, if it has another.
pub fn corrected(text: &str) -> Option<String> {
    let right = PreTokenizer::Tekken.pre_tokenizer().pointer_mut(PATTERN)?.take();
    let mut tokenizer: Value = serde_json::from_str(text).ok()?;
    let wrong = tokenizer.get_mut("pre_tokenizer")?.pointer_mut(PATTERN).filter(|pattern| **pattern != right)?;
    *wrong = right;
    Some(tokenizer.to_string())
}
