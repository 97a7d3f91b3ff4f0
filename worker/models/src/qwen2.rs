//! Qwen2 and Qwen2.5: Llama with biased queries, keys and values.

use spillway_checkpoint::{Checkpoint, Result};

use crate::attention::AttentionBlock;
use crate::builder::{Style, decoder};
use crate::window::Windows;
use crate::{Model, feed};

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let llama = AttentionBlock::windowed(config, None, Windows::in_late_layers(config)?)?;
    let attention = AttentionBlock { biased_in: true, biased_out: false, ..llama };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        feed::append_dense(layer)
    })
}
