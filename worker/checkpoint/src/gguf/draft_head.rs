//! A draft head: the block after the trunk's last, in a whole model's file or in a file of its own.

use std::path::Path;

use super::{Gguf, names};
use crate::{Checkpoint, Result};

/// The settings that must be the model's, although the shapes of a head's tensors may not show them.
const SHARED: [&str; 5] = ["hidden_size", "head_dim", "num_key_value_heads", "num_experts_per_tok", "hc_count"];

impl Gguf {
    pub fn has_draft_head(&self) -> bool {
        self.tensors.keys().any(|name| names::layer(name) == Some(self.storage.layers))
    }

    /// Reads a file's head for the model `target`. Only a `separate` file's embedding and output
    /// count as the head's own, and only a draft-only file's final norm or mixer.
    pub fn open_draft_head(file: &Path, target: &Checkpoint, separate: bool) -> Result<Option<Self>> {
        let (mut head, config) = Self::read(file, target.registry, true)?;
        let (tensors, model_type) = (&mut head.tensors, target.schema.model_type);
        if head.schema.model_type != model_type {
            return Err(head.metadata.refuse("general.architecture", format_args!("the model is {model_type}")));
        }
        for key in SHARED {
            if let Some(wanted) = target.stored_config.value(key).filter(|wanted| config.value(key) != Some(wanted)) {
                return Err(config.refuse(key, format_args!("the model's is {wanted}")));
            }
        }
        if let Some(map) = tensors.get("d2t").filter(|_| separate) {
            return Err(map.refuse("maps a trimmed vocabulary, which is not supported; use a head that has the whole"));
        }
        let (block, has_trunk) = (head.storage.layers, tensors.keys().any(|name| names::layer(name) == Some(0)));
        tensors.retain(|name, _| match names::layer(name) {
            Some(layer) => layer == block,
            None => separate && (!has_trunk || ["token_embd.", "output."].iter().any(|start| name.starts_with(start))),
        });

        Ok(head.has_draft_head().then_some(head))
    }
}
