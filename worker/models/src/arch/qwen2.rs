//! Qwen2 and Qwen2.5: Llama with biased queries, keys and values.

use spillway_checkpoint::{Checkpoint, FtwSchema, GgufSchema, Result, Schema};

use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const QWEN2: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen2",
        title: "Qwen2",
        gguf: GgufSchema::named("qwen2"),
        ftw: Some(FtwSchema { qkv_bias: true, ..FtwSchema::DEFAULT }),
        ..Schema::DEFAULT
    },
    ..Architecture::new("Qwen2ForCausalLM", build)
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let plain = AttentionBlock::windowed(config, SlidingWindows::in_late_layers(config)?)?;
    let attention = AttentionBlock { biased_in: true, biased_out: false, ..plain };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
