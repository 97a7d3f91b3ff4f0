//! GGUF's metadata as transformers' settings, and how conversion changed the tensors.

mod hybrid;
mod window;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::header::Tensor;
use super::keys::Keys;
use super::names;
use super::tokenizer::TOKENS;
use crate::{Result, Settings};

/// By `general.architecture`, the `model_type`. Mistral and Mixtral files say `llama` too.
const ARCHITECTURES: [(&str, &str); 9] = [
    ("llama", "llama"),
    ("granitemoe", "granitemoe"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("qwen4exp", "qwen4_exp_text"),
    ("gpt-oss", "gpt_oss"),
];

/// The setting that says that a DeltaNet's value heads take its key heads in turn.
pub const INTERLEAVED_HEADS: &str = "linear_interleaved_value_heads";

/// How the stored tensors differ from the canonical ones.
#[derive(Default)]
pub struct Storage {
    /// Blocks from here on are a draft head.
    pub layers: usize,
    /// The width of the query and key heads, if their rows are ordered so that neighbours rotate together.
    pub paired_rows: Option<usize>,
    /// Norms, but for the DeltaNet's own, have 1 added.
    pub offset_norms: bool,
    /// Modules that a file may stack in one tensor: its name, and each one's name and rows.
    pub fusions: Vec<(&'static str, Vec<(&'static str, usize)>)>,
}

struct Translation<'a> {
    architecture: &'a str,
    keys: Keys<'a>,
    tensors: &'a BTreeMap<String, Tensor>,
    config: Value,
    storage: Storage,
}

/// With `for_head`, the file need not hold the trunk.
pub fn translate(
    file: &Path,
    metadata: &Settings,
    tensors: &BTreeMap<String, Tensor>,
    for_head: bool,
) -> Result<(Settings, Storage)> {
    let (architecture, model_type) = architecture(metadata)?;
    let listed = metadata.value(TOKENS).and_then(Value::as_array).map(Vec::len);
    let embedded = tensors.get("token_embd.weight").and_then(|table| table.shape.first().copied());
    let config = json!({"model_type": model_type, "vocab_size": listed.or(embedded).unwrap_or(1)});
    let keys = Keys::new(metadata, architecture);
    let mut translation = Translation { architecture, keys, tensors, config, storage: Storage::default() };
    translation.trunk(for_head)?;
    translation.attention()?;
    translation.rope_scaling()?;
    translation.ffn()?;
    match architecture {
        "llama" | "gpt-oss" => translation.window(metadata)?,
        "granitemoe" => translation.multipliers()?,
        "qwen35" | "qwen35moe" => translation.delta()?,
        "qwen4exp" => translation.flash_next()?,
        _ => {}
    }
    let Translation { keys, config, storage, .. } = translation;
    keys.check_the_rest()?;
    Ok((Settings::new(file, config.as_object().cloned().unwrap_or_default()), storage))
}

fn architecture(metadata: &Settings) -> Result<(&'static str, &'static str)> {
    const KEY: &str = "general.architecture";
    const COMPANION: &str = "this file only accompanies a language model; name the model's own file";
    let name: String = metadata.get(KEY)?.unwrap_or_default();
    if matches!(metadata.get::<String>("general.type")?.as_deref(), Some("mmproj" | "adapter" | "imatrix")) {
        return Err(metadata.refuse("general.type", COMPANION));
    }
    ARCHITECTURES.into_iter().find(|(known, _)| *known == name).ok_or_else(|| {
        let known = format!("the supported architectures are {}", ARCHITECTURES.map(|(known, _)| known).join(", "));
        metadata.refuse(KEY, if name == "clip" { COMPANION } else { &known })
    })
}

