//! A model card, made ready for use.

use spillway_proto::{ModelCard, SamplingDefaults};

use crate::text::{ChatTemplate, Vocabulary};

pub struct Model {
    pub name: String,
    pub digest: String,
    pub vocabulary: Vocabulary,
    pub vocab_size: u32,
    /// Or why chat is not possible. Plain completions work all the same.
    pub template: Result<ChatTemplate, String>,
    pub stop_token_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// When the card was loaded, in seconds since 1970.
    pub created: i64,
}

impl Model {
    pub fn new(card: ModelCard, digest: String) -> Result<Self, String> {
        let vocabulary = Vocabulary::from_json(&card.tokenizer_json)
            .map_err(|error| format!("the model's tokenizer.json cannot be loaded: {error}"))?;
        let template = match &card.chat_template {
            Some(source) => ChatTemplate::new(source, card.special_tokens)
                .map_err(|error| format!("the model's chat template cannot be compiled: {error}")),
            None => Err("the model has no chat template".into()),
        };
        Ok(Self {
            name: card.name,
            digest,
            vocabulary,
            vocab_size: card.vocab_size,
            template,
            stop_token_ids: card.stop_token_ids,
            defaults: card.defaults.unwrap_or_default(),
            created: chrono::Utc::now().timestamp(),
        })
    }
}

/// Loads a card as a gateway would. It fails if nothing could be served, and otherwise says why chat could not be.
pub fn check_card(card: ModelCard) -> Result<Option<String>, String> {
    Ok(Model::new(card, String::new())?.template.err())
}
