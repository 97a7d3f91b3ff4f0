//! Llama and its kin, such as SmolLM2.

use spillway_checkpoint::{Checkpoint, Result};

use crate::attention::AttentionBlock;
use crate::builder::{Style, decoder};
use crate::{Model, feed};

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let attention = AttentionBlock::in_every_layer(checkpoint.config(), None)?;
    let style = Style { mlp_bias: checkpoint.config().flag("mlp_bias")?, ..Style::default() };
    decoder(checkpoint, style, &attention.rope, |layer| {
        attention.append(layer)?;
        feed::append_dense(layer)
    })
}
