//! The embedded vocabulary, written out as the `tokenizer.json` that it was made from.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::pre_tokenizer::{PreTokenizer, byte_level};
use crate::{GgufSchema, Result, Settings};

pub const TOKENS: &str = "tokenizer.ggml.tokens";
/// A whole `tokenizer.json`, for a tokenizer that the other keys cannot describe. Their model is then `none`.
pub const WHOLE_TOKENIZER: &str = "tokenizer.huggingface.json";
const MODEL: &str = "tokenizer.ggml.model";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";

/// Deriving merges takes time with the square of a piece's length, which is under 100 bytes in practice.
const MAX_PIECE_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal,
    /// Matched whole, and left out of replies.
    Control,
    /// Matched whole, and shown.
    UserDefined,
    /// Stands for a byte that no piece covers.
    Byte,
}

pub struct Token<'a> {
    pub id: u32,
    pub text: &'a str,
    pub kind: Kind,
}

pub struct Tokenizer<'a> {
    metadata: &'a Settings,
    /// By rising id, without those that only pad the embedding.
    pub tokens: Vec<Token<'a>>,
    ids: BTreeMap<&'a str, u32>,
}

/// Borrows its large parts, which as JSON values would take many times the memory.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    stages: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
struct Bpe<'a> {
    #[serde(flatten)]
    options: Value,
    vocab: &'a BTreeMap<&'a str, u32>,
    merges: Vec<(&'a str, &'a str)>,
}

impl<'a> Tokenizer<'a> {
    pub fn read(metadata: &'a Settings) -> Result<Self> {
        const TYPES: &str = "tokenizer.ggml.token_type";
        let model = metadata.value(MODEL).and_then(Value::as_str);
        if !matches!(model, Some("gpt2" | "llama" | "gemma4")) && whole(metadata).is_none() {
            let why = "only \"gpt2\" (byte-level BPE), \"llama\" (SentencePiece) or \"gemma4\" is supported";
            return Err(metadata.refuse(MODEL, why));
        }
        let texts = list(metadata, TOKENS, None, Value::as_str)?;
        let types = match metadata.value(TYPES) {
            Some(_) => list(metadata, TYPES, Some(texts.len()), Value::as_i64)?,
            None => vec![1; texts.len()],
        };
        let tokens = texts.into_iter().zip(types).zip(0..).filter_map(|((text, kind), id)| {
            let kind = match kind {
                // Older converters did not mark their padding as unused.
                _ if text.is_empty() || text.starts_with("[PAD") && text == format!("[PAD{id}]") => return None,
                2 | 3 => Kind::Control,
                4 => Kind::UserDefined,
                5 => return None,
                6 => Kind::Byte,
                _ => Kind::Normal,
            };
            Some(Token { id, text, kind })
        });
        let tokens: Vec<_> = tokens.collect();
        if tokens.is_empty() {
            return Err(metadata.refuse(TOKENS, "it has no token that is in use"));
        }
        Ok(Self { metadata, ids: tokens.iter().map(|token| (token.text, token.id)).collect(), tokens })
    }

