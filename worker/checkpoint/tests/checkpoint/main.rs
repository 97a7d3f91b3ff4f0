//! Opens model folders written byte by byte.

mod folder;
mod generation;
mod gguf;
mod imports;
mod int4;
mod metadata;
mod mutations;
mod quantized;
mod refusals;
mod shards;
mod skipped;
mod weights;
