//! A tokenizer, with each token's meaning as bytes.

use std::collections::HashSet;

use spillway_grammar::TokenDecoder;
use tokenizers::{
    AddedVocabulary, Encoding, Model, NormalizerWrapper, OffsetReferential, OffsetType, PostProcessor,
    PreTokenizedString, PreTokenizer, Token, Tokenizer,
};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::long_words;
use super::words::Words;
use crate::error::{ApiError, Result};
use crate::offload::check_cancelled;

/// A prompt that averages more bytes for each token of the context is sized up a slice at a time.
const USUAL_BYTES_PER_TOKEN: usize = 8;
const SLICE_BYTES: usize = 16 << 10;
/// More tokens than cutting a text in two can add.
const TOKENS_PER_CUT: usize = 32;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    special: HashSet<u32>,
    spelling: TokenDecoder,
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
            spelling: TokenDecoder::new(tokenizer.get_decoder().cloned()),
            words: Words::new(&tokenizer),
            tokenizer,
        })
    }

    /// `add_special` lets the tokenizer put its special tokens, such as a start token, around the text.
    pub fn encode(&self, text: &str, add_special: bool) -> tokenizers::Result<Vec<u32>> {
        if add_special && self.tokenizer.get_post_processor().is_some_and(|processor| processor.added_tokens(false) > 0)
        {
            return Ok(self.encode_with_special(text, OffsetType::None)?.get_ids().to_vec());
        }
        self.encode_parts(self.parts(self.tokenizer.get_added_vocabulary(), text), &HashSet::new())
    }

    fn encode_with_special(&self, text: &str, offsets: OffsetType) -> tokenizers::Result<Encoding> {
        let parts = self.parts(self.tokenizer.get_added_vocabulary(), text);
        self.tokenizer.post_process(self.encode_slowly(parts, &HashSet::new(), offsets)?, None, true)
    }

    /// The `added` tokens in `text`, and what lies between them, normalized.
    pub fn parts(&self, added: &AddedVocabulary, text: &str) -> PreTokenizedString {
        let idle = |normalizer: &NormalizerWrapper| {
            matches!(normalizer, NormalizerWrapper::NFC(_)) && is_nfc_quick(text.chars()) == IsNormalized::Yes
        };
        let normalizer = self.tokenizer.get_normalizer().filter(|normalizer| !idle(normalizer));
        added.extract_and_normalize(normalizer, text)
    }

    /// What lies between the added tokens yields none of the `reserved` ids. It could where the model's own vocabulary
    /// has them too, as SentencePiece's does.
    pub fn encode_parts(&self, parts: PreTokenizedString, reserved: &HashSet<u32>) -> tokenizers::Result<Vec<u32>> {
        match self.encode_quickly(&parts, reserved) {
            Some(ids) => Ok(ids),
            None => Ok(self.encode_slowly(parts, reserved, OffsetType::None)?.get_ids().to_vec()),
        }
    }

    fn encode_quickly(&self, parts: &PreTokenizedString, reserved: &HashSet<u32>) -> Option<Vec<u32>> {
        let (words, mut ids) = (self.words.as_ref()?, Vec::new());
        for (text, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(tokens) = added {
                ids.extend(tokens.iter().map(|token| token.id));
                continue;
            }
            let before = ids.len();
            words.encode(self.tokenizer.get_model(), text, &mut ids)?;
            if ids[before..].iter().any(|id| reserved.contains(id)) {
                return None;
            }
        }
        Some(ids)
    }

    fn encode_slowly(
        &self,
        mut parts: PreTokenizedString,
        reserved: &HashSet<u32>,
        offsets: OffsetType,
    ) -> tokenizers::Result<Encoding> {
        check_cancelled()?;
        if let Some(splitter) = self.tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|word| self.tokenize_word(word.get(), reserved))?;
        parts.into_encoding(None, 0, offsets)
    }

    /// A reserved token is spelt out by its characters, unless it stands for unknown ones, as `<unk>` does.
    fn tokenize_word(&self, word: &str, reserved: &HashSet<u32>) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.get_model(), Vec::new());
        for token in long_words::tokenize(model, word)? {
            if reserved.contains(&token.id) && word.get(token.offsets.0..token.offsets.1) == Some(&token.value) {
                for letter in token.value.chars() {
                    tokens.extend(model.tokenize(&letter.to_string())?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    /// Encodes with the tokenizer's special tokens, and also tells how many characters come before each token.
    pub fn encode_with_offsets(&self, text: &str) -> tokenizers::Result<(Vec<u32>, Vec<usize>)> {
        let encoding = self.encode_with_special(text, OffsetType::Char)?;
        // A token's own start may leave out its leading space, so the end of the one before it counts.
        let offsets = encoding.get_offsets().iter().scan(0, |covered, &(start, end)| {
            let offset = if end == 0 { *covered } else { start.min(*covered) };
            *covered = end.max(*covered);
            Some(offset)
        });
        Ok((encoding.get_ids().to_vec(), offsets.collect()))
    }

    /// Refuses a text that is far too long, having tokenized little more than a context's worth of it.
    pub fn refuse_oversize(&self, text: &str, context: u32) -> Result<()> {
        if text.len() / USUAL_BYTES_PER_TOKEN <= context as usize {
            return Ok(());
        }
        let (mut seen, mut tokens, mut cuts) = (0, 0, 0);
        while seen + SLICE_BYTES < text.len() {
            check_cancelled()?;
            let end = text.floor_char_boundary(seen + SLICE_BYTES);
            tokens += self.encode(&text[seen..end], false).map_or(0, |ids| ids.len());
            (seen, cuts) = (end, cuts + 1);
            if tokens > context as usize + cuts * TOKENS_PER_CUT {
                return Err(ApiError::PromptTooLong { tokens: tokens * text.len() / seen, estimated: true, context });
            }
        }
        Ok(())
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
