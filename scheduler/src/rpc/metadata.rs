//! A worker's model metadata, as it arrives and as it is kept.

use std::sync::Arc;

use spillway_proto::{MetadataAssembler, MetadataChunk, MetadataError, MetadataParts};

/// Model metadata that matches its digest.
#[derive(Debug, Clone)]
pub struct Metadata {
    pub name: String,
    pub digest: String,
    pub chunks: Arc<[MetadataChunk]>,
    pub parts: MetadataParts,
}

#[derive(Default)]
pub struct MetadataReader {
    assembler: MetadataAssembler,
    chunks: Vec<MetadataChunk>,
}

impl MetadataReader {
    /// The last chunk yields the metadata. That call takes long, as megabytes are hashed.
    pub fn push(&mut self, chunk: MetadataChunk) -> Result<Option<Metadata>, MetadataError> {
        let (whole, digest) = (self.assembler.push(&chunk)?, chunk.digest.clone());
        self.chunks.push(chunk);
        Ok(whole.map(|metadata| Metadata {
            parts: MetadataParts::of(&metadata),
            name: metadata.name,
            digest,
            chunks: std::mem::take(&mut self.chunks).into(),
        }))
    }
}
