//! Qwen3: Llama with normalized queries and keys.

use spillway_checkpoint::{Checkpoint, Result};

use crate::attention::AttentionBlock;
use crate::builder::{Style, decoder};
use crate::{Model, feed};

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let attention = AttentionBlock { qk_norm: true, ..AttentionBlock::in_every_layer(checkpoint.config(), Some(128))? };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        feed::append_dense(layer)
    })
}
