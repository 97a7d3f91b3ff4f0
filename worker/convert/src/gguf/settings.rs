//! A model's settings as GGUF's metadata. What the metadata cannot say is refused, since it would be lost unseen.

use std::fmt::Display;

use spillway_checkpoint::ROPE_FREQS;
use spillway_ir::{Activation, Attention, GatedDelta, Op};

use super::header::Metadata;
use crate::canonical::EMBEDDING;
use crate::rotary::Rotary;
use crate::{CanonicalModel, Error, Planner, Result};

pub fn architecture(source: &CanonicalModel) -> Result<&'static str> {
    Ok(match source.architecture.as_str() {
        "llama" | "mistral" | "ministral" | "mixtral" => "llama",
        "granitemoe" => "granitemoe",
        "gpt_oss" => "gpt-oss",
        "qwen2" => "qwen2",
        "qwen3" => "qwen3",
        "qwen3_moe" => "qwen3moe",
        "qwen3_5" => "qwen35",
        "qwen3_5_moe" => "qwen35moe",
        "qwen4_exp" => "qwen4exp",
        other => return Err(inexpressible(format_args!("the architecture {other}"))),
    })
}

fn inexpressible(what: impl Display) -> Error {
    Error::new(format_args!("GGUF cannot describe {what}, so the model would change; choose a safetensors format"))
}

struct Description<'a, 'b> {
    source: &'a CanonicalModel,
    architecture: &'a str,
    attention: &'a Attention,
    keys: &'a mut Metadata,
    planner: &'a mut Planner<'b>,
}

/// Also returns the divisors of the rotary frequencies, if the file needs that tensor.
pub fn describe(
    source: &CanonicalModel,
    architecture: &str,
    keys: &mut Metadata,
    planner: &mut Planner<'_>,
) -> Result<Option<Vec<f32>>> {
    let attention = source.attentions().next().ok_or_else(|| inexpressible("a model without attention"))?;
    keys.prefix = format!("{architecture}.");
    let mut description = Description { source, architecture, attention, keys, planner };
    description.trunk()?;
    description.ffn()?;
    description.windows()?;
    if source.is_hybrid() {
        description.delta(source.delta().ok_or_else(|| inexpressible("this family without a DeltaNet layer"))?)?;
    }
    match architecture {
        "granitemoe" => description.multipliers()?,
        "qwen4exp" => description.flash_next()?,
        _ => {}
    }
    let divisors = description.rotary();
    keys.prefix.clear();
    divisors
}

impl Description<'_, '_> {
    /// For each block, its attention if it has one. A draft head's is the last.
    fn blocks(&self) -> Vec<Option<&Attention>> {
        let mixers = self.source.program.ops.iter().filter_map(|op| match op {
            Op::Attention(attention) => Some(Some(attention)),
            Op::GatedDelta(_) => Some(None),
            _ => None,
        });
        mixers.chain(self.source.has_draft_head().then_some(Some(self.attention))).collect()
    }

    fn trunk(&mut self) -> Result<()> {
        let (embedding, attention) = (&self.source.weight(EMBEDDING)?.matrix, self.attention);
        let blocks = self.blocks().len();
        self.keys.set("block_count", blocks);
        self.keys.set_any("nextn_predict_layers", self.source.has_draft_head().then_some(1_u32));
        let context = self.source.config.size("max_position_embeddings", None)?;
        self.keys.set("context_length", context.min(self.source.max_context));
        self.keys.set("vocab_size", embedding.rows);
        self.keys.set("embedding_length", embedding.cols);
        self.keys.set("attention.head_count", attention.heads);
        self.keys.set("attention.head_count_kv", attention.kv_heads);
        self.keys.set("attention.key_length", attention.head_dim);
        self.keys.set("attention.value_length", attention.head_dim);
        self.keys.set("attention.layer_norm_rms_epsilon", attention.eps);
        Ok(())
    }

