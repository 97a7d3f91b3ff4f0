//! Each token's meaning as bytes.

use llguidance::toktrie::TokTrie;
use serde_json::Value;

/// The bytes of every id below `vocab_size`. An id that the tokenizer lacks has none.
pub fn bytes(tokenizer_json: &[u8], vocab_size: usize) -> Result<Vec<Vec<u8>>, String> {
    let tokenizer: Value = serde_json::from_slice(tokenizer_json).map_err(|error| error.to_string())?;
    let mut words = llguidance::token_bytes_from_tokenizer_json(&tokenizer).map_err(|error| error.to_string())?;
    words.resize(vocab_size, Vec::new());
    Ok(words)
}

/// A token that no text can match.
pub fn marker(name: &str) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat()
}
