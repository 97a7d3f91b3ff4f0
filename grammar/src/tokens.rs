//! Each token's meaning as bytes.

use llguidance::toktrie::TokTrie;
use serde_json::Value;
use tokenizers::{Decoder, DecoderWrapper};

/// How a tokenizer's decoder turns one token into bytes.
pub struct TokenDecoder {
    decoder: Option<DecoderWrapper>,
    /// Tokens spell bytes in GPT-2's printable alphabet.
    byte_level: bool,
    /// Tokens such as `<0xE4>` stand for one byte.
    byte_fallback: bool,
}

impl TokenDecoder {
    pub fn new(decoder: Option<DecoderWrapper>) -> Self {
        let has = |wanted| decoder.as_ref().is_some_and(|decoder| has_stage(decoder, wanted));
        Self {
            byte_level: has(|stage| matches!(stage, DecoderWrapper::ByteLevel(_))),
            byte_fallback: has(|stage| matches!(stage, DecoderWrapper::ByteFallback(_))),
            decoder,
        }
    }

    pub fn is_byte_level(&self) -> bool {
        self.byte_level
    }

    /// What the token adds to a text, which may be part of a character. An `added` token is not written in the
    /// alphabet. Many decoders drop the space that a token would begin with when it `opens` the text.
    pub fn bytes(&self, token: String, added: bool, opens: bool) -> Vec<u8> {
        if self.byte_level {
            let bytes = token.chars().map(alphabet_byte).collect::<Option<_>>();
            return bytes.filter(|_| !added).unwrap_or_else(|| token.into_bytes());
        }
        if let Some(byte) = fallback_byte(&token).filter(|_| self.byte_fallback) {
            return vec![byte];
        }
        let decode = |tokens: Vec<String>| match &self.decoder {
            Some(decoder) => decoder.decode(tokens).unwrap_or_default(),
            None => tokens.join(" "),
        };
        if opens {
            return decode(vec![token]).into_bytes();
        }
        const NEIGHBOUR: &str = "a";
        let pair = decode(vec![NEIGHBOUR.into(), token]);
        pair.strip_prefix(NEIGHBOUR).unwrap_or(&pair).into()
    }
}

fn has_stage(decoder: &DecoderWrapper, wanted: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().any(|stage| has_stage(stage, wanted)),
        single => wanted(single),
    }
}

/// Printable Latin-1 bytes stand for themselves, and the other 68 follow in order from U+0100.
fn alphabet_byte(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Whether an added token gives a reply its structure, as `<think>` does although it is not special.
pub fn is_markup(content: &str, special: bool) -> bool {
    let between = |open, close| content.starts_with(open) && content.ends_with(close);
    special
        || (between('<', '>') || between('[', ']') || content.starts_with("]<]")) && fallback_byte(content).is_none()
}

/// The bytes of every id below `vocab_size`, as llguidance wants them. An id that the tokenizer lacks has none.
pub(crate) fn token_bytes(tokenizer_json: &[u8], vocab_size: usize) -> Result<Vec<Vec<u8>>, String> {
    let mut tokenizer: Value = serde_json::from_slice(tokenizer_json).map_err(|error| error.to_string())?;
    let decoder = tokenizer.get_mut("decoder").map(Value::take).unwrap_or_default();
    let spelling = TokenDecoder::new(serde_json::from_str(&decoder.to_string()).map_err(|error| error.to_string())?);
    let mut token_bytes = vec![Vec::new(); vocab_size];
    let mut define =
        |id: Option<u64>, bytes| id.and_then(|id| token_bytes.get_mut(id as usize)).map(|token| *token = bytes);

    let vocab = &tokenizer["model"]["vocab"];
    let mapped = vocab.as_object().into_iter().flatten().map(|(text, id)| (text.as_str(), id.as_u64()));
    let listed = vocab.as_array().into_iter().flatten().zip(0..);
    for (text, id) in mapped.chain(listed.filter_map(|(pair, id)| Some((pair[0].as_str()?, Some(id))))) {
        define(id, spelling.bytes(text.into(), false, false));
    }
    for token in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        let text = token["content"].as_str().ok_or("an added token has no content")?;
        let markup = is_markup(text, token["special"] == true);
        define(
            token["id"].as_u64(),
            if markup { special_bytes(text) } else { spelling.bytes(text.into(), true, false) },
        );
    }
    if token_bytes.iter().all(Vec::is_empty) {
        return Err("it has no vocabulary".into());
    }
    Ok(token_bytes)
}

/// The ids of the tokens that have a backtick as their first byte, and as their last.
pub struct Backticks {
    pub first: Vec<u32>,
    pub last: Vec<u32>,
}

impl Backticks {
    pub(crate) fn among(token_bytes: &[Vec<u8>]) -> Self {
        let with = |edge: fn(&[u8]) -> Option<&u8>| {
            (0..).zip(token_bytes).filter(|(_, token)| edge(token) == Some(&b'`')).map(|(id, _)| id).collect()
        };
        Self { first: with(<[u8]>::first), last: with(<[u8]>::last) }
    }
}

/// A token that no text can match.
pub(crate) fn special_bytes(name: &str) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat()
}
