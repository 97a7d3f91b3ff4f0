//! `tekken.json`, Mistral's own file: tiktoken's ranked pieces, after a block of special tokens.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{PATTERN, template};
use crate::gguf::PreTokenizer;
use crate::tiktoken::{self, MAX_PIECE_BYTES, spelled};
use crate::{Error, Result, files};

pub const FILE: &str = "tekken.json";
/// The tokens that templates know by name.
pub const NAMED: [(&str, &str); 4] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("pad_token", "<pad>"), ("unk_token", "<unk>")];
/// The special tokens of the files that list none.
const FIRST_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const MAX_SPECIAL_TOKENS: usize = 1 << 16;

#[derive(Deserialize)]
struct Tekken {
    config: Config,
    vocab: Vec<Piece>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    version: String,
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct Piece {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    rank: usize,
    token_str: String,
}

/// The text of a `tokenizer.json` that gives the same ids, and any chat template that goes with it.
pub fn read(path: &Path) -> Result<(String, Option<String>)> {
    let tekken: Tekken = files::parse_json(path, &files::read_text(path)?)?;
    let reasons = tekken.special_tokens.iter().flatten().any(|token| token.token_str == "[THINK]");
    let template = template::of_version(&tekken.config.version, reasons);
    Ok((tekken.converted().map_err(|why| Error::new(path, why))?.to_string(), template))
}

impl Tekken {
    fn converted(self) -> std::result::Result<Value, String> {
        let (specials, pieces) = (self.special_tokens()?, self.pieces()?);
        let texts = specials.iter().cloned().chain(pieces.iter().map(|piece| spelled(piece)));
        let vocab = Map::from_iter(texts.zip(0..).map(|(text, id)| (text, json!(id))));
        if vocab.len() != self.config.default_vocab_size {
            return Err("a token is listed twice".into());
        }
        let added = Vec::from_iter(specials.iter().enumerate().map(|(id, text)| tiktoken::added_token(id, text, true)));
        let mut pre_tokenizer = PreTokenizer::Tekken.pre_tokenizer();
        pre_tokenizer.pointer_mut(PATTERN).into_iter().for_each(|it| *it = self.config.pattern.as_str().into());
        let (role, start) = NAMED[0];
        let id = vocab.get(start).ok_or(format!("special_tokens lacks {start}"))?;
        let template = json!([{"SpecialToken": {"id": role, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let marks = json!({role: {"id": role, "ids": [id], "tokens": [start]}});
        let mut tokenizer = tiktoken::tokenizer(&pieces, vocab, added, pre_tokenizer);
        tokenizer["post_processor"] =
            json!({"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": marks});
        Ok(tokenizer)
    }

    /// By id, with a filler for each that has no name.
    fn special_tokens(&self) -> std::result::Result<Vec<String>, String> {
        let count = self.config.default_num_special_tokens;
        let named: BTreeMap<usize, &str> = match &self.special_tokens {
            Some(listed) => listed.iter().map(|token| (token.rank, token.token_str.as_str())).collect(),
            None => FIRST_SPECIAL_TOKENS.split_whitespace().enumerate().collect(),
        };
        if count > MAX_SPECIAL_TOKENS || named.last_key_value().is_some_and(|(&last, _)| last >= count) {
            return Err(format!(
                "default_num_special_tokens is {count}: it must cover them, up to {MAX_SPECIAL_TOKENS}"
            ));
        }
        Ok((0..count).map(|id| named.get(&id).map_or_else(|| format!("<SPECIAL_{id}>"), |&it| it.into())).collect())
    }

    /// By rank. The file lists more than the model has.
    fn pieces(&self) -> std::result::Result<Vec<Vec<u8>>, String> {
        let size = self.config.default_vocab_size;
        let used = size.checked_sub(self.config.default_num_special_tokens).and_then(|count| self.vocab.get(..count));
        let used = used.ok_or(format!("default_vocab_size is {size}, but vocab has {} entries", self.vocab.len()))?;
        let bytes = |(rank, piece): (usize, &Piece)| {
            let bytes = tiktoken::decoded(&piece.token_bytes);
            let why =
                || format!("entry {rank} of vocab must have that rank, and 1 to {MAX_PIECE_BYTES} bytes in base64");
            bytes.filter(|_| piece.rank == rank).ok_or_else(why)
        };
        used.iter().enumerate().map(bytes).collect()
    }
}
