//! A tokenizer, with each token's meaning as bytes.

use std::collections::HashSet;

use spillway_grammar::TokenDecoder;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizedString, PreTokenizer, Token, Tokenizer};

use super::{Span, encode_in_windows};
use crate::error::ApiError;

/// A prompt that averages more bytes for each token of the context is not tokenized to its end just to be refused.
const USUAL_BYTES_PER_TOKEN: usize = 8;
/// An estimate of a prompt's tokens rests on at least this much of it.
const MIN_SAMPLE_BYTES: usize = 16 << 10;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    special: HashSet<u32>,
    decoder: TokenDecoder,
    /// The special tokens that the post-processor puts before a text, such as BOS, and after it.
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

/// Ends the tokenizing of a prompt that is far too long. The exact check is left to whoever has all its ids.
#[derive(Clone, Copy)]
pub struct LengthLimit {
    pub context: u32,
    pub text_bytes: usize,
}

impl LengthLimit {
    /// Fails if the `tokens` of the text's first `bytes` overflow the context, and much of the text is left.
    pub fn check(self, tokens: usize, bytes: usize) -> Result<(), ApiError> {
        let Self { context, text_bytes } = self;
        let is_far_beyond = tokens > context as usize && text_bytes / USUAL_BYTES_PER_TOKEN > context as usize;
        if is_far_beyond && (MIN_SAMPLE_BYTES..text_bytes / 2).contains(&bytes) {
            return Err(ApiError::PromptTooLong { tokens: tokens * text_bytes / bytes, estimated: true, context });
        }
        Ok(())
    }
}

/// The error for a failure to tokenize the parameter `param`.
pub fn untokenizable(param: &str, error: tokenizers::Error) -> ApiError {
    match error.downcast::<ApiError>() {
        Ok(ours) => *ours,
        Err(error) => ApiError::parameter(param, format!("cannot be tokenized: {error}")),
    }
}

impl Vocabulary {
    pub fn from_json(json: &[u8]) -> tokenizers::Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json)?;
        // Some files keep these from training, where they would cut or pad prompts without a word.
        tokenizer.with_truncation(None)?.with_padding(None);
        let added = tokenizer.get_added_tokens_decoder();
        let placeholder = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let wrapped = tokenizer.post_process(placeholder, None, true)?;
        let mut around = wrapped.get_ids().split(|&id| id == u32::MAX).map(Vec::from);
        Ok(Self {
            special: added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect(),
            decoder: TokenDecoder::new(tokenizer.get_decoder().cloned()),
            prefix: around.next().unwrap_or_default(),
            suffix: around.next().unwrap_or_default(),
            tokenizer,
        })
    }

    /// `add_special` lets the tokenizer put its special tokens, such as BOS, around the text.
    pub fn encode(&self, text: &str, add_special: bool) -> tokenizers::Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.for_each_token(text, u32::MAX, |token| ids.push(token.id))?;
        Ok(if add_special { [&self.prefix[..], &ids, &self.suffix].concat() } else { ids })
    }

    /// Encodes with the special tokens, and also tells how many characters come before each token. A text far beyond
    /// `context` is refused.
    pub fn encode_prompt(&self, text: &str, context: u32) -> tokenizers::Result<(Vec<u32>, Vec<usize>)> {
        let (mut ids, mut offsets) = (self.prefix.clone(), vec![0; self.prefix.len()]);
        let (mut covered, mut counted, mut characters) = (0, 0, 0);
        self.for_each_token(text, context, |token| {
            // A token's own start may leave out its leading space, so the end of the one before it counts.
            let start = text.floor_char_boundary(token.start.min(covered)).max(counted);
            characters += text[counted..start].chars().count();
            (covered, counted) = (token.end.max(covered), start);
            ids.push(token.id);
            offsets.push(characters);
        })?;
        ids.extend(&self.suffix);
        offsets.resize(ids.len(), characters + text[counted..].chars().count());
        Ok((ids, offsets))
    }

    fn for_each_token(&self, text: &str, context: u32, mut take: impl FnMut(&Span)) -> tokenizers::Result<()> {
        let (added, normalizer) = (self.tokenizer.get_added_vocabulary(), self.tokenizer.get_normalizer());
        let encode = |window: &str| self.encode_parts(added.extract_and_normalize(normalizer, window), &HashSet::new());
        let (limit, mut count) = (LengthLimit { context, text_bytes: text.len() }, 0);
        encode_in_windows(text, encode, |tokens| {
            tokens.iter().for_each(&mut take);
            count += tokens.len();
            Ok(tokens.last().map_or(Ok(()), |last| limit.check(count, last.end))?)
        })
    }

    /// Takes a text that is split at its added tokens and normalized. What lies between those yields none of the
    /// `reserved` ids. It could where the model's own vocabulary has them too, as SentencePiece's does.
    pub fn encode_parts(
        &self,
        mut parts: PreTokenizedString,
        reserved: &HashSet<u32>,
    ) -> tokenizers::Result<Vec<Span>> {
        if let Some(splitter) = self.tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|word| self.tokenize_word(word.get(), reserved))?;
        let encoding = parts.into_encoding(None, 0, OffsetType::Byte)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, end))| Span { id, start, end }).collect())
    }

    /// A reserved token is spelt out by its characters, unless it stands for unknown ones, as `<unk>` does.
    fn tokenize_word(&self, word: &str, reserved: &HashSet<u32>) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            if reserved.contains(&token.id) && word.get(token.offsets.0..token.offsets.1) == Some(&token.value) {
                for letter in token.value.chars() {
                    let parts = model.tokenize(&letter.to_string())?.into_iter();
                    tokens.extend(parts.map(|part| Token { offsets: token.offsets, ..part }));
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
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
        self.decoder.bytes(token, added, opens)
    }
}
