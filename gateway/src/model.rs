//! A model metadata, made ready for use.

use std::sync::LazyLock;

use spillway_grammar::Grammars;
use spillway_proto::{ModelMetadata, SamplingDefaults};

use crate::chat::{Dialect, Marks, Parsers, Specials};
use crate::error::ApiError;
use crate::text::{ChatTemplate, Vocabulary};

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

pub struct Model {
    pub name: String,
    pub digest: String,
    pub vocabulary: Vocabulary,
    pub vocab_size: u32,
    /// Or why chat is not possible. Plain completions work all the same.
    pub template: Result<ChatTemplate, String>,
    pub dialect: Dialect,
    pub marks: Marks,
    pub specials: Specials,
    /// Made when a request first needs a grammar, which blocks that thread for up to a second.
    pub grammars: Lazy<Result<Grammars, spillway_grammar::Error>>,
    /// The card's, and those with which the template ends a turn.
    pub stop_token_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// When the card was loaded, in seconds since 1970.
    pub created: i64,
}

impl Model {
    pub fn new(metadata: ModelMetadata, digest: String, parsers: Parsers) -> Result<Self, String> {
        let vocabulary = Vocabulary::from_json(&metadata.tokenizer_json)
            .map_err(|error| format!("the model's tokenizer.json cannot be loaded: {error}"))?;
        vocabulary.expect_lossless()?;
        let template = match &metadata.chat_template {
            Some(source) => ChatTemplate::new(source, metadata.special_tokens)
                .map_err(|error| format!("the model's chat template cannot be compiled: {error}")),
            None => Err("the model has no chat template".into()),
        };
        let marks = Marks::new(vocabulary.tokenizer());
        let specials = Specials::new(vocabulary.tokenizer())
            .map_err(|error| format!("the model's special tokens cannot be searched for: {error}"))?;
        let dialect = template.as_ref().map(|template| Dialect::learn(template, &marks, parsers)).unwrap_or_default();
        let mut stop_token_ids = dialect.stop_ids(metadata.stop_token_ids, &marks);
        stop_token_ids.retain(|&id| id < metadata.vocab_size);
        let (tokenizer_json, vocab_size) = (metadata.tokenizer_json, metadata.vocab_size as usize);
        Ok(Self {
            name: metadata.name,
            digest,
            vocabulary,
            vocab_size: metadata.vocab_size,
            template,
            dialect,
            marks,
            specials,
            grammars: LazyLock::new(Box::new(move || Grammars::new(&tokenizer_json, vocab_size))),
            stop_token_ids,
            defaults: metadata.defaults.unwrap_or_default(),
            created: chrono::Utc::now().timestamp(),
        })
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate, ApiError> {
        self.template.as_ref().map_err(|why| ApiError::BadRequest(format!("{why}; use /v1/completions")))
    }
}

/// Loads a card as a gateway would. It fails if nothing could be served, and otherwise says why chat could not be.
pub fn check_metadata(metadata: ModelMetadata) -> Result<Option<String>, String> {
    Ok(Model::new(metadata, String::new(), Parsers::default())?.template.err())
}
