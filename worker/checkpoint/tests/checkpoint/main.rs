//! Opens model folders written byte by byte.

mod card;
mod folder;
mod generation;
mod gguf;
mod imports;
mod mutations;
mod quantized;
mod refusals;
mod shards;
mod skipped;
mod weights;
