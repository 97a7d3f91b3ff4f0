//! Tells what two sets of model metadata differ in.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use prost::Message;

use crate::ModelMetadata;

/// A hash of each part of metadata that shapes a request. If cards of one name agree in all, only their weights differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MetadataParts([(&'static str, u64); 5]);

impl MetadataParts {
    pub fn of(metadata: &ModelMetadata) -> Self {
        Self([
            ("tokenizer", hash((&metadata.tokenizer_json, metadata.vocab_size))),
            ("chat template", hash(&metadata.chat_template)),
            ("stop tokens", hash(&metadata.stop_token_ids)),
            ("special tokens", hash(&metadata.special_tokens)),
            ("sampling defaults", hash(metadata.defaults.as_ref().map(Message::encode_to_vec))),
        ])
    }

    /// The first part in which two different cards of one name differ.
    pub fn difference(&self, other: &Self) -> &'static str {
        self.0.iter().zip(&other.0).find(|(own, other)| own != other).map_or("weights", |(&(part, _), _)| part)
    }
}

fn hash(part: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(part)
}
