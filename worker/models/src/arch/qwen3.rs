//! Qwen3: Llama with normalized queries and keys.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::layers::sliding_window::SlidingWindows;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = SlidingWindows::in_late_layers(config)?;
    let attention = AttentionBlock { qk_norm: true, ..AttentionBlock::windowed(config, Some(128), windows)? };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
