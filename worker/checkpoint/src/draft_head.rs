//! A model's multi-token prediction head, read as a checkpoint of its own.

use std::path::Path;

use crate::gguf::Gguf;
use crate::safetensors::{names, quantized, shards};
use crate::{Checkpoint, Result, adapter, find_gguf};

impl Checkpoint {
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
        let tensors = shards::read(folder, file, &|name| names::of_head(name, separate))?;
        quantized::check_tensors(&tensors)?;
        adapter::check_tensors(&tensors)?;
        check_beside(&tensors)?;
        let found = tensors.keys().any(|name| name.starts_with("layers."));
        Ok(found.then_some(Self { tensors, ..empty }))
    }
}
