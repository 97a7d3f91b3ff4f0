//! The metadata under an architecture's name, with a record of which keys were looked at.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use serde::de::DeserializeOwned;

use spillway_checkpoint::{Error, Result, Settings};

/// Keys that change the arithmetic in ways that are not implemented, with the values that turn them off. An
/// architecture that reads one is exempt.
const NEUTRAL: [(&str, &[f64]); 32] = [
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.temperature_length", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attention.value_scale", &[0.0, 1.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_count", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_group_used_count", &[0.0, 1.0]),
    ("expert_used_count", &[0.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("num_loops", &[1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("ssm.v_head_reordered", &[1.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("swiglu_clamp_shexp", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// How the keys start that cannot change the output.
const IGNORABLE: [&str; 28] = [
    // The tensors show these anyway.
    "embedding_length_",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "leading_dense_block_count",
    "nextn_shared_target_tensors",
    "ple.",
    "vocab_size",
    // These tune what the model does not have. Where it does, they have been read.
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_",
    "rope.scaling.yarn_truncate",
    // These concern images, sound, embeddings and classification. For text, M-RoPE's axes hold the same position.
    "audio.",
    "classifier.",
    "deepstack_mapping",
    "image_token_id",
    "mrope_sections",
    "n_deepstack_layers",
    "pooling_type",
    "rope.dimension_sections",
    "rope.mrope_",
    "rope.section_order",
    "video_token_id",
    "vision.",
    "vision_",
];

pub struct Keys<'a> {
    /// All of the file's, whatever their prefix.
    pub metadata: &'a Settings,
    prefix: String,
    seen: RefCell<HashSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Settings, architecture: &str) -> Self {
        Self { metadata, prefix: format!("{architecture}."), seen: RefCell::default() }
    }

    fn full(&self, key: &str) -> String {
        self.seen.borrow_mut().insert(key.into());
        format!("{}{key}", self.prefix)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.metadata.size(&self.full(key), default)
    }

    /// A count for each of the first `layers`, from a list or from one for all. It may be 0.
    pub fn by_layer(&self, key: &str, layers: usize) -> Result<Vec<usize>> {
        if !self.metadata.value(&self.full(key)).is_some_and(|value| value.is_array()) {
            return Ok(vec![self.size(key, None)?; layers]);
        }
        let list = self.get::<Vec<usize>>(key)?.unwrap_or_default();
        Ok(list
            .get(..layers)
            .ok_or_else(|| self.refuse(key, format_args!("it must cover all {layers} layers")))?
            .into())
    }

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        self.metadata.positive(&self.full(key), default)
    }

    /// A positive number, where 0 means none as well as absence does.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        self.get::<f64>(key)?.filter(|&value| value != 0.0).map(|_| self.positive(key, None)).transpose()
    }

    pub fn expect_neutral(&self, key: &str, neutral: f64) -> Result<()> {
        self.metadata.expect_neutral(&[(&self.full(key), &[neutral])])
    }

    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        self.metadata.refuse(&self.full(key), why)
    }

    /// Refuses the remaining keys, unless they are known to make no difference.
    pub fn check_the_rest(self) -> Result<()> {
        let (metadata, seen) = (self.metadata, self.seen.into_inner());
        for (full, _) in metadata.entries() {
            if full.starts_with("prism.hadamard.") {
                return Err(metadata.refuse(full, "weights that need rotated activations are not supported"));
            }
            let Some(key) = full.strip_prefix(&self.prefix).filter(|key| !seen.contains(*key)) else { continue };
            match key {
                "hidden_activation" => metadata.only(full, &["silu", "swish", "swiglu"])?,
                "tensor_data_layout" => metadata.only(full, &["Meta AI original pth", "reference"])?,
                _ if let Some((_, neutral)) = NEUTRAL.iter().find(|(known, _)| *known == key) => {
                    metadata.expect_neutral(&[(full, neutral)])?
                }
                _ if IGNORABLE.iter().any(|start| key.starts_with(start)) => {}
                _ => {
                    let why = "this is not supported in this architecture, and may change the output; choose another \
                               file, or remove the key to serve the model without it";
                    return Err(metadata.refuse(full, why));
                }
            }
        }
        Ok(())
    }
}
