//! Finds out at load whether a tokenizer loses text, which would otherwise show as empty or garbled replies.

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

/// A warning, if any sample does not come back from its tokens as a reply would.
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

fn there_and_back(vocabulary: &Vocabulary, text: &str) -> String {
    let mut detokenizer = Detokenizer::new(true);
    let ids = vocabulary.encode(text, false).unwrap_or_default();
    let shown = ids.into_iter().filter(|&id| !vocabulary.is_special(id));
    shown.map(|id| detokenizer.push(vocabulary, id)).collect::<String>() + &detokenizer.flush()
}