    /// The token of a role such as `bos`. Files say that there is none with an id of -1, signed or not.
    pub fn named(&self, role: &str) -> Result<Option<&Token<'a>>> {
        let id = self.metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
        let index = id.and_then(|id| self.tokens.binary_search_by_key(&id, |token| token.id.into()).ok());
        Ok(index.map(|index| &self.tokens[index]))
    }

    pub fn to_json(&self, schema: &GgufSchema) -> Result<Vec<u8>> {
        if let Some(text) = whole(self.metadata) {
            return Ok(text.into());
        }
        let is_byte_level = self.metadata.value(MODEL).is_some_and(|model| model == "gpt2");
        self.check_normalizer(is_byte_level)?;
        let mut document = if is_byte_level { self.byte_level(schema)? } else { self.sentence_piece()? };
        let added = self.tokens.iter().filter(|token| matches!(token.kind, Kind::Control | Kind::UserDefined));
        let added = added.filter(|token| self.ids[token.text] == token.id).map(|token| {
            json!({
                "id": token.id, "content": token.text, "special": token.kind == Kind::Control,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            })
        });
        document.stages["added_tokens"] = added.collect();
        serde_json::to_vec(&document).map_err(|error| self.metadata.refuse(TOKENS, error))
    }

    /// Text is changed before it is split only by NFC, and only for byte-level BPE.
    fn check_normalizer(&self, is_byte_level: bool) -> Result<()> {
        const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
        for (key, _) in self.metadata.entries() {
            if key.strip_prefix("tokenizer.ggml.normalizer.").is_some_and(|step| step != "nfc" || !is_byte_level) {
                self.metadata.only(key, &[false])?;
            }
        }
        match self.metadata.value(CHARSMAP).filter(|map| **map != json!([])) {
            Some(_) => Err(self.metadata.refuse(CHARSMAP, "SentencePiece's normalization rules are not supported")),
            None => Ok(()),
        }
    }

    fn switch(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.metadata.get(&format!("tokenizer.ggml.{name}"))?.unwrap_or(default))
    }

    fn listed_merges(&self) -> Result<Vec<(&str, &str)>> {
        let merges = list(self.metadata, MERGES, None, Value::as_str)?.into_iter().enumerate().map(|(index, merge)| {
            let known = |&(left, right): &(&str, &str)| {
                [left, right, &[left, right].concat()].iter().all(|text| self.ids.contains_key(text))
            };
            merge.split_once(' ').filter(known).ok_or_else(|| {
                self.metadata.refuse(MERGES, format_args!("entry {index}, {merge:?}, is not two tokens that form one"))
            })
        });
        merges.collect()
    }

    fn byte_level(&self, schema: &GgufSchema) -> Result<Document<'_>> {
        let pre = PreTokenizer::read(self.metadata, schema)?;
        let stages = json!({
            "normalizer": self.switch("normalizer.nfc", pre.normalizes_nfc())?.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": pre.pre_tokenizer(),
            "post_processor": self.post_processor(pre.adds_bos())?,
            "decoder": byte_level(false),
        });
        let options = json!({"type": "BPE", "ignore_merges": pre.ignores_merges()});
        Ok(Document { stages, model: Bpe { options, vocab: &self.ids, merges: self.listed_merges()? } })
    }

    /// Gemma 4's is the same, but lists its merges, and has no leading space.
    fn sentence_piece(&self) -> Result<Document<'_>> {
        self.metadata.only("tokenizer.ggml.remove_extra_whitespaces", &[false])?;
        let is_gemma = self.metadata.value(MODEL).is_some_and(|model| model == "gemma4");
        let spaced = self.switch("add_space_prefix", !is_gemma)?;
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        decoders.extend(spaced.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
        let scheme = if spaced { "first" } else { "never" };
        self.metadata.only("tokenizer.ggml.metaspace.prepend_scheme", &[scheme])?;
        let mut stages = json!({
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false},
            "post_processor": self.post_processor(true)?,
            "decoder": {"type": "Sequence", "decoders": decoders},
        });
        if is_gemma {
            self.metadata.only("tokenizer.ggml.add_space_prefix", &[false])?;
            stages["normalizer"] = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
            stages["pre_tokenizer"] =
                json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
        }
        let unknown = self.named("unknown")?.map(|token| token.text);
        let has_bytes = self.tokens.iter().any(|token| token.text.starts_with("<0x"));
        let options = json!({"type": "BPE", "byte_fallback": has_bytes, "fuse_unk": true, "unk_token": unknown});
        let merges = if is_gemma { self.listed_merges()? } else { self.merges_by_score()? };
        Ok(Document { stages, model: Bpe { options, vocab: &self.ids, merges } })
    }

    /// SentencePiece joins the two neighbours that form the piece with the best score. Ties go to the longer halves,
    /// as in transformers.
    fn merges_by_score(&self) -> Result<Vec<(&str, &str)>> {
        let count = self.metadata.value(TOKENS).and_then(Value::as_array).map(Vec::len);
        let scores =
            list(self.metadata, SCORES, count, |score| score.as_f64().or_else(|| score.as_str()?.parse().ok()))?;
        let pieces: Vec<_> = self.tokens.iter().filter(|token| token.kind == Kind::Normal).collect();
        // A file that was converted from a tokenizer.json gives every piece the same score, but keeps their order.
        let flat = pieces.windows(2).all(|pair| scores[pair[0].id as usize] == scores[pair[1].id as usize]);
        let mut merges = Vec::new();
        for &Token { id, text, .. } in pieces {
            if text.len() > MAX_PIECE_BYTES {
                let why = format!("token {id} has {} bytes, over the limit of {MAX_PIECE_BYTES}", text.len());
                return Err(self.metadata.refuse(TOKENS, why));
            }
            let score = match flat {
                // Llama and Mistral list runs of spaces first, yet form them last.
                true if text.chars().all(|letter| letter == '▁') => f64::MIN,
                true => -f64::from(id),
                false => scores[id as usize],
            };
            let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            let halves = halves.filter(|(left, right)| self.ids.contains_key(left) && self.ids.contains_key(right));
            merges.extend(halves.map(|halves| (score, (halves.0.chars().count(), halves.1.chars().count()), halves)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
        Ok(merges.into_iter().map(|(_, _, halves)| halves).collect())
    }

    /// The stage that puts the start and end tokens around a prompt, where the file asks for them.
    fn post_processor(&self, adds_bos: bool) -> Result<Value> {
        let (mut template, mut marks) = (Vec::new(), json!({}));
        for (role, default) in [("bos", adds_bos), ("eos", false)] {
            let switch = format!("add_{role}_token");
            let wanted = self.switch(&switch, default)?;
            if self.switch(&switch, false)? && self.named(role)?.is_none() {
                let why = format!("{switch} is set, so it must be the id of a token");
                return Err(self.metadata.refuse(&format!("tokenizer.ggml.{role}_token_id"), why));
            }
            if let Some(token) = self.named(role)?.filter(|_| wanted) {
                template.push(json!({"SpecialToken": {"id": role, "type_id": 0}}));
                marks[role] = json!({"id": role, "ids": [token.id], "tokens": [token.text]});
            }
            template.extend((role == "bos").then(|| json!({"Sequence": {"id": "A", "type_id": 0}})));
        }
        Ok(json!({"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": marks}))
    }
}

fn whole(metadata: &Settings) -> Option<&str> {
    metadata.value(WHOLE_TOKENIZER)?.as_str().filter(|_| metadata.value(MODEL).is_some_and(|model| model == "none"))
}

/// A required array, with `count` entries if that is given.
fn list<'a, T>(
    metadata: &'a Settings,
    key: &str,
    count: Option<usize>,
    entry: impl Fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>> {
    let entries = metadata.value(key).and_then(Value::as_array).and_then(|list| list.iter().map(entry).collect());
    let entries: Vec<T> =
        entries.ok_or_else(|| metadata.refuse(key, "the tokenizer needs it, as a list of its type"))?;
    match count.filter(|&count| count != entries.len()) {
        Some(count) => Err(metadata.refuse(key, format_args!("it has {} entries for {count} tokens", entries.len()))),
        None => Ok(entries),
    }
}