    fn ffn(&mut self) -> Result<()> {
        let ops = || self.source.program.ops.iter();
        let dense = ops().find_map(|op| if let Op::Ffn(ffn) = op { Some(ffn.mlp.gate.rows) } else { None });
        let Some(moe) = ops().find_map(|op| if let Op::Moe(moe) = op { Some(moe) } else { None }) else {
            if self.architecture == "qwen3moe" {
                return Err(inexpressible("a Qwen3-MoE without experts"));
            }
            self.keys.set_any("feed_forward_length", dense);
            return Ok(());
        };
        if !moe.normalize {
            return Err(inexpressible("routing without norm_topk_prob"));
        }
        let expert = &moe.experts[0];
        if matches!(expert.activation, Activation::Clamped { alpha, limit } if (alpha, limit) != (1.702, 7.0)) {
            return Err(inexpressible("a swiglu_alpha other than 1.702, or a swiglu_limit other than 7"));
        }
        if dense.is_some() {
            self.planner.note("llama.cpp does not load a Qwen3-MoE that has dense layers");
        }
        let width = expert.gate.rows;
        self.keys.set("feed_forward_length", self.source.config.size("intermediate_size", Some(width))?);
        self.keys.set("expert_count", moe.experts.len());
        self.keys.set("expert_used_count", moe.top_k);
        let has_own_key = !matches!(self.architecture, "llama" | "granitemoe");
        self.keys.set_any("expert_feed_forward_length", has_own_key.then_some(width));
        self.keys.set_any("expert_shared_feed_forward_length", moe.shared.as_ref().map(|shared| shared.mlp.gate.rows));
        Ok(())
    }

    fn windows(&mut self) -> Result<()> {
        let slides: Vec<bool> = self.source.attentions().map(|attention| attention.window.is_some()).collect();
        let window = self.source.attentions().find_map(|attention| attention.window);
        let (size, is_usual) = match (self.architecture, window) {
            // The key is required, and a window that spans the context is none.
            ("gpt-oss", None) => (1 << 24, true),
            ("gpt-oss", Some(size)) => {
                (size, slides.iter().zip(0..).all(|(&slides, layer)| slides == (layer % 2 == 0)))
            }
            (_, None) => return Ok(()),
            ("llama", Some(size)) => (size, !slides.contains(&false)),
            _ => return Err(inexpressible("a sliding window in this architecture")),
        };
        if self.architecture == "llama" || !is_usual {
            self.planner.note(format_args!("llama.cpp ignores this model's window, so it differs past {size} tokens"));
        }
        self.keys.set("attention.sliding_window", size);
        self.keys.set_any("attention.sliding_window_pattern", (!is_usual).then_some(slides));
        Ok(())
    }

    fn rotary(&mut self) -> Result<Option<Vec<f32>>> {
        let (rotary, frequencies) = (Rotary::read(self.source)?, &self.attention.frequencies);
        self.keys.set("rope.dimension_count", 2 * frequencies.len());
        self.keys.set("rope.freq_base", rotary.theta as f32);
        let sections = rotary.sections.iter().flatten().chain(&[0; 4]).take(4).map(|&size| size as i32);
        self.keys.set_any("rope.dimension_sections", rotary.sections.is_some().then(|| Vec::from_iter(sections)));
        let number = |key| Ok::<_, Error>(rotary.scaling.get::<f32>(key)?.filter(|&value| value != 0.0));
        match rotary.kind.as_str() {
            "linear" => {
                self.keys.set("rope.scaling.type", "linear");
                self.keys.set_any("rope.scaling.factor", number("factor")?);
            }
            "yarn" => {
                let longest = self.source.config.size("max_position_embeddings", None)?;
                let factor = number("factor")?.unwrap_or(longest as f32 / rotary.original_context as f32);
                self.keys.set("rope.scaling.type", "yarn");
                self.keys.set("rope.scaling.factor", factor);
                self.keys.set("rope.scaling.original_context_length", rotary.original_context);
                self.keys.set_any("rope.scaling.yarn_beta_fast", number("beta_fast")?);
                self.keys.set_any("rope.scaling.yarn_beta_slow", number("beta_slow")?);
                self.keys.set("rope.scaling.yarn_truncate", rotary.scaling.get("truncate")?.unwrap_or(true));
                let (scale, usual) = (self.attention.rotary_scale, 0.1 * factor.max(1.0).ln() + 1.0);
                self.keys.set_any("rope.scaling.yarn_attn_factor", ((scale - usual).abs() > 1e-5).then_some(scale));
            }
            "llama3" if matches!(self.architecture, "llama" | "granitemoe") => {
                return Ok(Some(rotary.unscaled().zip(frequencies.iter()).map(|(plain, used)| plain / used).collect()));
            }
            "default" => {}
            kind => return Err(inexpressible(format_args!("the rope type {kind} in this architecture"))),
        }
        let checkpoint = &self.source.checkpoint;
        let stored = checkpoint.contains(ROPE_FREQS).then(|| checkpoint.vector(ROPE_FREQS, &[frequencies.len()]));
        Ok(stored.transpose()?.map(|divisors| divisors.to_vec()))
    }

