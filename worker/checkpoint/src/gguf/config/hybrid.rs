//! The metadata of models with Gated DeltaNet layers.

use serde_json::Value;

use super::{INTERLEAVED_HEADS, Translation};
use crate::Result;

impl Translation<'_> {
    pub(super) fn delta(&mut self) -> Result<()> {
        const VALUES: &str = "ssm.inner_size";
        let key_heads = self.size("linear_num_key_heads", "ssm.group_count", None)?;
        let key_dim = self.size("linear_key_head_dim", "ssm.state_size", None)?;
        let heads = self.size("linear_num_value_heads", "ssm.time_step_rank", None)?;
        let values = self.keys.size(VALUES, None)?;
        if !values.is_multiple_of(heads) {
            return Err(self.keys.refuse(VALUES, format_args!("it must divide among the {heads} value heads")));
        }
        self.config["linear_value_head_dim"] = (values / heads).into();
        self.config[INTERLEAVED_HEADS] = (heads != key_heads).into();
        self.size("linear_conv_kernel_dim", "ssm.conv_kernel", None)?;
        self.size("full_attention_interval", "full_attention_interval", Some(4))?;
        self.storage.offset_norms = true;
        self.storage.fusions.extend([
            ("attn_qkv_gate", vec![("attn_qkv", 2 * key_heads * key_dim + values), ("attn_gate", values)]),
            ("ssm_beta_alpha", vec![("ssm_beta", heads), ("ssm_alpha", heads)]),
        ]);
        self.layer_types("attention.recurrent_layers", ["full_attention", "linear_attention"])
    }

    pub(super) fn flash_next(&mut self) -> Result<()> {
        self.delta()?;
        self.config["output_gate_type"] = "sigmoid".into();
        let streams = self.size("hc_count", "hyper_connection.count", None)?;
        let rank = self.size("hc_lowrank", "hyper_connection.low_rank", None)?;
        self.storage.fusions.extend([
            ("hc_attn_down_inject", vec![("hc_attn_down", rank), ("hc_attn_inject", streams)]),
            ("hc_ffn_down_inject", vec![("hc_ffn_down", rank), ("hc_ffn_inject", streams)]),
        ]);
        self.indexer()?;
        self.ngrams()
    }

    /// Nothing here is required, as a draft head has no use for it. The model asks for what it lacks.
    fn indexer(&mut self) -> Result<()> {
        const RATIOS: &str = "attention.compress_ratios";
        const RELEASED_RATIO: usize = 4;
        for (setting, key) in
            [("indexer_n_heads", "head_count"), ("indexer_head_dim", "key_length"), ("indexer_budget", "top_k")]
        {
            self.config[setting] = self.keys.get::<Value>(&format!("attention.indexer.{key}"))?.into();
        }
        let ratios = self.keys.get::<Vec<usize>>(RATIOS)?.unwrap_or_default();
        let mut sparse = ratios.into_iter().filter(|&ratio| ratio > 0);
        // Under a transformers that renames the sparse layers, the converter gives a ratio to the head at most.
        let first = sparse.next().unwrap_or(RELEASED_RATIO);
        if sparse.any(|ratio| ratio != first) {
            return Err(self.keys.refuse(RATIOS, "every sparse layer must have the same"));
        }
        self.config["indexer_compress_ratio"] = first.into();
        Ok(())
    }

    fn ngrams(&mut self) -> Result<()> {
        const LAYERS: &str = "ple.layers";
        let layer = match self.keys.get::<Vec<u32>>(LAYERS)?.as_deref() {
            None | Some([]) => return Ok(()),
            Some(&[layer]) => layer,
            Some(_) => return Err(self.keys.refuse(LAYERS, "a file has one n-gram table, so one layer can have it")),
        };
        self.config["ple_layer_ids"] = vec![u64::from(layer) + 1].into();
        let tokens = self.size("ngram_size", "ple.ngram_size", None)?;
        let heads = (tokens - 1) * self.size("heads_per_ngram", "ple.heads_per_ngram", None)?;
        let cols = self.keys.size("embedding_length_per_layer_input", None)?;
        self.config["ple_embed_dim"] = heads.saturating_mul(cols).into();
        self.config["eos_token_id"] = self.keys.get::<u32>("ple.eos_token_id")?.into();
        // These are read with the table.
        for constants in ["layer_multipliers", "head_offsets", "head_vocab_sizes"] {
            self.keys.get::<Vec<u64>>(&format!("ple.{constants}"))?;
        }
        self.size("ple_conv_kernel_size", "ple.conv_kernel", None).map(drop)
    }
}
