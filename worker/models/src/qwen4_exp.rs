//! Qwen3.8-Flash-Next: Qwen3.6's blocks between hyper-connections, with sparse attention and an n-gram embedding.

use spillway_checkpoint::{Checkpoint, Result, Settings};

use crate::attention::{AttentionBlock, FULL_ATTENTION};
use crate::builder::{Style, decoder};
use crate::delta::DeltaBlock;
use crate::indexer::IndexerBlock;
use crate::ngram::NgramBlock;
use crate::streams::Streams;
use crate::{Model, draft, qwen3_5};

pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    let config = checkpoint.config();
    let dense = attention(config)?;
    let attention = AttentionBlock { indexer: Some(IndexerBlock::read(config, &dense.rope)?), ..dense };
    let (delta, moe) = (DeltaBlock::read(config, &["silu", "swish", "sigmoid"])?, qwen3_5::moe(config)?);
    // The release calls its sparse layers full, and transformers renames them.
    let attends = qwen3_5::attending_layers(config, &[FULL_ATTENTION, "indexed_attention"])?;
    let ngram = NgramBlock::read(config)?;
    decoder(checkpoint, style(config)?, &attention.rope, |layer| {
        ngram.iter().try_for_each(|ngram| ngram.append(layer))?;
        if attends(layer.index) {
            attention.append(layer)?
        } else {
            delta.append(layer)?
        }
        moe.append(layer)
    })
}

/// The head attends densely, which is exact within the indexer's budget and beyond it only changes what is drafted.
pub fn add_head(model: &mut Model, head: &Checkpoint) -> Result<()> {
    let (attention, moe) = (attention(head.config())?, qwen3_5::moe(head.config())?);
    draft::append_on_streams(model, head, style(head.config())?, |layer| {
        attention.append(layer)?;
        moe.append(layer)
    })
}

fn style(config: &Settings) -> Result<Style> {
    Ok(Style { norm_offset: 1.0, streams: Some(Streams::read(config)?), ..Style::LLAMA })
}

fn attention(config: &Settings) -> Result<AttentionBlock> {
    config.only("attention_bias", &[false])?;
    Ok(AttentionBlock { gated: true, qk_norm: true, ..AttentionBlock::read(config, Some(256), Some(1.0))? })
}
