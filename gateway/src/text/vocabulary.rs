//! A tokenizer, with each token's meaning as bytes.

use std::collections::HashSet;

use spillway_grammar::Spelling;
use tokenizers::{
    Model, NormalizerWrapper, OffsetReferential, OffsetType, PostProcessor, PreTokenizedString, PreTokenizer, Tokenizer,
};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::words::Words;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    special: HashSet<u32>,
    spelling: Spelling,
    words: Option<Words>,
}

impl Vocabulary {
    pub fn from_json(json: &[u8]) -> tokenizers::Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json)?;
        // Some files keep these from training, where they would cut or pad prompts without a word.
        tokenizer.with_truncation(None)?.with_padding(None);
        let added = tokenizer.get_added_tokens_decoder();
        Ok(Self {
            special: added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect(),
            spelling: Spelling::new(tokenizer.get_decoder().cloned()),
            words: Words::new(&tokenizer),
            tokenizer,
        })
    }

    /// `add_special` lets the tokenizer put its own marks, such as a start token, around the text.
    pub fn encode(&self, text: &str, add_special: bool) -> tokenizers::Result<Vec<u32>> {
        if add_special && self.tokenizer.get_post_processor().is_some_and(|marks| marks.added_tokens(false) > 0) {
            return Ok(self.tokenizer.encode_fast(text, true)?.get_ids().to_vec());
        }
        self.encode_parts(self.parts(text))
    }

    /// The added tokens in `text`, and what lies between them, normalized.
    pub fn parts(&self, text: &str) -> PreTokenizedString {
        let idle = |normalizer: &NormalizerWrapper| {
            matches!(normalizer, NormalizerWrapper::NFC(_)) && is_nfc_quick(text.chars()) == IsNormalized::Yes
        };
        let normalizer = self.tokenizer.get_normalizer().filter(|normalizer| !idle(normalizer));
        self.tokenizer.get_added_vocabulary().extract_and_normalize(normalizer, text)
    }

    pub fn encode_parts(&self, mut parts: PreTokenizedString) -> tokenizers::Result<Vec<u32>> {
        if let Some(ids) = self.encode_quickly(&parts) {
            return Ok(ids);
        }
        if let Some(splitter) = self.tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.tokenizer.get_model().tokenize(part.get()))?;
        Ok(parts.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    fn encode_quickly(&self, parts: &PreTokenizedString) -> Option<Vec<u32>> {
        let (words, mut ids) = (self.words.as_ref()?, Vec::new());
        for (text, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match added {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => words.encode(self.tokenizer.get_model(), text, &mut ids)?,
            }
        }
        Some(ids)
    }

    /// Encodes with the tokenizer's marks, and also tells how many characters come before each token.
    pub fn encode_with_offsets(&self, text: &str) -> tokenizers::Result<(Vec<u32>, Vec<usize>)> {
        let encoding = self.tokenizer.encode_char_offsets(text, true)?;
        // A token's own start may leave out its leading space, so the end of the one before it counts.
        let offsets = encoding.get_offsets().iter().scan(0, |covered, &(start, end)| {
            let offset = if end == 0 { *covered } else { start.min(*covered) };
            *covered = end.max(*covered);
            Some(offset)
        });
        Ok((encoding.get_ids().to_vec(), offsets.collect()))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// What the token adds to a text, which may be part of a character. Many decoders drop the space that a token
    /// would begin with when it `opens` the text.
    pub fn bytes(&self, id: u32, opens: bool) -> Vec<u8> {
        let Some(token) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        self.spelling.bytes(token, added, opens)
    }
}
