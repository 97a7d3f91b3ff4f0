//! Mixtral: Mistral with experts.

use spillway_checkpoint::{Checkpoint, Result, Schema};

use super::llama;
use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;
use crate::layers::sliding_window::SlidingWindows;
use crate::{Architecture, Model, gguf};

pub const MIXTRAL: Architecture = Architecture {
    schema: Schema {
        model_type: "mixtral",
        title: "Mixtral",
        defaults: r#"{"num_key_value_heads": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}"#,
        renames: &[
            (".mlp.", ".block_sparse_moe."),
            (".gate_proj.", ".w1."),
            (".up_proj.", ".w3."),
            (".down_proj.", ".w2."),
        ],
        gguf: llama::GGUF,
        ..Schema::DEFAULT
    },
    gguf_keys: &[gguf::MOE_WITH_DENSE_WIDTH, gguf::OPTIONAL_WINDOW],
    gguf_matches: |keys| Ok(keys.nonzero("expert_count")?.is_some()),
    ..Architecture::new("MixtralForCausalLM", build)
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    config.only("attention_bias", &[false])?;
    let attention =
        AttentionBlock::windowed(config, SlidingWindows::everywhere(config, SlidingWindows::size(config)?)?)?;
    let moe = MoeBlock::read(config, "intermediate_size")?;
    decoder(checkpoint, Style::default(), &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}
