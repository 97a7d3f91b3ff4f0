//! Qwen3: Llama with normalized queries and keys.

use spillway_checkpoint::{Checkpoint, Result};

use crate::attention::AttentionBlock;
use crate::builder::{Style, decoder};
use crate::window::Windows;
use crate::{Model, feed};

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = Windows::in_late_layers(config)?;
    let attention = AttentionBlock { qk_norm: true, ..AttentionBlock::windowed(config, Some(128), windows)? };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        feed::append_dense(layer)
    })
}
