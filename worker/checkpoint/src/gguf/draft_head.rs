//! A draft head: the block after the trunk's last, in a whole model's file or in a file of its own.

use std::path::Path;

use super::{Gguf, config, names, shards};
use crate::inventory::UsedTensors;
use crate::{Result, Settings};

/// The settings that must be the model's, although the shapes of a head's tensors may not show them.
const SHARED: [&str; 5] = ["hidden_size", "head_dim", "num_key_value_heads", "num_experts_per_tok", "hc_count"];

impl Gguf {
    pub fn has_draft_head(&self) -> bool {
        self.tensors.keys().any(|name| names::layer(name) == Some(self.storage.layers))
    }

    /// Reads a file's head for the model that has the settings `target`. Only a `separate` file's embedding and output
    /// count as the head's own, and only a draft-only file's final norm or mixer.
    pub fn open_draft_head(file: &Path, target: &Settings, separate: bool) -> Result<Option<Self>> {
        let (metadata, mut tensors) = shards::read(file)?;
        let (config, storage) = config::translate(file, &metadata, &tensors, true)?;
        let family =
            |config: &Settings| Ok(config.get::<String>("model_type")?.unwrap_or_default().replace("_text", ""));
        if family(&config)? != family(target)? {
            return Err(metadata.refuse("general.architecture", format_args!("the model is {}", family(target)?)));
        }
        for key in SHARED {
            if let Some(wanted) = target.value(key).filter(|wanted| config.value(key) != Some(wanted)) {
                return Err(config.refuse(key, format_args!("the model's is {wanted}")));
            }
        }
        if let Some(map) = tensors.get("d2t").filter(|_| separate) {
            return Err(map.refuse("maps a trimmed vocabulary, which is not supported; use a head that has the whole"));
        }
        let (block, has_trunk) = (storage.layers, tensors.keys().any(|name| names::layer(name) == Some(0)));
        tensors.retain(|name, _| match names::layer(name) {
            Some(layer) => layer == block,
            None => separate && (!has_trunk || ["token_embd.", "output."].iter().any(|start| name.starts_with(start))),
        });
        let head =
            Self { file: file.to_owned(), metadata, storage, tensors, head: Some(block), used: UsedTensors::default() };
        Ok(head.has_draft_head().then_some(head))
    }
}
