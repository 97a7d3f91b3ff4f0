//! A model as the gateway knows it: its tokenizer, chat template and defaults, loaded from its metadata.

use std::sync::LazyLock;

use spillway_grammar::Grammars;
use spillway_proto::{ModelMetadata, SamplingDefaults};

use super::Parsers;
use super::caps::TemplateCaps;
use super::control_tokens::ControlTokens;
use super::images::ImageSupport;
use super::markers::MarkerTokens;
use super::template::ChatTemplate;
use crate::error::ApiError;
use crate::tokenizer::Vocabulary;

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

pub struct Model {
    pub name: String,
    pub digest: String,
    pub vocabulary: Vocabulary,
    pub vocab_size: u32,
    /// Or why chat is not possible. Plain completions work all the same.
    pub template: Result<ChatTemplate, String>,
    pub caps: TemplateCaps,
    /// Set if it is served with a vision tower.
    pub images: Option<ImageSupport>,
    pub markers: MarkerTokens,
    pub control_tokens: ControlTokens,
    /// Made when a request first needs a grammar, which blocks that thread for up to a second.
    pub grammars: Lazy<Result<Grammars, spillway_grammar::Error>>,
    /// The metadata's, and those with which the template ends a turn.
    pub stop_token_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// When the metadata was loaded, in seconds since 1970.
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
        let markers = MarkerTokens::new(vocabulary.tokenizer());
        let control_tokens = ControlTokens::new(vocabulary.tokenizer())
            .map_err(|error| format!("the model's special tokens cannot be searched for: {error}"))?;
        let caps =
            template.as_ref().map(|template| TemplateCaps::detect(template, &markers, parsers)).unwrap_or_default();
        let mut stop_token_ids = caps.stop_ids(metadata.stop_token_ids, &markers);
        stop_token_ids.retain(|&id| id < metadata.vocab_size);
        let (tokenizer_json, vocab_size) = (metadata.tokenizer_json, metadata.vocab_size as usize);
        Ok(Self {
            name: metadata.name,
            digest,
            images: ImageSupport::new(&metadata.image_preprocessor, &vocabulary)?,
            vocabulary,
            vocab_size: metadata.vocab_size,
            template,
            caps,
            markers,
            control_tokens,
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

/// Says why a chat template cannot be compiled, if it cannot.
pub fn check_template(source: &str) -> Result<(), String> {
    ChatTemplate::new(source, []).map(drop).map_err(|error| format!("it cannot be compiled: {error}"))
}

/// Loads a model as a gateway would. It fails if nothing could be served, and otherwise says why chat could not be.
pub fn check_metadata(metadata: ModelMetadata) -> Result<Option<String>, String> {
    Ok(Model::new(metadata, String::new(), Parsers::default())?.template.err())
}
