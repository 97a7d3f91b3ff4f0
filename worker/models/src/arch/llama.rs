//! Llama and its kin, such as SmolLM2.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let attention = AttentionBlock::in_every_layer(checkpoint.config(), None)?;
    let style = Style { mlp_bias: checkpoint.config().flag("mlp_bias")?, ..Style::default() };
    decoder(checkpoint, style, &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
