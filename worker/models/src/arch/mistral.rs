//! Mistral and Ministral: Llama with a sliding window.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::layers::sliding_window::SlidingWindows;

const DEFAULTS: &str = r#"{"num_key_value_heads": 8, "sliding_window": 4096}"#;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = &checkpoint.config().with_defaults(DEFAULTS)?;
    config.only("attention_bias", &[false])?;
    let windows = SlidingWindows::by_layer(config, SlidingWindows::size(config)?, |_| true)?;
    let attention = AttentionBlock::windowed(config, None, windows)?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
