//! BPE over a sliding window. The library merges a word in one uninterruptible go, and a word can be megabytes long:
//! a run of spaces, or a whole text if the tokenizer splits nothing.

use tokenizers::{Model, ModelWrapper, Token};

use crate::offload::check_cancelled;

const WINDOW_BYTES: usize = 64 << 10;
/// Tokens this near to a window's end could merge with what follows, so the next window has them again.
const OVERLAP_BYTES: usize = 4 << 10;

/// The model's tokens for a word.
pub fn tokenize(model: &ModelWrapper, word: &str) -> tokenizers::Result<Vec<Token>> {
    let slides = matches!(model, ModelWrapper::BPE(bpe)
        if bpe.continuing_subword_prefix.iter().chain(&bpe.end_of_word_suffix).all(String::is_empty));
    let (mut tokens, mut start) = (Vec::new(), 0);
    let shifted = |found: Vec<Token>, by: usize| {
        found.into_iter().map(move |token| Token { offsets: (token.offsets.0 + by, token.offsets.1 + by), ..token })
    };
    while slides && word.len() - start > WINDOW_BYTES {
        check_cancelled()?;
        let window = &word[start..word.floor_char_boundary(start + WINDOW_BYTES)];
        let mut found = model.tokenize(window)?;
        // Offsets are off if the model has dropped characters that it does not know.
        let is_whole = found.last().is_some_and(|last| last.offsets.1 == window.len());
        let is_cut = |at: usize| (1..WINDOW_BYTES - OVERLAP_BYTES).contains(&at) && window.is_char_boundary(at);
        let Some(next) = found.iter().rposition(|token| is_whole && is_cut(token.offsets.0)) else { break };
        let kept = found[next].offsets.0;
        found.truncate(next);
        tokens.extend(shifted(found, start));
        start += kept;
    }
    check_cancelled()?;
    tokens.extend(shifted(model.tokenize(&word[start..])?, start));
    Ok(tokens)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokenizers::Tokenizer;

    use super::*;

    #[test]
    fn a_long_word_gets_the_tokens_that_the_library_gives_it() {
        let vocab = json!({"a": 0, "é": 1, "aa": 2, "aé": 3, "aaaa": 4, "aéa": 5, "éé": 6});
        let merges = json!([["a", "é"], ["a", "a"], ["aé", "a"], ["aa", "aa"], ["é", "é"]]);
        let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": merges}});
        let tokenizer = Tokenizer::from_bytes(file.to_string()).unwrap();
        let (model, mut random) = (tokenizer.get_model(), fastrand::Rng::with_seed(1));
        let mixed: String = (0..2 * WINDOW_BYTES).map(|_| if random.bool() { 'a' } else { 'é' }).collect();
        let run = "a".repeat(2 * WINDOW_BYTES + 3);
        for word in [mixed, format!("é{run}"), format!("?{run}")] {
            assert!(tokenize(model, &word).unwrap() == model.tokenize(&word).unwrap());
        }
    }
}
