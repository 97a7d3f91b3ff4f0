//! Qwen3-MoE: Qwen3 with experts in some or all layers.

use spillway_checkpoint::{Checkpoint, Result};

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::sliding_window::SlidingWindows;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = SlidingWindows::everywhere(config, SlidingWindows::switched_size(config)?)?;
    let attention = AttentionBlock { qk_norm: true, ..AttentionBlock::windowed(config, None, windows)? };
    let moe = MoeBlock::with_routing(config, "moe_intermediate_size", config.flag("norm_topk_prob")?)?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let step = config.size("decoder_sparse_step", Some(1))?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        let sparse = (layer.index + 1).is_multiple_of(step) && !dense_layers.contains(&layer.index);
        if sparse { moe.append(layer) } else { ffn::append_dense(layer) }
    })
}