    fn multipliers(&mut self) -> Result<()> {
        for (key, setting) in [
            ("attention.scale", "attention_multiplier"),
            ("embedding_scale", "embedding_multiplier"),
            ("residual_scale", "residual_multiplier"),
            ("logit_scale", "logits_scaling"),
        ] {
            self.keys.set(key, self.source.config.positive(setting, Some(1.0))? as f32);
        }
        Ok(())
    }

    fn delta(&mut self, delta: &GatedDelta) -> Result<()> {
        if delta.sigmoid_gate != (self.architecture == "qwen4exp") {
            return Err(inexpressible("this output_gate_type"));
        }
        self.keys.set("ssm.conv_kernel", delta.taps);
        self.keys.set("ssm.state_size", delta.key_dim);
        self.keys.set("ssm.group_count", delta.key_heads);
        self.keys.set("ssm.time_step_rank", delta.value_heads);
        self.keys.set("ssm.inner_size", delta.value_heads * delta.value_dim);
        let recurrent: Vec<bool> = self.blocks().iter().map(Option::is_none).collect();
        // Older engines read only the interval.
        self.keys.set("full_attention_interval", recurrent.iter().take_while(|&&recurrent| recurrent).count() + 1);
        self.keys.set("attention.recurrent_layers", recurrent);
        Ok(())
    }

    fn flash_next(&mut self) -> Result<()> {
        let (source, config) = (self.source, &self.source.config);
        self.keys.set("hyper_connection.count", config.size("hc_count", Some(4))?);
        self.keys.set("hyper_connection.low_rank", config.size("hc_lowrank", Some(320))?);
        for (key, setting) in
            [("head_count", "indexer_n_heads"), ("key_length", "indexer_head_dim"), ("top_k", "indexer_budget")]
        {
            self.keys.set(&format!("attention.indexer.{key}"), config.size(setting, None)?);
        }
        let (ratio, blocks) = (config.size("indexer_compress_ratio", None)?, self.blocks().len());
        let ratios = (0..blocks).map(|block| {
            let layer = if block < source.layers { format!("layers.{block}") } else { "mtp.layers.0".into() };
            source.get(&format!("{layer}.self_attn.indexer.k_proj.weight")).map_or(0, |_| ratio as i32)
        });
        self.keys.set("attention.compress_ratios", Vec::from_iter(ratios));

        let (name, ngram) = match Vec::from_iter(source.ngrams())[..] {
            [] => return Ok(()),
            [only] => only,
            _ => return Err(inexpressible("more than one n-gram table")),
        };
        let tokens = ngram.multipliers.len();
        self.keys.set("ple.layers", Vec::from_iter(name.split('.').find_map(|part| part.parse::<i32>().ok())));
        self.keys.set("ple.ngram_size", tokens);
        self.keys.set("ple.heads_per_ngram", ngram.heads.len() / (tokens - 1));
        self.keys.set("ple.conv_kernel", config.size("ple_conv_kernel_size", Some(4))?);
        self.keys.set("ple.eos_token_id", ngram.boundary);
        self.keys.set("embedding_length_per_layer_input", ngram.table.cols);
        self.keys.set("ple.layer_multipliers", ngram.multipliers.clone());
        self.keys.set("ple.head_offsets", Vec::from_iter(ngram.heads.iter().map(|rows| u64::from(rows.start))));
        self.keys.set("ple.head_vocab_sizes", Vec::from_iter(ngram.heads.iter().map(|rows| rows.len() as u64)));
        Ok(())
    }
}
