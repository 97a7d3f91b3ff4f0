//! Qwen3.8-Flash-Next: Qwen3.6's blocks between hyper-connections, with sparse attention and an n-gram embedding.

use spillway_checkpoint::{Checkpoint, Result, Settings};

use crate::Model;
use crate::arch::qwen3_5;
use crate::builder::{Style, decoder};
use crate::layers::attention::{AttentionBlock, FULL_ATTENTION};
use crate::layers::gated_delta::GatedDeltaBlock;
use crate::layers::hyper_connection::HyperConnections;
use crate::layers::indexer::IndexerBlock;
use crate::layers::mtp;
use crate::layers::ngram::NgramBlock;

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let dense = attention(config)?;
    let attention = AttentionBlock { indexer: Some(IndexerBlock::read(config, &dense.rope)?), ..dense };
    let (delta, moe) = (GatedDeltaBlock::read(config, &["silu", "swish", "sigmoid"])?, qwen3_5::moe(config)?);
    // The release calls its sparse layers full, and transformers renames them.
    let attends = qwen3_5::attending_layers(config, &[FULL_ATTENTION, "indexed_attention"])?;
    let ngram = NgramBlock::read(config)?;
    decoder(checkpoint, style(config)?, &attention.rope, |layer| {
        if let Some(ngram) = &ngram {
            ngram.append(layer)?;
        }
        if attends(layer.index) {
            attention.append(layer)?
        } else {
            delta.append(layer)?
        }
        moe.append(layer)
    })
}

/// The head attends densely, which is exact within the indexer's budget and beyond it only changes what is drafted.
pub fn add_mtp(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let (attention, moe) = (attention(head.config())?, qwen3_5::moe(head.config())?);
    mtp::append_hyper_connected(model, head, style(head.config())?, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

fn style(config: &Settings) -> Result<Style> {
    Ok(Style { norm_offset: 1.0, hyper: Some(HyperConnections::read(config)?), ..Style::LLAMA })
}

fn attention(config: &Settings) -> Result<AttentionBlock> {
    config.only("attention_bias", &[false])?;
    Ok(AttentionBlock { gated: true, qk_norm: true, ..AttentionBlock::read(config, Some(256), Some(1.0))? })
}
