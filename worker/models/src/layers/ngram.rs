//! The hashed n-gram embedding, which some layers add to their streams before anything else.

use spillway_checkpoint::{NgramShape, NgramTable, Result, Settings};
use spillway_ir::{Ngram, NgramGate, Op};

use crate::Model;
use crate::builder::{Layer, expect_multiple};

const END: &str = "eos_token_id";

pub struct NgramBlock {
    /// Counted from 1.
    layers: Vec<usize>,
    shape: NgramShape,
    taps: usize,
    boundary: u32,
}

impl NgramBlock {
    /// `None` if no layer has one.
    pub fn read(config: &Settings) -> Result<Option<Self>> {
        let (layers, count) = (config.get::<Vec<usize>>("ple_layer_ids")?, config.size("num_hidden_layers", None)?);
        let Some(layers) = layers.filter(|layers| !layers.is_empty()) else { return Ok(None) };
        if !layers.iter().all(|layer| (1..=count).contains(layer)) {
            return Err(config.refuse("ple_layer_ids", format_args!("layers count from 1 to {count}")));
        }
        let tokens = config.size("ngram_size", None)?;
        if tokens == 1 {
            return Err(config.refuse("ngram_size", "an n-gram has at least 2 tokens"));
        }
        let heads = (tokens - 1) * config.size("heads_per_ngram", None)?;
        let width = config.size("ple_embed_dim", Some(config.size("hidden_size", None)?))?;
        expect_multiple(config, ("ple_embed_dim", width), ("the number of n-gram heads", heads))?;
        let ends = config.get::<Vec<u64>>(END).or_else(|_| config.get(END).map(|id| id.map(|id| vec![id])))?;
        let vocabulary = config.size("vocab_size", None)? as u64;
        let Some(boundary) = ends.and_then(|ids| ids.first().copied()).filter(|&id| id < vocabulary) else {
            return Err(config.refuse(END, "n-grams need a token of the vocabulary to start from"));
        };
        let (shape, taps) =
            (NgramShape { tokens, heads, cols: width / heads }, config.size("ple_conv_kernel_size", None)?);
        Ok(Some(Self { layers, shape, taps, boundary: boundary as u32 }))
    }

    /// Does nothing in the other layers.
    pub fn append(&self, layer: &mut Layer<'_>) -> Result<()> {
        let Some(hyper) = layer.style.hyper.filter(|_| self.layers.contains(&(layer.index + 1))) else {
            return Ok(());
        };
        let (NgramShape { tokens, heads, cols }, all) = (self.shape, hyper.count * layer.hidden);
        let NgramTable { table, multipliers, heads: rows } =
            layer.checkpoint.ngram_table(&layer.name("ple.ple_embedding"), self.shape)?;
        let found = layer.bf16_buffer(heads * cols);
        layer.push(Op::Ngram(Ngram { table, multipliers, heads: rows, boundary: self.boundary, out: found }));
        let input = layer.project(found, &[("ple.key_proj", all), ("ple.value_proj", layer.hidden)], false)?;
        let norm = |of: &str| layer.norm_weight(&layer.name(&format!("ple.norm_{of}.weight")), all);
        let gate = NgramGate {
            input,
            streams: hyper.count,
            key_norm: norm("key")?,
            query_norm: norm("query")?,
            conv_norm: norm("conv")?,
            eps: layer.eps,
            taps: self.taps,
            dilation: tokens,
            conv: layer.vector("ple.conv1d.weight", &[all, 1, self.taps])?,
            out: Model::HIDDEN,
        };
        layer.push(Op::NgramGate(gate));
        Ok(())
    }
}
