//! Qwen3: Llama with normalized queries and keys.

use spillway_checkpoint::{Checkpoint, FtwSchema, GgufSchema, Result, Schema};

use crate::builder::{Style, decoder};
use crate::layers::attention::{AttentionBlock, QkNorms};
use crate::layers::ffn;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model};

pub const QWEN3: Architecture = Architecture {
    schema: Schema {
        model_type: "qwen3",
        title: "Qwen3",
        defaults: r#"{"head_dim": 128}"#,
        gguf: GgufSchema::named("qwen3"),
        ftw: Some(FtwSchema::DEFAULT),
        ..Schema::DEFAULT
    },
    ..Architecture::new("Qwen3ForCausalLM", build)
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let windows = SlidingWindows::in_late_layers(config)?;
    let attention = AttentionBlock { qk_norm: QkNorms::PerHead, ..AttentionBlock::windowed(config, windows)? };
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
