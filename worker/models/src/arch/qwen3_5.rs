//! Qwen3.5 and Qwen3.6, dense and MoE: Gated DeltaNet, with gated attention every few layers.

use spillway_checkpoint::{Checkpoint, Result, Settings};

use crate::Model;
use crate::builder::{Layer, Style, decoder, layer_types};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION};
use crate::layers::ffn::{self, MoeBlock};
use crate::layers::gated_delta::GatedDeltaBlock;
use crate::layers::mtp;

const STYLE: Style = Style { norm_offset: 1.0, ..Style::LLAMA };

pub fn build_dense(checkpoint: &Checkpoint) -> Result<Model> {
    build(checkpoint, ffn::append_dense)
}

pub fn build_moe(checkpoint: &Checkpoint) -> Result<Model> {
    let moe = moe(checkpoint.config())?;
    build(checkpoint, |layer| moe.append(layer))
}

/// The head's one layer has attention, and the model's kind of feed-forward block.
pub fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let attention = attention(head.config())?;
    let moe = model.architecture.contains("moe").then(|| moe(head.config())).transpose()?;
    mtp::append(model, head, STYLE, |layer| {
        attention.append(layer)?;
        if let Some(moe) = &moe { moe.append(layer) } else { ffn::append_dense(layer) }
    })
}

pub fn moe(config: &Settings) -> Result<MoeBlock> {
    let shared_width = Some(config.size("shared_expert_intermediate_size", None)?);
    Ok(MoeBlock { shared_width, ..MoeBlock::read(config, "moe_intermediate_size")? })
}

pub fn attention(config: &Settings) -> Result<AttentionBlock> {
    config.only("attn_output_gate", &[true])?;
    // For text the three axes of M-RoPE hold the same position, which makes it ordinary RoPE.
    Ok(AttentionBlock { gated: true, qk_norm: true, ..AttentionBlock::read(config, Some(256), Some(0.25))? })
}

/// Tells whether a layer has attention, which `layer_types` calls by any of `names`, rather than Gated DeltaNet.
pub fn attending_layers(config: &Settings, names: &[&str]) -> Result<impl Fn(usize) -> bool> {
    const LINEAR: &str = "linear_attention";
    let types = layer_types(config, &[names, &[LINEAR]].concat())?;
    let interval = config.size("full_attention_interval", Some(4))?;
    Ok(move |index: usize| types.as_ref().map_or((index + 1).is_multiple_of(interval), |types| types[index] != LINEAR))
}

fn build(checkpoint: &Checkpoint, ffn: impl Fn(&mut Layer<'_>) -> Result<()>) -> Result<Model> {
    let config = checkpoint.config();
    let attention = attention(config)?;
    let delta = GatedDeltaBlock::read(config, &["silu", "swish"])?;
    let attends = attending_layers(config, &[FULL_ATTENTION])?;
    decoder(checkpoint, STYLE, &attention.rope, |layer| {
        if attends(layer.index) {
            attention.append(layer)?
        } else {
            delta.append(layer)?
        }
        ffn(layer)
    })
}
