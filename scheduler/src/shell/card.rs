//! A worker's model card, as it arrives and as it is kept.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use spillway_proto::{CardAssembler, CardChunk, CardError, ModelCard};

/// A checked model card.
#[derive(Debug, Clone)]
pub struct Card {
    pub name: String,
    pub digest: String,
    pub chunks: Arc<[CardChunk]>,
    /// A hash of each part, to say how two cards differ.
    parts: [(&'static str, u64); 3],
}

impl Card {
    fn new(card: ModelCard, digest: String, chunks: Vec<CardChunk>) -> Self {
        fn hash(part: impl Hash) -> u64 {
            let mut hasher = DefaultHasher::new();
            part.hash(&mut hasher);
            hasher.finish()
        }
        let parts = [
            ("tokenizer", hash((&card.tokenizer_json, card.vocab_size))),
            ("chat template", hash(&card.chat_template)),
            ("stop tokens", hash(&card.stop_token_ids)),
        ];
        Self { name: card.name, digest, chunks: chunks.into(), parts }
    }

    /// The first part in which the cards differ.
    pub fn difference(&self, other: &Self) -> &'static str {
        let differing = self.parts.iter().zip(&other.parts).find(|(own, other)| own != other);
        differing.map_or("special tokens or sampling defaults", |(&(part, _), _)| part)
    }
}

#[derive(Default)]
pub struct CardReader {
    assembler: CardAssembler,
    chunks: Vec<CardChunk>,
}

impl CardReader {
    /// The last chunk yields the card. That one takes long, as megabytes are hashed.
    pub fn push(&mut self, chunk: CardChunk) -> Result<Option<Card>, CardError> {
        let (whole, digest) = (self.assembler.push(&chunk)?, chunk.digest.clone());
        self.chunks.push(chunk);
        Ok(whole.map(|card| Card::new(card, digest, std::mem::take(&mut self.chunks))))
    }
}
