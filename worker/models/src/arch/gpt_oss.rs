//! gpt-oss: attention with sinks and a window in every other layer, and biased experts with a clamped activation.

use spillway_checkpoint::{Checkpoint, Result};
use spillway_ir::Activation;

use crate::Model;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;
use crate::layers::sliding_window::SlidingWindows;

const DEFAULTS: &str = r#"{
    "attention_bias": true, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "num_experts_per_tok": 4,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
}"#;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = &checkpoint.config().with_defaults(DEFAULTS)?;
    let windows = SlidingWindows::by_layer(config, SlidingWindows::size(config)?, |layer| layer.is_multiple_of(2))?;
    let attention = AttentionBlock { sinks: true, ..AttentionBlock::windowed(config, None, windows)? };
    let activation = Activation::Clamped {
        alpha: config.positive("swiglu_alpha", Some(1.702))? as f32,
        limit: config.positive("swiglu_limit", Some(7.0))? as f32,
    };
    let moe = MoeBlock { biased: true, activation, ..MoeBlock::read(config, "intermediate_size")? };
    decoder(checkpoint, Style { eps: 1e-5, ..Style::default() }, &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}
