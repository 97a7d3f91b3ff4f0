//! A worker's model card, as it arrives and as it is kept.

use std::sync::Arc;

use spillway_proto::{CardAssembler, CardChunk, CardError, CardParts};

/// A checked model card.
#[derive(Debug, Clone)]
pub struct Card {
    pub name: String,
    pub digest: String,
    pub chunks: Arc<[CardChunk]>,
    pub parts: CardParts,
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
        Ok(whole.map(|card| Card {
            parts: CardParts::of(&card),
            name: card.name,
            digest,
            chunks: std::mem::take(&mut self.chunks).into(),
        }))
    }
}
