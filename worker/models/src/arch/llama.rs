//! Llama and its kin, such as SmolLM2.

use spillway_checkpoint::{Checkpoint, GgufSchema, Result, Schema};

use crate::builder::{Style, decoder};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn;
use crate::{Architecture, Model};

/// Other architectures are stored under this name too.
pub const GGUF: GgufSchema = GgufSchema { permuted_qk: true, rope_freqs: true, ..GgufSchema::named("llama") };

pub const LLAMA: Architecture = Architecture {
    schema: Schema { model_type: "llama", title: "Llama", gguf: GGUF, ..Schema::DEFAULT },
    ..Architecture::new("LlamaForCausalLM", build)
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let attention = AttentionBlock::in_every_layer(checkpoint.config())?;
    let style = Style { mlp_bias: checkpoint.config().flag("mlp_bias")?, ..Style::default() };
    decoder(checkpoint, style, &attention.rope, |layer| {
        attention.append(layer)?;
        ffn::append_dense(layer)
    })
}
