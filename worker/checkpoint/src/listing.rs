//! Tensors as their files name and store them, whether or not they make a model that can be served.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::safetensors::tensor::Tensor;
use crate::safetensors::{header, shards};
use crate::{Result, find_gguf, ftw, gguf, q4nx};

/// One tensor's entry in a header.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Listed {
    /// In lower case.
    pub r#type: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub bytes: u64,
}

pub struct Listing {
    /// `gguf`, `safetensors` or `q4nx`.
    pub container: &'static str,
    pub tensors: BTreeMap<String, Listed>,
}

impl Listing {
    /// Takes what [`Checkpoint::open`](crate::Checkpoint::open) does, but needs only the headers of the weights files.
    /// `None` for an FTW folder, whose entries are banks and not tensors.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let listed =
            |kind: &str, shape, bytes: usize| Listed { r#type: kind.to_lowercase(), shape, bytes: bytes as u64 };
        let of_safetensors = |container, tensors: Vec<Tensor>| {
            let entry = |it: Tensor| (it.name, listed(&it.dtype.to_string(), it.shape, it.data.len()));
            Ok(Some(Self { container, tensors: tensors.into_iter().map(entry).collect() }))
        };
        if let Some(file) = find_gguf(path)? {
            let tensors = gguf::read_shards(&file)?.1.into_iter();
            let tensors = tensors.map(|(name, it)| (name, listed(it.format.name(), it.shape, it.data.len())));
            return Ok(Some(Self { container: "gguf", tensors: tensors.collect() }));
        }
        if ftw::find(path).is_some() {
            return Ok(None);
        }
        if let Some(file) = q4nx::find(path) {
            return of_safetensors("q4nx", header::read(&file)?);
        }
        let (folder, file) = shards::locate(path)?;
        of_safetensors("safetensors", shards::read(folder, file, &|name| Some(name.into()))?.into_values().collect())
    }
}
