//! Incremental detokenization: turns tokens into text as they arrive, a whole character at a time.

use super::Vocabulary;

#[derive(Clone)]
pub struct Detokenizer {
    /// The start of a character that later tokens may complete: three bytes at most.
    pending: Vec<u8>,
    opens: bool,
}

impl Detokenizer {
    /// `opens` says that the tokens begin a text rather than continue one.
    pub fn new(opens: bool) -> Self {
        Self { pending: Vec::new(), opens }
    }

    /// The characters that this token completes. Bytes that can be part of none become U+FFFD.
    pub fn push(&mut self, vocabulary: &Vocabulary, id: u32) -> String {
        self.pending.extend(vocabulary.bytes(id, std::mem::take(&mut self.opens)));
        let last = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let complete = self.pending.len() - if unfinished { last.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..complete).as_slice()).into_owned()
    }

    /// What is left when no token will follow.
    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use tokenizers::Tokenizer;

    use super::*;
    use crate::testing::{byte_level_tokenizer, seeded};

    /// Ours, and the library's own decoder to hold it against.
    fn load(json: &Value) -> (Vocabulary, Tokenizer) {
        let bytes = json.to_string();
        (Vocabulary::from_json(bytes.as_bytes()).unwrap(), Tokenizer::from_bytes(bytes).unwrap())
    }

    fn pieces(vocabulary: &Vocabulary, ids: &[u32], opens: bool) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(opens);
        let mut pieces: Vec<_> = ids.iter().map(|&id| detokenizer.push(vocabulary, id)).collect();
        pieces.push(detokenizer.flush());
        pieces
    }

    fn sentence_piece() -> Value {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let tokens = bytes.chain(["▁", "a", "b", "▁a"].map(String::from));
        json!({
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
            "model": {"type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
                      "vocab": tokens.zip(0..).collect::<Value>()},
        })
    }

    #[test]
    fn any_byte_level_tokens_decode_as_the_library_decodes_them() {
        let (ours, library) = load(&byte_level_tokenizer());
        proptest!(seeded(), |(ids in prop::collection::vec(0..256u32, 0..40))| {
            prop_assert_eq!(pieces(&ours, &ids, true).concat(), library.decode(&ids, false).unwrap());
        });
    }

    #[test]
    fn text_in_any_script_comes_back_whole() {
        for json in [byte_level_tokenizer(), sentence_piece()] {
            let (ours, _) = load(&json);
            proptest!(seeded(), |(text in "[ab \n你好é😀-🙏\u{200d}\u{fffd}]{0,24}")| {
                prop_assert_eq!(pieces(&ours, &ours.encode(&text, false).unwrap(), true).concat(), text);
            });
        }
    }

    #[test]
    fn a_character_comes_with_its_last_byte_and_a_cut_one_is_flushed() {
        let (ours, _) = load(&byte_level_tokenizer());
        let ids = ours.encode("你😀", false).unwrap();
        assert_eq!(pieces(&ours, &ids, true), ["", "", "你", "", "", "", "😀", ""]);
        assert_eq!(pieces(&ours, &ids[..5], true), ["", "", "你", "", "", "\u{fffd}"]);
    }

    #[test]
    fn a_continuation_keeps_its_leading_space() {
        let (ours, _) = load(&sentence_piece());
        let ids = ours.encode("a b", false).unwrap();
        assert_eq!(pieces(&ours, &ids, false).concat(), " a b");
    }

    #[test]
    fn words_without_a_decoder_are_spaced_and_never_empty() {
        let model = json!({"type": "WordLevel", "unk_token": "t0", "vocab": {"t0": 0, "t1": 1, "t2": 2}});
        let (ours, library) = load(&json!({"model": model}));
        assert_eq!(pieces(&ours, &[2, 0, 1], true), ["t2", " t0", " t1", ""]);
        assert_eq!(library.decode(&[2, 0, 1], false).unwrap(), "t2 t0 t1");
    }
}
