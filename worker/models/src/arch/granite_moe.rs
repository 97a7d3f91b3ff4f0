//! GraniteMoE: Llama with experts and four multipliers.

use spillway_checkpoint::{Checkpoint, ExpertStorage, GgufSchema, Result, Schema};

use super::llama;
use crate::builder::{Style, decoder};
use crate::gguf::{self, Mapping};
use crate::layers::attention::AttentionBlock;
use crate::layers::ffn::MoeBlock;
use crate::{Architecture, Model};

pub const GRANITE_MOE: Architecture = Architecture {
    schema: Schema {
        model_type: "granitemoe",
        title: "Granite",
        renames: &[
            (".mlp.experts.gate_up_proj", ".block_sparse_moe.input_linear.weight"),
            (".mlp.experts.down_proj", ".block_sparse_moe.output_linear.weight"),
            (".mlp.gate.", ".block_sparse_moe.router.layer."),
            (".mlp.", ".block_sparse_moe."),
        ],
        experts: ExpertStorage::Fused,
        // Unlike Refact's tokenizer, Granite's does not set digits apart.
        gguf: GgufSchema { name: "granitemoe", wrong_pre_tokenizer: Some(("refact", "gpt-2")), ..llama::GGUF },
        ..Schema::DEFAULT
    },
    own_settings: &[
        ("attention_multiplier", &[]),
        ("embedding_multiplier", &[1.0]),
        ("logits_scaling", &[1.0]),
        ("residual_multiplier", &[1.0]),
    ],
    gguf_keys: &[
        gguf::MOE_WITH_DENSE_WIDTH,
        ATTENTION_SCALE,
        Mapping::Factor("embedding_scale", "embedding_multiplier"),
        Mapping::Factor("residual_scale", "residual_multiplier"),
        Mapping::Factor("logit_scale", "logits_scaling"),
    ],
    ..Architecture::new("GraniteMoeForCausalLM", build)
};

/// A file without the key has the usual scale, where a config without the setting has 1.
const ATTENTION_SCALE: Mapping = Mapping::Custom {
    read: |reader| {
        let usual = (reader.storage.head_dim as f64).powf(-0.5);
        reader.config["attention_multiplier"] = reader.keys.nonzero("attention.scale")?.unwrap_or(usual).into();
        Ok(())
    },
    write: |writer| writer.factor("attention.scale", "attention_multiplier"),
};

fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let multiplier = |key| config.positive(key, Some(1.0)).map(|value| value as f32);
    let style = Style {
        embedding_scale: multiplier("embedding_multiplier")?,
        residual_scale: multiplier("residual_multiplier")?,
        logit_scale: multiplier("logits_scaling")?.recip(),
        ..Style::default()
    };
    let scale = multiplier("attention_multiplier")?;
    let attention = AttentionBlock { scale, ..AttentionBlock::in_every_layer(config)? };
    // Granite takes a softmax over the best logits, which equals normalizing the best of a full softmax.
    let moe = MoeBlock::read(config, "intermediate_size")?;
    decoder(checkpoint, style, &attention.rope, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}
