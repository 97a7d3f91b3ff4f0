//! GraniteMoE: Llama with experts and four multipliers.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let multiplier = |key| config.positive(key, Some(1.0)).map(|value| value as f32);
    let style = Style {
        embedding_scale: multiplier("embedding_multiplier")?,
        residual_scale: multiplier("residual_multiplier")?,
        logit_scale: multiplier("logits_scaling")?.recip(),
        ..Style::default()
    };
    let scale = multiplier("attention_multiplier")?;
    let attention = AttentionBlock { scale, ..AttentionBlock::in_every_layer(config, None)? };
    // Granite takes a softmax over the best logits, which equals normalizing the best of a full softmax.
    let moe = MoeBlock::read(config, "intermediate_size")?;
    decoder(checkpoint, style, &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}
