//! Cuts model metadata into chunks and puts it together again.

use prost::Message;
use sha2::{Digest, Sha256};

use crate::{MetadataChunk, ModelMetadata};

const CHUNK_BYTES: usize = 1 << 20;
const MAX_METADATA_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum MetadataError {
    #[error("the model card has {0} bytes, and the limit is {MAX_METADATA_BYTES}")]
    TooLarge(u64),
    #[error("the model card does not match its digest")]
    Digest,
    #[error("the model card cannot be decoded: {0}")]
    Decode(#[from] prost::DecodeError),
}

fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

impl ModelMetadata {
    /// At least one chunk, each with the metadata's digest.
    pub fn chunks(&self) -> Vec<MetadataChunk> {
        let bytes = self.encode_to_vec();
        let digest = digest(&bytes);
        let chunk =
            |data: &[u8]| MetadataChunk { digest: digest.clone(), total_bytes: bytes.len() as u64, data: data.into() };
        if bytes.is_empty() { vec![chunk(&[])] } else { bytes.chunks(CHUNK_BYTES).map(chunk).collect() }
    }
}

#[derive(Debug, Default)]
pub struct MetadataAssembler {
    bytes: Vec<u8>,
}

impl MetadataAssembler {
    /// Takes the next chunk. The last one yields the metadata, checked against its digest, and empties the assembler.
    pub fn push(&mut self, chunk: &MetadataChunk) -> Result<Option<ModelMetadata>, MetadataError> {
        if chunk.total_bytes > MAX_METADATA_BYTES {
            return Err(MetadataError::TooLarge(chunk.total_bytes));
        }
        self.bytes.extend_from_slice(&chunk.data);
        if (self.bytes.len() as u64) < chunk.total_bytes {
            return Ok(None);
        }
        let bytes = std::mem::take(&mut self.bytes);
        if digest(&bytes) != chunk.digest {
            return Err(MetadataError::Digest);
        }
        Ok(Some(ModelMetadata::decode(bytes.as_slice())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble(chunks: &[MetadataChunk]) -> Result<Option<ModelMetadata>, MetadataError> {
        let mut assembler = MetadataAssembler::default();
        chunks.iter().try_fold(None, |_, chunk| assembler.push(chunk))
    }

    fn metadata(bytes: usize) -> ModelMetadata {
        ModelMetadata { tokenizer_json: (0..bytes).map(|i| (i % 251) as u8).collect(), ..Default::default() }
    }

    #[test]
    fn metadata_of_any_size_comes_back_whole() {
        for bytes in [0, 1, CHUNK_BYTES - 4, CHUNK_BYTES * 5] {
            assert!(assemble(&metadata(bytes).chunks()).unwrap() == Some(metadata(bytes)), "{bytes} bytes");
        }
    }

    #[test]
    fn damaged_metadata_is_refused() {
        let mut chunks = metadata(CHUNK_BYTES * 2).chunks();
        assert!(assemble(&chunks[..2]).unwrap().is_none());
        chunks.swap(0, 1);
        assert!(matches!(assemble(&chunks), Err(MetadataError::Digest)));
        chunks[0].total_bytes = u64::MAX;
        assert!(matches!(assemble(&chunks), Err(MetadataError::TooLarge(_))));
    }
}
