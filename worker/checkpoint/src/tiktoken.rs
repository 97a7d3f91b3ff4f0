//! tiktoken's ranked pieces as a byte-level BPE, and Kimi's `tiktoken.model`, which lists nothing else.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use crate::gguf::PreTokenizer;
use crate::{Error, Result, Settings, files};

pub const FILE: &str = "tiktoken.model";
/// Deriving merges takes time with the square of a piece's length.
pub const MAX_PIECE_BYTES: usize = 512;
/// The file does not say how text is cut. This is the class in Moonshot's code that does.
const CLASS: &str = "TikTokenTokenizer";
/// They follow the pieces, whether or not they have names.
const SPECIAL_TOKENS: usize = 256;
const NAMES: &str = "added_tokens_decoder";

/// The text of a `tokenizer.json` that gives the same ids. `settings` are those of `tokenizer_config.json`.
pub fn read(path: &Path, settings: &Settings) -> Result<String> {
    if settings.get::<String>("tokenizer_class")?.as_deref() != Some(CLASS) {
        let why = format_args!("{FILE} is read only for Kimi's {CLASS}; add the model's tokenizer.json");
        return Err(settings.refuse("tokenizer_class", why));
    }
    let pieces = pieces(&files::read_text(path)?).map_err(|why| Error::new(path, why))?;
    let named = settings.get::<BTreeMap<usize, Map<String, Value>>>(NAMES)?.unwrap_or_default();
    let ids = pieces.len()..pieces.len() + SPECIAL_TOKENS;
    if !named.iter().all(|(id, token)| ids.contains(id) && token.get("content").is_some_and(Value::is_string)) {
        return Err(settings.refuse(NAMES, format_args!("each must have a content, and an id in {ids:?}")));
    }
    let added = Vec::from_iter(ids.clone().map(|id| match named.get(&id) {
        Some(token) => {
            added_token(id, token["content"].as_str().unwrap_or_default(), token.get("special") != Some(&json!(false)))
        }
        None => added_token(id, &format!("<|reserved_token_{id}|>"), true),
    }));
    let names = added.iter().map(|token| token["content"].as_str().unwrap_or_default().to_owned());
    let vocab =
        Map::from_iter(pieces.iter().map(|it| spelled(it)).chain(names).zip(0..).map(|(it, id)| (it, json!(id))));
    if vocab.len() != ids.end {
        return Err(Error::new(path, "a token is listed twice"));
    }
    Ok(tokenizer(&pieces, vocab, added, PreTokenizer::Kimi.pre_tokenizer()).to_string())
}

/// By rank. A line has a piece in base64, and its rank.
fn pieces(text: &str) -> std::result::Result<Vec<Vec<u8>>, String> {
    let piece = |(rank, line): (usize, &str)| {
        let bytes = line.trim().split_once(' ').filter(|(_, own)| own.parse() == Ok(rank)).and_then(|it| decoded(it.0));
        bytes.ok_or_else(|| format!("line {} must have 1 to {MAX_PIECE_BYTES} bytes in base64, and {rank}", rank + 1))
    };
    let pieces: Vec<_> = text.trim_end().lines().enumerate().map(piece).collect::<std::result::Result<_, _>>()?;
    if pieces.is_empty() { Err("it lists no tokens".into()) } else { Ok(pieces) }
}

/// A piece in base64, unless it is empty or too long.
pub fn decoded(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).ok().filter(|bytes| (1..=MAX_PIECE_BYTES).contains(&bytes.len()))
}

pub fn added_token(id: usize, text: &str, special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": special,
        "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
    })
}

/// A `tokenizer.json` that merges as tiktoken does these pieces, which are in the order of their ranks.
pub fn tokenizer(pieces: &[Vec<u8>], vocab: Map<String, Value>, added: Vec<Value>, pre_tokenizer: Value) -> Value {
    let ranks = HashMap::<&[u8], usize>::from_iter(pieces.iter().map(Vec::as_slice).zip(0..));
    // tiktoken joins the two neighbours that form the piece of the lowest rank.
    let mut merges = Vec::new();
    for piece in pieces {
        let halves = (1..piece.len()).map(|at| piece.split_at(at));
        let ranked = halves.filter_map(|(left, right)| Some(([ranks.get(left)?, ranks.get(right)?], [left, right])));
        merges.extend(BTreeMap::from_iter(ranked).into_values().map(|halves| json!(halves.map(spelled))));
    }
    let mut tokenizer = json!({
        "added_tokens": added,
        "decoder": pre_tokenizer["pretokenizers"][1],
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "ignore_merges": true},
    });
    (tokenizer["model"]["vocab"], tokenizer["model"]["merges"]) = (vocab.into(), merges.into());
    tokenizer
}

/// In GPT-2's alphabet, where printable bytes stand for themselves and the others follow in order from U+0100.
pub fn spelled(bytes: &[u8]) -> String {
    let letter = |&byte: &u8| match u32::from(byte) {
        code @ ..=0x20 => 0x100 + code,
        code @ 0x7f..=0xa0 => 0x121 + code - 0x7f,
        0xad => 0x143,
        code => code,
    };
    bytes.iter().map(letter).filter_map(char::from_u32).collect()
}