impl Translation<'_> {
    fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    /// Whether any layer has a tensor.
    fn any_has(&self, leaf: &str) -> bool {
        let of_trunk = |name: &String| names::layer(name).filter(|&layer| layer < self.storage.layers);
        self.tensors.keys().any(|name| of_trunk(name).is_some_and(|layer| *name == format!("blk.{layer}.{leaf}")))
    }

    /// Carries a size over, under its name in transformers.
    fn size(&mut self, setting: &str, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.keys.size(key, default)?;
        self.config[setting] = size.into();
        Ok(size)
    }

    /// A switch for each block, as `layer_types` of the two given kinds.
    fn layer_types(&mut self, key: &str, [off, on]: [&str; 2]) -> Result<()> {
        let Some(switches) = self.keys.get::<Vec<bool>>(key)? else { return Ok(()) };
        let layers = self.storage.layers;
        let short = || self.keys.refuse(key, format_args!("it must cover all {layers} layers"));
        let types = switches.get(..layers).ok_or_else(short)?.iter().map(|&switch| if switch { on } else { off });
        self.config["layer_types"] = types.collect();
        Ok(())
    }

    fn trunk(&mut self, for_head: bool) -> Result<()> {
        const DRAFTS: &str = "nextn_predict_layers";
        let blocks = self.keys.size("block_count", None)?;
        let layers = blocks.saturating_sub(self.keys.get(DRAFTS)?.unwrap_or(0));
        let stored = || self.tensors.keys().filter_map(|name| names::layer(name));
        if !for_head && layers < blocks && stored().all(|layer| layer >= layers) {
            return Err(self.keys.refuse(
                DRAFTS,
                "this file holds only a draft head; name the model's own file, and this one with --draft-model",
            ));
        }
        let last = stored().max().map_or(0, |last| last.saturating_add(1));
        if last > blocks || !for_head && layers > last.min(self.tensors.len()) {
            let why = format!("the {} tensors reach only to block {last}", self.tensors.len());
            let why = if last > blocks { format!("there are tensors for {last} blocks") } else { why };
            return Err(self.keys.refuse("block_count", why));
        }
        self.storage.layers = layers;
        self.config["num_hidden_layers"] = layers.into();
        self.config["rms_norm_eps"] = self.keys.positive("attention.layer_norm_rms_epsilon", None)?.into();
        self.config["tie_word_embeddings"] = (!self.has("output.weight")).into();
        self.size("max_position_embeddings", "context_length", None).map(drop)
    }

    fn attention(&mut self) -> Result<()> {
        const ROTATED: &str = "rope.dimension_count";
        let hidden = self.size("hidden_size", "embedding_length", None)?;
        let heads = self.size("num_attention_heads", "attention.head_count", None)?;
        let kv_heads = self.size("num_key_value_heads", "attention.head_count_kv", Some(heads))?;
        let head_dim = self.size("head_dim", "attention.key_length", Some(hidden / heads))?;
        if self.keys.size("attention.value_length", Some(head_dim))? != head_dim {
            return Err(self.keys.refuse("attention.value_length", format_args!("it must be {head_dim}, as for keys")));
        }
        let (hybrid, rotated) = (
            matches!(self.architecture, "qwen35" | "qwen35moe" | "qwen4exp"),
            self.keys.size(ROTATED, Some(head_dim))?,
        );
        if rotated % 2 == 1 || rotated > head_dim || rotated < head_dim && !hybrid {
            let why = format!("this architecture cannot rotate that much of a head of {head_dim}");
            return Err(self.keys.refuse(ROTATED, why));
        }
        // The share is multiplied by the head's width again and cut to a whole number, so it must not fall short.
        let share = (rotated as f64 / head_dim as f64).next_up().min(1.0);
        let theta = self.keys.positive("rope.freq_base", Some(10_000.0))?;
        self.config["rope_parameters"] = json!({"rope_theta": theta, "partial_rotary_factor": share});
        self.config["attention_bias"] = self.any_has("attn_output.bias").into();

        let (queries, keys) = (heads * head_dim * if hybrid { 2 } else { 1 }, kv_heads * head_dim);
        self.storage.fusions.push(("attn_qkv", vec![("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]));
        self.storage.paired_rows = matches!(self.architecture, "llama" | "granitemoe").then_some(head_dim);
        Ok(())
    }

    fn rope_scaling(&mut self) -> Result<()> {
        const TYPE: &str = "rope.scaling.type";
        let factor = self.keys.nonzero("rope.scaling.factor")?.or(self.keys.nonzero("rope.scale_linear")?);
        let rope = &mut self.config["rope_parameters"];
        let kind = match (self.keys.get::<String>(TYPE)?.as_deref(), factor) {
            (Some("none"), _) | (None | Some("linear"), None) => "default",
            (None | Some("linear"), Some(_)) => "linear",
            (Some("yarn"), _) => "yarn",
            _ => return Err(self.keys.refuse(TYPE, "only \"none\", \"linear\" or \"yarn\" is supported")),
        };
        (rope["rope_type"], rope["factor"]) = (kind.into(), factor.unwrap_or(1.0).into());
        if kind == "yarn" {
            let context = Some(self.keys.size("context_length", None)?);
            let original = self.keys.size("rope.scaling.original_context_length", context)?;
            rope["original_max_position_embeddings"] = original.into();
            rope["attention_factor"] = self.keys.nonzero("rope.scaling.yarn_attn_factor")?.into();
            rope["beta_fast"] = self.keys.nonzero("rope.scaling.yarn_beta_fast")?.into();
            rope["beta_slow"] = self.keys.nonzero("rope.scaling.yarn_beta_slow")?.into();
            // Older converters left this out, although gpt-oss was trained without rounding the ramp's ends.
            let truncate = self.keys.get("rope.scaling.yarn_truncate")?;
            rope["truncate"] = truncate.unwrap_or(self.architecture != "gpt-oss").into();
        }
        Ok(())
    }

    fn ffn(&mut self) -> Result<()> {
        const DENSE: &str = "feed_forward_length";
        const EXPERT: &str = "expert_feed_forward_length";
        let (setting, key) = match self.architecture {
            "qwen3moe" | "qwen35moe" | "qwen4exp" => ("moe_intermediate_size", EXPERT),
            "gpt-oss" => ("intermediate_size", EXPERT),
            "granitemoe" => ("intermediate_size", DENSE),
            "llama" if self.keys.nonzero("expert_count")?.is_some() => {
                self.config["model_type"] = "mixtral".into();
                ("intermediate_size", DENSE)
            }
            _ => {
                self.config["mlp_bias"] = (self.architecture == "llama" && self.any_has("ffn_up.bias")).into();
                return self.size("intermediate_size", DENSE, None).map(drop);
            }
        };
        let width = self.size(setting, key, None)?;
        self.size("num_local_experts", "expert_count", None)?;
        self.size("num_experts_per_tok", "expert_used_count", None)?;
        self.config["norm_topk_prob"] = true.into();
        self.storage.fusions.push(("ffn_gate_up_exps", vec![("ffn_gate_exps", width), ("ffn_up_exps", width)]));
        if matches!(self.architecture, "qwen35moe" | "qwen4exp") {
            self.size("shared_expert_intermediate_size", "expert_shared_feed_forward_length", None)?;
        }
        if self.architecture == "qwen3moe" && self.any_has("ffn_down.weight") {
            let dense = (0..self.storage.layers).filter(|layer| self.has(&format!("blk.{layer}.ffn_down.weight")));
            self.config["mlp_only_layers"] = dense.collect();
            self.size("intermediate_size", DENSE, None)?;
        }
        Ok(())
    }

    fn multipliers(&mut self) -> Result<()> {
        let usual = self.config["head_dim"].as_f64().map(|head_dim| head_dim.powf(-0.5));
        self.config["attention_multiplier"] = self.keys.nonzero("attention.scale")?.or(usual).into();
        self.config["embedding_multiplier"] = self.keys.nonzero("embedding_scale")?.into();
        self.config["residual_multiplier"] = self.keys.nonzero("residual_scale")?.into();
        self.config["logits_scaling"] = self.keys.nonzero("logit_scale")?.into();
        Ok(())
    }
}
