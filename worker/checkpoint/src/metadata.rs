//! What turns text into tokens and back, and how the publisher means the model to be sampled.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, Result, Settings, chat_template, files, generation, tekken, tiktoken};

/// The first of these that a folder has is its tokenizer.
pub const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", tekken::FILE, tiktoken::FILE];

/// The files beside the weights or a GGUF's metadata, with their various spellings resolved.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelMetadata {
    /// The bytes of `tokenizer.json`, with `tokenizer_config.json`'s added tokens and Tekken's right split pattern.
    pub tokenizer: Vec<u8>,
    /// The tokenizer's largest id plus one.
    pub vocabulary: usize,
    /// Jinja source. A base model has none, and a blank one would drop every message.
    pub chat_template: Option<String>,
    /// Text by the name that templates use: `bos_token`, `eos_token` and so on.
    pub special_tokens: BTreeMap<String, String>,
    /// Ids that end a reply, in rising order.
    pub stop_ids: Vec<u32>,
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// Added to the logit of a token id.
    pub logit_bias: BTreeMap<u32, f32>,
    pub stop_strings: Vec<String>,
    /// The output limit of a request that gives none.
    pub max_new_tokens: Option<u32>,
}

impl ModelMetadata {
    pub(crate) fn read(folder: &Path, config: &Settings) -> Result<Self> {
        let listed = TOKENIZER_FILES.into_iter().find(|name| files::is_listed(&folder.join(name)));
        let (path, is_native) = (folder.join(listed.unwrap_or(TOKENIZER_FILES[0])), listed == Some(tekken::FILE));
        let settings = Settings::read_optional(&folder.join("tokenizer_config.json"))?;
        let (mut text, implied) = match listed {
            Some(tekken::FILE) => tekken::read(&path)?,
            Some(tiktoken::FILE) => (tiktoken::read(&path, &settings)?, None),
            _ => (files::read_text(&path)?, None),
        };
        let mut tokenizer: Tokenizer = files::parse_json(&path, &text)?;
        if tokenizer.add_tokens_of(&settings)? {
            let mut whole: Map<String, Value> = files::parse_json(&path, &text)?;
            whole.insert("added_tokens".into(), json!(tokenizer.added_tokens));
            text = Value::Object(whole).to_string();
        }
        let largest = tokenizer.tokens().map(|(_, id)| id).max().and_then(|id| u32::try_from(id).ok());
        let largest = largest.ok_or_else(|| Error::new(&path, "the vocabulary is empty or has ids beyond 32 bits"))?;

        let generation = generation::settings(folder)?;
        let defaults = generation::read(&generation, largest).map_err(Error::of_generation_setting)?;
        let mut special_tokens = special_tokens(folder, &settings)?;
        for (role, text) in tekken::NAMED.into_iter().filter(|_| is_native) {
            special_tokens.entry(role.into()).or_insert(text.into());
        }
        let id_of = |wanted: &str| tokenizer.tokens().find(|(text, _)| *text == wanted).map(|(_, id)| id);
        let corrected = (!is_native && tekken::is_tekken(largest, id_of)).then(|| tekken::corrected(&text)).flatten();
        let eos = special_tokens.get("eos_token").and_then(|eos| id_of(eos));
        let mut stop_ids: BTreeSet<u32> = eos.map(|id| id as u32).into_iter().collect();
        stop_ids.extend(generation::token_ids(config, "eos_token_id", largest)?);
        stop_ids.extend(&defaults.stop_ids);
        stop_ids.extend(tokenizer.special_stops(&defaults.stop_strings, &generation)?);

        Ok(Self {
            tokenizer: corrected.unwrap_or(text).into_bytes(),
            vocabulary: largest as usize + 1,
            chat_template: chat_template::read(folder, &settings)?.or(implied),
            special_tokens,
            stop_ids: stop_ids.into_iter().collect(),
            ..defaults
        })
    }
}

/// The parts of `tokenizer.json` that hold ids.
#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: TokenizerModel,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct AddedToken {
    id: u64,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

#[derive(Deserialize)]
struct TokenizerModel {
    /// Ids by text or, for Unigram, `[text, score]` pairs in order of id.
    vocab: Value,
}

impl Tokenizer {
    /// Added tokens come first, as they take precedence.
    fn tokens(&self) -> impl Iterator<Item = (&str, u64)> {
        let added = self.added_tokens.iter().map(|token| (token.content.as_str(), token.id));
        let mapped = self.model.vocab.as_object().into_iter().flatten();
        let listed = self.model.vocab.as_array().into_iter().flatten().zip(0..);
        added
            .chain(mapped.filter_map(|(text, id)| Some((text.as_str(), id.as_u64()?))))
            .chain(listed.filter_map(|(pair, id)| Some((pair[0].as_str()?, id))))
    }

    /// Adds the tokens that only `added_tokens_decoder` has, and says whether there were any. As in transformers, its
    /// ids only give their order: a token keeps the id that the vocabulary has for it, or else takes the next.
    fn add_tokens_of(&mut self, settings: &Settings) -> Result<bool> {
        let listed = settings.get::<BTreeMap<u64, AddedToken>>("added_tokens_decoder")?.unwrap_or_default();
        let mut known = HashSet::<_>::from_iter(self.added_tokens.iter().map(|token| token.content.clone()));
        let is_new = |token: &AddedToken| !token.content.is_empty() && known.insert(token.content.clone());
        let mut new = Vec::from_iter(listed.into_values().filter(is_new));
        if new.is_empty() {
            return Ok(false);
        }
        let ids = HashMap::<_, _>::from_iter(self.tokens());
        let mut last = ids.values().copied().max().unwrap_or_default();
        for token in &mut new {
            token.id = ids.get(token.content.as_str()).copied().unwrap_or_else(|| {
                last = last.saturating_add(1);
                last
            });
        }
        self.added_tokens.extend(new);
        Ok(true)
    }

    /// The special tokens that hold a stop string. Replies leave their text out, so only their ids can end one.
    fn special_stops(&self, stops: &[String], generation: &Settings) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for AddedToken { id, content, .. } in
            self.added_tokens.iter().filter(|token| token.special && !token.content.is_empty())
        {
            if stops.iter().any(|stop| content.contains(stop)) {
                ids.push(*id as u32);
            } else if stops.iter().any(|stop| stop.contains(content)) {
                let why = format!("a stop string cannot join the special token {content} to other text; list it alone");
                return Err(generation.refuse("stop_strings", why));
            }
        }
        Ok(ids)
    }
}

fn special_tokens(folder: &Path, settings: &Settings) -> Result<BTreeMap<String, String>> {
    let map = Settings::read_optional(&folder.join("special_tokens_map.json"))?;
    // The later file wins. transformers lets the map override only a config from before `added_tokens_decoder`.
    let sources = if settings.value("added_tokens_decoder").is_some() { [&map, settings] } else { [settings, &map] };
    let named = sources.into_iter().flat_map(Settings::entries).filter(|(key, _)| key.ends_with("_token"));
    let text = |token: &Value| token.get("content").unwrap_or(token).as_str().map(String::from);
    Ok(named.filter_map(|(key, token)| Some((key.clone(), text(token)?))).collect())
}
