//! A tokenizer, with each token's meaning as bytes.

use std::collections::HashSet;

use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

pub struct Vocabulary {
    tokenizer: Tokenizer,
    special: HashSet<u32>,
    /// Tokens spell bytes in GPT-2's printable alphabet.
    byte_level: bool,
    /// Tokens such as `<0xE4>` stand for one byte.
    byte_fallback: bool,
}

impl Vocabulary {
    pub fn from_json(json: &[u8]) -> tokenizers::Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json)?;
        // Some files keep these from training, where they would cut or pad prompts without a word.
        tokenizer.with_truncation(None)?.with_padding(None);
        let added = tokenizer.get_added_tokens_decoder();
        let decoder = tokenizer.get_decoder();
        Ok(Self {
            special: added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect(),
            byte_level: decoder.is_some_and(|d| has_stage(d, |d| matches!(d, DecoderWrapper::ByteLevel(_)))),
            byte_fallback: decoder.is_some_and(|d| has_stage(d, |d| matches!(d, DecoderWrapper::ByteFallback(_)))),
            tokenizer,
        })
    }

    /// `add_special` lets the tokenizer put its own marks, such as a start token, around the text.
    pub fn encode(&self, text: &str, add_special: bool) -> tokenizers::Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, add_special)?.get_ids().to_vec())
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

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// What the token adds to a text, which may be part of a character. Many decoders drop the space that a token
    /// would begin with when it `opens` the text.
    pub fn bytes(&self, id: u32, opens: bool) -> Vec<u8> {
        let Some(token) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        if self.byte_level {
            return token.chars().map(alphabet_byte).collect::<Option<_>>().unwrap_or_else(|| token.into_bytes());
        }
        if let Some(byte) = fallback_byte(&token).filter(|_| self.byte_fallback) {
            return vec![byte];
        }
        let decode = |tokens: Vec<String>| match self.tokenizer.get_decoder() {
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
