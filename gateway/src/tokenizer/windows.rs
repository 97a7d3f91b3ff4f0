//! Tokenizes a long text in overlapping windows, which are spliced where their tokens agree.
//!
//! The library takes hundreds of bytes for each word, and cannot be interrupted. Windows bound the memory, and between
//! two of them the work can end: with its caller, or at the context's limit.

use crate::offload::check_cancelled;

const WINDOW_BYTES: usize = 64 << 10;
/// Tokens near a window's end could merge with what follows, so the next window has them again.
const OVERLAP_BYTES: usize = 2 << 10;
/// How many starts are tried for the next window. One may be out of step with a run of digits or of one letter.
const MAX_STARTS: usize = 8;

/// A token, and the bytes of the text that it stands for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub id: u32,
    pub start: usize,
    pub end: usize,
}

/// Gives `emit` the tokens that `encode` would give the whole text, some at a time.
pub fn encode_in_windows(
    text: &str,
    encode: impl Fn(&str) -> tokenizers::Result<Vec<Span>>,
    mut emit: impl FnMut(&[Span]) -> tokenizers::Result<()>,
) -> tokenizers::Result<()> {
    let encode = |start: usize, end: usize| -> tokenizers::Result<Vec<Span>> {
        check_cancelled()?;
        let shifted = |span: Span| Span { start: start + span.start, end: start + span.end, ..span };
        Ok(encode(&text[start..end])?.into_iter().map(shifted).collect())
    };
    // `skip` counts the window's first tokens, which the window before it has stood in for.
    let (mut start, mut skip, mut size) = (0, 0, WINDOW_BYTES);
    'windows: while text.len() - start > size {
        // How whitespace is split depends on what ends it, so a window ends in it only if it has little else.
        let window = &text[start..text.floor_char_boundary(start + size)];
        let end = start + Some(window.trim_end()).filter(|rest| rest.len() > size / 2).unwrap_or(window).len();
        let tokens = encode(start, end)?;
        let tokens = tokens.get(skip..).unwrap_or_default();
        let cut = tokens.iter().map(|token| token.start).rfind(|&at| at > start && at + OVERLAP_BYTES <= end);
        for next in (cut.unwrap_or(end)..end).filter(|&at| text.is_char_boundary(at)).take(MAX_STARTS) {
            let again = encode(next, end)?;
            let shared =
                tokens.iter().rev().zip(again.iter().rev()).take_while(|(ours, theirs)| ours == theirs).count();
            if again.get(again.len() - shared).is_some_and(|first| first.start + OVERLAP_BYTES / 2 <= end) {
                emit(&tokens[..tokens.len() - shared])?;
                (start, skip, size) = (next, again.len() - shared, WINDOW_BYTES);
                continue 'windows;
            }
        }
        size *= 2;
    }
    emit(encode(start, text.len())?.get(skip..).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{byte_level_tokenizer, letters};
    use crate::tokenizer::Vocabulary;

    const QWEN: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

    /// Every pair of some bytes merges, so that any misplaced cut shows.
    fn byte_level() -> Value {
        let mut json = byte_level_tokenizer();
        let used: Vec<_> = "a1 \né".bytes().map(|byte| letters()[usize::from(byte)]).collect();
        let pairs: Vec<_> = used.iter().flat_map(|&first| used.iter().map(move |&second| [first, second])).collect();
        for (word, id) in ["<end>".into()].into_iter().chain(pairs.iter().map(String::from_iter)).zip(256..) {
            json["model"]["vocab"][word] = id.into();
        }
        json["model"]["merges"] = json!(pairs);
        let split = json!({"type": "Split", "pattern": {"Regex": QWEN}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, bytes]});
        json
    }

    /// It splits nothing, and puts a letter before every text.
    fn sentence_piece() -> Value {
        let vocab = json!({"a": 0, "é": 1, "aa": 2, "aé": 3, "aaaa": 4, "aéa": 5, "éé": 6, "▁": 7, "▁a": 8});
        let merges = json!([["▁", "a"], ["a", "é"], ["a", "a"], ["aé", "a"], ["aa", "aa"], ["é", "é"]]);
        json!({"normalizer": {"type": "Prepend", "prepend": "▁"}, "model": {"type": "BPE", "vocab": vocab, "merges": merges}})
    }

    #[test]
    fn a_long_text_gets_the_ids_that_the_library_gives_it() {
        let (mut random, length) = (fastrand::Rng::with_seed(1), WINDOW_BYTES + 5003);
        let mut mixed = |parts: &[&str]| (0..length).map(|_| *random.choice(parts).unwrap()).collect::<String>();
        let straddling = format!("{}\n{}\na", "a".repeat(WINDOW_BYTES - 4001), " ".repeat(5000));
        let prose = mixed(&["a", "a", "a", "1", " ", " ", "\n", "é", "<end>"]);
        let cases = [
            (byte_level(), vec![prose, "1".repeat(length), format!("a{}a", " ".repeat(length)), straddling]),
            (sentence_piece(), vec![mixed(&["a", "é"]), "a".repeat(length), format!("?{}", "a".repeat(length))]),
        ];
        for (json, texts) in cases {
            let ours = Vocabulary::from_json(json.to_string().as_bytes()).unwrap();
            for text in texts {
                let expected = ours.tokenizer().encode(&*text, false).unwrap();
                assert!(ours.encode(&text, false).unwrap() == expected.get_ids(), "{:.20}", text);
            }
        }
    }

    #[test]
    fn no_more_is_tokenized_once_the_tokens_are_refused() {
        let seen = std::cell::Cell::new(0);
        let bytes = |window: &str| {
            seen.set(seen.get() + window.len());
            Ok((0..window.len()).map(|start| Span { id: 0, start, end: start + 1 }).collect())
        };
        assert!(encode_in_windows(&"a".repeat(8 << 20), bytes, |_| Err("enough".into())).is_err());
        assert_eq!(seen.get(), WINDOW_BYTES + OVERLAP_BYTES);
    }
}
