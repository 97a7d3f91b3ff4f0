//! A model's multi-token prediction head, read as a checkpoint of its own.

use std::collections::HashMap;
use std::path::Path;

use crate::gguf::Gguf;
use crate::safetensors::{names, quantized, shards};
use crate::{Checkpoint, Result, Settings, Tensor, adapter, find_gguf};

impl Checkpoint {
    fn in_mtp_layer(&self, name: &str) -> Option<String> {
        self.schema.in_mtp_layer(name, self.config.get("num_hidden_layers").ok()??)
    }

    /// All safetensors but an MTP head's. A further layer is one only if it has the head's projection, and is otherwise
    /// left over.
    pub(crate) fn read_trunk(&self, folder: &Path, file: Option<&Path>) -> Result<HashMap<String, Tensor>> {
        let mut tensors = shards::read(folder, file, &|name| self.schema.canonical_name(name))?;
        if tensors.keys().any(|name| self.in_mtp_layer(name).is_some_and(|name| name.starts_with("mtp.fc."))) {
            tensors.retain(|name, _| self.in_mtp_layer(name).is_none());
        }
        Ok(tensors)
    }

    /// The head that is stored at `path`, for this model, or `None` if there is none.
    ///
    /// It has this model's settings, so a head of another model fails by the name of a tensor. Its tensors are named
    /// as in safetensors without their `mtp.`: `fc.weight`, `layers.0.self_attn.q_proj.weight`. With `separate`, the
    /// path is not this model's own, and the head also has any embedding and `lm_head` that are stored there.
    pub fn open_draft_head(&self, path: &Path, separate: bool) -> Result<Option<Self>> {
        let empty = Self { prefix: "mtp.", ..Self::new(path, self.stored_config.clone(), self.registry)? };
        if crate::is_ftw_or_q4nx(path) || !separate && self.gguf.as_ref().is_some_and(|own| !own.has_draft_head()) {
            return Ok(None);
        }
        let check_beside = |tensors| if separate { adapter::check_beside(path, tensors) } else { Ok(()) };
        if let Some(file) = find_gguf(path)? {
            check_beside(&empty.tensors)?;
            return Ok(Gguf::open_draft_head(&file, self, separate)?.map(|gguf| Self { gguf: Some(gguf), ..empty }));
        }
        let (folder, file) = shards::locate(path)?;
        let of_head = |name: &str| match self.in_mtp_layer(name) {
            // These are published as copies of the model's own, and a draft that differs is only rejected.
            Some(name) if !separate && ["mtp.embed_tokens.", "mtp.lm_head."].iter().any(|it| name.starts_with(it)) => {
                None
            }
            in_layer => names::of_head(&in_layer.unwrap_or_else(|| self.schema.renamed(name)), separate),
        };
        let tensors = shards::read(folder, file, &of_head)?;
        quantized::check_tensors(&tensors)?;
        adapter::check_tensors(&tensors)?;
        check_beside(&tensors)?;
        let found = tensors.keys().any(|name| name.starts_with("layers."));
        // A head from elsewhere may be quantized in its own way.
        let has_qweight = separate && tensors.keys().any(|name| name.ends_with(".qweight"));
        let qweight_layout = match has_qweight {
            true => quantized::check_settings(folder, &Settings::of_model(folder)?)?,
            false => self.qweight_layout,
        };
        Ok(found.then_some(Self { tensors, qweight_layout, ..empty }))
    }
}
