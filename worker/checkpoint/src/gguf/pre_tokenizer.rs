//! How each byte-level tokenizer cuts text before merging. A file holds only a name for it, in `tokenizer.ggml.pre`.

use serde_json::{Value, json};

use crate::{GgufSchema, Result, Settings};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// What may lead a word: a space or a sign.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
/// Each cuts the pieces of the one before. The line breaks are themselves, not escapes, as in the published file.
const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+\
     | ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
];

#[derive(Clone, Copy, PartialEq)]
pub enum PreTokenizer {
    Gpt2,
    /// GPT-2's, with each digit apart.
    Digits,
    Llama3,
    /// The same pattern, without a BOS or `ignore_merges`.
    Dbrx,
    Qwen2,
    Qwen35,
    Tekken,
    Gpt4o,
    /// The same pattern, without `ignore_merges`.
    MiniMax,
    /// GPT-4o's with runs of Han apart, and no slash after punctuation.
    Kimi,
    DeepSeekV3,
}

const PRE_TOKENIZERS: [(&str, PreTokenizer); 23] = [
    ("llama-bpe", PreTokenizer::Llama3),
    ("llama3", PreTokenizer::Llama3),
    ("llama-v3", PreTokenizer::Llama3),
    ("qwen2", PreTokenizer::Qwen2),
    ("deepseek-r1-qwen", PreTokenizer::Qwen2),
    ("qwen35", PreTokenizer::Qwen35),
    ("gpt-4o", PreTokenizer::Gpt4o),
    ("llama4", PreTokenizer::Gpt4o),
    ("minimax-m2", PreTokenizer::MiniMax),
    ("kimi-k2", PreTokenizer::Kimi),
    ("deepseek-v3", PreTokenizer::DeepSeekV3),
    ("joyai-llm", PreTokenizer::DeepSeekV3),
    ("tekken", PreTokenizer::Tekken),
    ("pixtral", PreTokenizer::Tekken),
    ("smollm", PreTokenizer::Digits),
    ("starcoder", PreTokenizer::Digits),
    ("refact", PreTokenizer::Digits),
    ("gpt-2", PreTokenizer::Gpt2),
    ("phi-2", PreTokenizer::Gpt2),
    ("mellum", PreTokenizer::Gpt2),
    ("dbrx", PreTokenizer::Dbrx),
    ("glm4", PreTokenizer::Dbrx),
    ("smaug-bpe", PreTokenizer::Dbrx),
];

impl PreTokenizer {
    pub fn named(name: &str) -> Option<Self> {
        PRE_TOKENIZERS.iter().find(|(known, _)| *known == name).map(|&(_, pre)| pre)
    }

    pub fn read(metadata: &Settings, schema: &GgufSchema) -> Result<Self> {
        const KEY: &str = "tokenizer.ggml.pre";
        let name: String = metadata.get(KEY)?.unwrap_or_default();
        let right = schema.wrong_pre_tokenizer.filter(|(wrong, _)| *wrong == name).map(|(_, right)| right);
        Self::named(right.unwrap_or(&name)).ok_or_else(|| {
            let known = PRE_TOKENIZERS.map(|(known, _)| known).join(", ");
            metadata.refuse(KEY, format_args!("a guess would give wrong tokens; the supported ones are {known}"))
        })
    }

    pub fn normalizes_nfc(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen35)
    }

    /// Whether a piece that is a token is taken as it is, whatever the merges would make of it.
    pub fn ignores_merges(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken | Self::Gpt4o | Self::Kimi)
    }

    /// For files that do not say.
    pub fn adds_bos(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub fn pre_tokenizer(self) -> Value {
        let plain = |letters: &str, digits: &str| {
            format!(r"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
        };
        let words = |[upper, lower]: [&str; 2], ending: &str| {
            format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}")
        };
        let cased = |ending: &str, digits: &str| {
            format!(r"{}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}", words([UPPER, LOWER], ending))
        };
        let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let sequence = |first, last| json!({"type": "Sequence", "pretokenizers": [first, last]});
        let pattern = match self {
            Self::Gpt2 => return byte_level(true),
            Self::Digits => return sequence(json!({"type": "Digits", "individual_digits": true}), byte_level(true)),
            Self::Llama3 | Self::Dbrx => plain(r"\p{L}", r"\p{N}{1,3}"),
            Self::Qwen2 => plain(r"\p{L}", r"\p{N}"),
            Self::Qwen35 => plain(r"\p{L}\p{M}", r"\p{N}"),
            Self::Tekken => cased("", r"\p{N}"),
            Self::Gpt4o | Self::MiniMax => cased(&format!("{CONTRACTION}?"), r"\p{N}{1,3}"),
            Self::Kimi => {
                let [upper, lower] = [UPPER, LOWER].map(|class| class.replace(']', r"&&[^\p{Han}]]"));
                let words = words([&upper, &lower], &format!("{CONTRACTION}?"));
                format!(r"[\p{{Han}}]+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}")
            }
            Self::DeepSeekV3 => {
                let stages = Vec::from_iter(DEEPSEEK_V3.map(split).into_iter().chain([byte_level(false)]));
                return json!({"type": "Sequence", "pretokenizers": stages});
            }
        };
        sequence(split(&pattern), byte_level(false))
    }
}

/// The `tokenizer.ggml.pre` that cuts text as a `tokenizer.json` does, and whether it normalizes to NFC.
pub fn gguf_pre_tokenizer(tokenizer: &Value) -> Option<(&'static str, bool)> {
    let (wanted, whole_words) =
        (normalized_stages(&tokenizer["pre_tokenizer"]), tokenizer["model"]["ignore_merges"] == true);
    let alike = PRE_TOKENIZERS.into_iter().filter(|(_, pre)| normalized_stages(&pre.pre_tokenizer()) == wanted);
    let (name, pre) = alike.min_by_key(|(_, pre)| pre.ignores_merges() != whole_words)?;
    Some((name, pre.normalizes_nfc()))
}

/// The stages of a pre-tokenizer, without what makes no difference to the pieces.
fn normalized_stages(stage: &Value) -> Vec<Value> {
    match stage["type"].as_str() {
        Some("Sequence") => {
            stage["pretokenizers"].as_array().into_iter().flatten().flat_map(normalized_stages).collect()
        }
        Some("ByteLevel") => vec![json!([stage["add_prefix_space"] == true, stage["use_regex"] != false])],
        Some("Split") => {
            let pattern = stage["pattern"]["Regex"].as_str().map(|pattern| pattern.replace(r"[\p{L}]", r"\p{L}"));
            // The patterns match all of a text, so keeping only the matches is the same as setting them apart.
            let cuts = stage["behavior"] == "Isolated" || stage["behavior"] == "Removed" && stage["invert"] == true;
            vec![json!([pattern, cuts])]
        }
        _ => vec![stage.clone()],
    }
}

/// The stage that spells bytes as letters. It can also cut by GPT-2's pattern.
pub fn byte_level(cuts: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts})
}
