//! Finds out at load whether a tokenizer loses text, which would otherwise show as empty or garbled replies.

use spillway_grammar::TokenDecoder;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{Detokenizer, Vocabulary};

/// Unicode's normal forms C and KC leave these as they are, so a tokenizer that normalizes gives them back too.
const SAMPLES: [(&str, &str); 10] = [
    ("English", "The river rose 12 feet, didn't it?"),
    ("code", "if (x != y) {\n\treturn a_b;\n}"),
    ("accented Latin", "Grüße, señor. Ça déborde."),
    ("Russian", "Река вышла из берегов"),
    ("Arabic", "فاض النهر"),
    ("Hindi", "नदी में पानी है"),
    ("Chinese", "河水漫过了堤坝。"),
    ("Japanese", "ダムから水があふれた"),
    ("Korean", "강물이 넘쳤다"),
    ("emoji", "🌊 👩\u{200d}🔧 wave波"),
];

/// What is wrong, if any sample does not come back from its tokens as a reply would.
pub fn round_trip(vocabulary: &Vocabulary) -> Option<String> {
    let failures: Vec<_> = SAMPLES
        .iter()
        .map(|&(name, text)| (name, text, there_and_back(vocabulary, text)))
        // Some tokenizers put a space before every text.
        .filter(|(_, text, back)| back.trim_start() != *text)
        .collect();
    let (_, text, back) = failures.first()?;
    let names = failures.iter().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ");
    Some(format!(
        "the tokenizer fails a round trip of {names}: {text:?} comes back as {back:?}; prompts and replies with such \
         text may be garbled or empty, so check that tokenizer.json is the model's own"
    ))
}

impl Vocabulary {
    /// Refuses a byte-level or byte-fallback tokenizer that loses text. It is made to spell any, so it is damaged.
    pub fn expect_lossless(&self) -> Result<(), String> {
        let tokenizer = self.tokenizer();
        let has_fallback = match tokenizer.get_model() {
            ModelWrapper::BPE(model) => model.byte_fallback,
            ModelWrapper::Unigram(model) => model.byte_fallback(),
            ModelWrapper::WordLevel(_) | ModelWrapper::WordPiece(_) => return Ok(()),
        };
        let is_byte_level = tokenizer.get_normalizer().is_some_and(normalizes_to_bytes)
            || tokenizer.get_pre_tokenizer().is_some_and(splits_to_bytes)
            || TokenDecoder::new(tokenizer.get_decoder().cloned()).is_byte_level();
        let has_bytes = tokenizer.token_to_id("<0x80>").is_some();
        if has_fallback || has_bytes || is_byte_level { round_trip(self).map_or(Ok(()), Err) } else { Ok(()) }
    }
}

fn normalizes_to_bytes(normalizer: &NormalizerWrapper) -> bool {
    match normalizer {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().any(normalizes_to_bytes),
        single => matches!(single, NormalizerWrapper::ByteLevel(_)),
    }
}

fn splits_to_bytes(splitter: &PreTokenizerWrapper) -> bool {
    match splitter {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(splits_to_bytes),
        single => matches!(single, PreTokenizerWrapper::ByteLevel(_)),
    }
}

fn there_and_back(vocabulary: &Vocabulary, text: &str) -> String {
    let mut detokenizer = Detokenizer::new(true);
    let ids = vocabulary.encode(text, false).unwrap_or_default();
    let shown = ids.into_iter().filter(|&id| !vocabulary.is_special(id));
    shown.map(|id| detokenizer.push(vocabulary, id)).collect::<String>() + &detokenizer.flush()
}
