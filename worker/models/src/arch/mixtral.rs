//! Mixtral: Mistral with experts.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;
use crate::layers::sliding_window::SlidingWindows;

const DEFAULTS: &str = r#"{"num_key_value_heads": 8, "num_experts_per_tok": 2, "rope_theta": 1e6}"#;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = &checkpoint.config().with_defaults(DEFAULTS)?;
    config.only("attention_bias", &[false])?;
    let attention =
        AttentionBlock::windowed(config, None, SlidingWindows::everywhere(config, SlidingWindows::size(config)?)?)?;
    let moe = MoeBlock::read(config, "intermediate_size")?;
    decoder(checkpoint, Style { eps: 1e-5, ..Style::default() }, &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}
