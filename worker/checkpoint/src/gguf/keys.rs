//! The metadata under an architecture's name, with a record of which keys were looked at.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result, Settings};

/// Keys that change the arithmetic in ways that are not implemented, unless they have the value given here. An
/// architecture that reads one is exempt.
const NEUTRAL: [(&str, Option<f64>); 22] = [
    ("attention.causal", Some(1.0)),
    ("attention.clamp_kqv", Some(0.0)),
    ("attention.max_alibi_bias", Some(0.0)),
    ("attention.rope_pattern", None),
    ("attention.scale", Some(0.0)),
    ("attention.sliding_window", Some(0.0)),
    ("attention.sliding_window_pattern", None),
    ("attn_logit_softcapping", Some(0.0)),
    ("embedding_scale", Some(1.0)),
    ("expert_count", Some(0.0)),
    ("expert_gating_func", Some(1.0)),
    ("expert_group_count", Some(1.0)),
    ("expert_used_count", Some(0.0)),
    ("expert_weights_norm", Some(1.0)),
    ("expert_weights_scale", Some(1.0)),
    ("final_logit_softcapping", Some(0.0)),
    ("logit_scale", Some(1.0)),
    ("residual_scale", Some(1.0)),
    ("rope.freq_base_swa", None),
    ("rope.scaling.attn_factor", Some(1.0)),
    ("rope.scaling.yarn_ext_factor", Some(1.0)),
    ("rope.scaling.yarn_log_multiplier", Some(0.0)),
];

/// Keys that describe what the tensors show anyway, or that make no difference to text.
const HARMLESS: [&str; 11] = [
    "attention.layer_norm_epsilon",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "ple.image_token_id",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "vocab_size",
];

pub struct Keys<'a> {
    metadata: &'a Settings,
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

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        self.metadata.positive(&self.full(key), default)
    }

    /// A positive number, where 0 means none as well as absence does.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        self.get::<f64>(key)?.filter(|&value| value != 0.0).map(|_| self.positive(key, None)).transpose()
    }

    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        self.metadata.refuse(&self.full(key), why)
    }

    /// Refuses the remaining keys that are known to matter, and warns of those that are not known at all.
    pub fn check_the_rest(self) -> Result<()> {
        let (seen, mut unknown) = (self.seen.into_inner(), Vec::new());
        for (full, value) in self.metadata.entries() {
            if full.starts_with("prism.hadamard.") {
                return Err(self.metadata.refuse(full, "weights that need rotated activations are not supported"));
            }
            let Some(key) = full.strip_prefix(&self.prefix).filter(|key| !seen.contains(*key)) else { continue };
            match NEUTRAL.iter().find(|(known, _)| *known == key) {
                Some(&(_, neutral)) if neutral.is_some() && neutral == number(value) => {}
                Some(_) => return Err(self.metadata.refuse(full, "this is not supported in this architecture")),
                None => unknown.extend((!HARMLESS.contains(&key)).then_some(full)),
            }
        }
        if !unknown.is_empty() {
            tracing::warn!("ignoring unknown GGUF settings, which may change the results: {unknown:?}");
        }
        Ok(())
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from))
}
