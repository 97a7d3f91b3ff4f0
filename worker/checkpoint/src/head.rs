//! A model's multi-token prediction head, read as a checkpoint of its own.

use std::path::Path;
use std::sync::Mutex;

use crate::{Checkpoint, Error, Result, find_gguf, names, quantized, shards};

impl Checkpoint {
    /// The head that is stored at `path`, for this model, or `None` if there is none.
    ///
    /// It has this model's settings, so a head of another model fails by the name of a tensor. Its tensors are named
    /// as in safetensors without their `mtp.`: `fc.weight`, `layers.0.self_attn.q_proj.weight`. With `separate`, the
    /// path is not this model's own, and the head also has any embedding and `lm_head` that are stored there.
    pub fn open_head(&self, path: &Path, separate: bool) -> Result<Option<Self>> {
        if find_gguf(path)?.is_some() {
            return if separate { Err(Error::new(path, "a draft head must be safetensors")) } else { Ok(None) };
        }
        let (folder, file) = shards::locate(path)?;
        let tensors = shards::read(folder, file, &|name| names::of_head(name, separate))?;
        quantized::check_tensors(&tensors)?;
        let found = tensors.keys().any(|name| name.starts_with("layers."));
        let config = self.config.clone();
        Ok(found.then(|| Self { folder: path.to_owned(), config, tensors, vectors: Mutex::default(), gguf: None }))
    }
}
