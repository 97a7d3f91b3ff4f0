//! Qwen2 and Qwen2.5: Llama with biased queries, keys and values.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::layers::sliding_window::SlidingWindows;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let llama = AttentionBlock::windowed(config, None, SlidingWindows::in_late_layers(config)?)?;
    let attention = AttentionBlock { biased_in: true, biased_out: false, ..llama };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
