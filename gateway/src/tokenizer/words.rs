//! A quicker way to the ids that a byte-level tokenizer gives.
//!
//! The library splits text with a backtracking engine, keeps each byte's offset, and merges each word afresh, which
//! takes milliseconds for a thousand tokens. Here an automaton finds the words, and most are just looked up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};
use serde_json::json;
use tokenizers::{Model, ModelWrapper, Tokenizer};

use super::long_words;
use crate::offload::check_cancelled;

/// How every known pattern ends. Its look-ahead is all that an automaton cannot do.
const SPACES: &str = r"|\s+(?!\S)|\s+";
/// GPT-2's, which the `ByteLevel` stage has built in.
const BUILT_IN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";

pub struct Words {
    /// The pattern less [`SPACES`], and then any run of spaces.
    finder: Regex,
    letters: [char; 256],
    /// By id: the token's own text has been seen to merge into just that token, which need not be so.
    whole: Vec<AtomicBool>,
}

/// The letter for each byte. Printable Latin-1 stands for itself, and the rest follow in order from U+0100.
pub fn letters() -> [char; 256] {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        byte @ (b'!'..=b'~' | 0xa1..=0xac | 0xae..) => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    })
}

impl Words {
    /// None unless the tokenizer splits in a way that this is sure to match.
    pub fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let stage = serde_json::to_value(tokenizer.get_pre_tokenizer()?).ok()?;
        let (pattern, bytes, built_in) = match stage["pretokenizers"].as_array().map(Vec::as_slice) {
            Some([split, bytes]) if split["behavior"] == "Isolated" && split["invert"] == false => {
                (split["pattern"]["Regex"].as_str()?.strip_suffix(SPACES)?, bytes, false)
            }
            _ => (BUILT_IN, &stage, true),
        };
        let settings = json!([bytes["type"], bytes["add_prefix_space"], bytes["use_regex"]]);
        // To the library `a++` is possessive, and to the automaton a repetition of a repetition.
        let possessive = Regex::new(r"[?*+]\+|[0-9,]\}\+").ok()?.is_match(pattern);
        if settings != json!(["ByteLevel", false, built_in]) || possessive {
            return None;
        }
        let whole = (0..tokenizer.get_model().get_vocab_size()).map(|_| AtomicBool::new(false)).collect();
        Some(Self { finder: Regex::new_many(&[pattern, r"\s+"]).ok()?, letters: letters(), whole })
    }

    /// Appends the ids of a normalized text that has no added token. None leaves the text to the library.
    pub fn encode(&self, model: &ModelWrapper, text: &str, ids: &mut Vec<u32>) -> Option<()> {
        let (mut start, mut word) = (0, String::new());
        while start < text.len() {
            check_cancelled().ok()?;
            let end = self.word_end(text, start)?;
            word.clear();
            word.extend(text[start..end].bytes().map(|byte| self.letters[usize::from(byte)]));
            match model.token_to_id(&word).and_then(|id| Some((id, self.whole.get(id as usize)?))) {
                Some((id, whole)) if whole.load(Relaxed) => ids.push(id),
                known => {
                    let tokens = long_words::tokenize(model, &word).ok()?;
                    if let (Some((id, whole)), [only]) = (known, &*tokens) {
                        whole.store(only.id == id, Relaxed);
                    }
                    ids.extend(tokens.iter().map(|token| token.id));
                }
            }
            start = end;
        }
        Some(())
    }

    fn word_end(&self, text: &str, start: usize) -> Option<usize> {
        let found = self.finder.search_half(&Input::new(text).range(start..).anchored(Anchored::Yes))?;
        let end = found.offset();
        let (last, _) = text[start..end].char_indices().next_back()?;
        // The look-ahead leaves the last of several spaces to the word that follows.
        let lends = found.pattern().as_usize() == 1 && last > 0 && end < text.len();
        Some(if lends { start + last } else { end })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::testing::{byte_level_tokenizer, seeded};
    use crate::tokenizer::Vocabulary;

    const QWEN: &str = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
    const CASED: &str = r"[^\r\n\p{L}\p{N}]?\p{Lu}*[\p{Ll}\p{M}]+(?i:'s)?|\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*";
    const TEXT: &str = "([aSs'1 \t\r\n/!é你😀\u{301}\u{a0}\u{2003}]|  |ll|<end>){0,16}";

    /// Every pair of the bytes in [`TEXT`] merges, so that any misplaced cut shows. No merge leads to `aaa`.
    fn tokenizer(pattern: Option<&str>) -> Value {
        let (mut json, letters) = (byte_level_tokenizer(), letters());
        let used: std::collections::BTreeSet<_> = TEXT.bytes().map(|byte| letters[usize::from(byte)]).collect();
        let pairs: Vec<_> = used.iter().flat_map(|&first| used.iter().map(move |&second| [first, second])).collect();
        for (word, id) in
            ["<end>".into(), "aaa".into()].into_iter().chain(pairs.iter().map(String::from_iter)).zip(256..)
        {
            json["model"]["vocab"][word] = id.into();
        }
        json["model"]["merges"] = json!(pairs);
        if let Some(pattern) = pattern {
            let split = json!({"type": "Split", "pattern": {"Regex": format!("{pattern}{SPACES}")},
                               "behavior": "Isolated", "invert": false});
            let bytes =
                json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
            json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, bytes]});
            json["normalizer"] = json!({"type": "NFC"});
        }
        json
    }

    #[test]
    fn any_text_gets_the_ids_that_the_library_gives_it() {
        // The fourth leaves gaps between its words, and the last is possessive.
        let patterns = [None, Some(QWEN), Some(CASED), Some(r"\p{L}+"), Some(r"\p{L}++s|\S")];
        for (pattern, quick) in patterns.into_iter().zip([true, true, true, true, false]) {
            let ours = Vocabulary::from_json(tokenizer(pattern).to_string().as_bytes()).unwrap();
            assert_eq!(Words::new(ours.tokenizer()).is_some(), quick, "{pattern:?}");
            proptest!(ProptestConfig { cases: 400, ..seeded() }, |(text in prop_oneof![20 => TEXT, 1 => "aaa", 2 => ".{0,8}"])| {
                let expected = ours.tokenizer().encode(&*text, false).unwrap();
                prop_assert_eq!(ours.encode(&text, false).unwrap(), expected.get_ids());
            });
        }
    }
}
