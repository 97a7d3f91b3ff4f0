//! Refuses LoRA and other PEFT adapters. Without its adapter a fine-tuned model would answer as its base does.

use std::collections::HashMap;
use std::path::Path;

use crate::safetensors::tensor::Tensor;
use crate::{Error, Result, files};

/// transformers applies an adapter that it finds beside a model's weights.
const FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];
const REMEDY: &str = "merge it into the weights with PEFT's merge_and_unload()";

/// `path` is a model's folder, or a file of its weights.
pub fn check_beside(path: &Path) -> Result<()> {
    let folder = if path.is_dir() { path } else { files::folder_of(path) };
    match FILES.iter().map(|name| folder.join(name)).find(|path| files::is_listed(path)) {
        Some(path) => Err(Error::new(
            &path,
            format!(
                "a PEFT adapter is not supported; {REMEDY}, or move its files away to serve the weights without it"
            ),
        )),
        None => Ok(()),
    }
}

/// PEFT renames the matrices that it wraps, so this comes before they are missed.
pub fn check_tensors(tensors: &HashMap<String, Tensor>) -> Result<()> {
    match tensors.values().filter(|tensor| tensor.name.contains(".lora_")).min_by_key(|tensor| &tensor.name) {
        Some(tensor) => Err(tensor.refuse(format_args!("belongs to a LoRA adapter, which is not supported; {REMEDY}"))),
        None => Ok(()),
    }
}
