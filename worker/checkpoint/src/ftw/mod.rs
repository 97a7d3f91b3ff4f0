//! FTW, FreeToken's format, read as the safetensors checkpoint that it was converted from.
//!
//! It holds FreeToken's own buffers, so fused modules and banks of experts are cut apart again. No weight is copied.

mod banks;
mod fusions;
mod index;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use fusions::{FUSIONS, PADDED};

use crate::safetensors::tensor::Tensor;
use crate::safetensors::{header, quantized};
use crate::{Checkpoint, Error, Registry, Result, Settings, files};

pub const INDEX: &str = "freetoken_weight.json";
/// FreeToken 0.2 added this key to the index, and stopped adding 1 to zero-centered norms. `version` stayed 1.
pub const LAYER_FORMATS: &str = "layer_quant_formats";

/// The FTW folder that a path stands for: itself, or that of its index or of one of its shards.
pub fn find(path: &Path) -> Option<&Path> {
    let is_part = path.ends_with(INDEX) || path.extension().is_some_and(|end| end == "ftw") && !path.is_dir();
    if is_part { Some(files::folder_of(path)) } else { files::is_listed(&path.join(INDEX)).then_some(path) }
}

/// The shards and the other files of weights that a folder's index names.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    let index = Settings::read(&folder.join(INDEX))?;
    let shards = index.get::<Vec<index::Shard>>("shards")?.into_iter().flatten().map(|shard| shard.file);
    Ok(shards.chain(side_files(&index)?).map(|file| file.to_string_lossy().into()).collect())
}

fn side_files(index: &Settings) -> Result<Vec<PathBuf>> {
    Ok(index.get("side_files")?.unwrap_or_default())
}

pub(crate) fn read(folder: &Path, registry: &'static Registry) -> Result<Checkpoint> {
    let path = folder.join(INDEX);
    let index = Settings::read(&path)?;
    index.only("format", &["freetoken_weight"])?;
    index.only("version", &[1])?;
    if files::is_listed(&folder.join("source_metadata.gguf")) {
        return Err(Error::new(folder, "this FTW folder was converted from a GGUF file; use that file itself"));
    }
    index::check_keys(&index)?;
    banks::check_layouts(&index)?;
    let empty = Checkpoint::new(folder, Settings::of_model(folder)?, registry)?;
    let (schema, config) = (empty.schema, &empty.config);
    let Some(own) = &schema.ftw else {
        let why = format!("FTW is supported for {}; use the original checkpoint", registry.ftw_model_types());
        return Err(config.refuse("model_type", why));
    };
    quantized::check_settings(folder, config)?;

    let index::Tensors { mut weights, banks } = index::tensors(&path, &index)?;
    for file in side_files(&index)? {
        weights.extend(header::read(&index::inside(&path, &file)?)?);
    }
    // Where experts are ordinary weights, their scales lack a part of the name.
    let canonical = |name: &str| {
        schema.canonical_name(name).map(|name| {
            ["gate_up", "down"]
                .iter()
                .fold(name, |name, part| name.replace(&format!(".{part}_scale"), &format!(".{part}_proj_scale")))
        })
    };
    let mut stored: Vec<_> =
        weights.into_iter().filter_map(|tensor| Some((canonical(&tensor.name)?, tensor))).collect();
    if !banks.is_empty() {
        let mut layers: Vec<String> =
            stored.iter().filter_map(|(name, _)| name.strip_suffix(".gate.weight").map(String::from)).collect();
        layers.sort_by_key(|name| (name.len(), name.clone()));
        let local = config.value("num_local_experts").is_some();
        let experts = config.size(if local { "num_local_experts" } else { "num_experts" }, None)?;
        stored.extend(banks::split(banks, &layers, experts)?);
    }

    let offset = own.legacy_norm_offset && !index.entries().any(|(key, _)| key == LAYER_FORMATS);
    let mut tensors = HashMap::with_capacity(2 * stored.len());
    for (name, tensor) in stored {
        let tensor =
            if offset && schema.is_zero_centered(&name) { tensor.mapped(|weight| weight - 1.0)? } else { tensor };
        for (name, tensor) in fusions::split(name, tensor, &empty)? {
            if let Some(other) = tensors.insert(name, tensor) {
                return Err(other.refuse("holds weights that another tensor holds too"));
            }
        }
    }
    quantized::check_tensors(&tensors)?;
    if own.legacy_norm_offset {
        check_norms(&tensors)?;
    }
    Ok(Checkpoint { tensors, ..empty })
}

/// A build from between two releases may have one's index and the other's norms. The first norm starts at 0 in training
/// and stays near it, so a mean near 1 or -1 shows that. All zeros, which read as -1, are a hub model's outline.
fn check_norms(tensors: &HashMap<String, Tensor>) -> Result<()> {
    let Some(norm) = tensors.get("layers.0.input_layernorm.weight") else { return Ok(()) };
    let weights = norm.floats()?;
    let mean = weights.iter().sum::<f32>() / weights.len() as f32;
    if mean.abs() > 0.6 && weights.iter().any(|&weight| weight != -1.0) {
        return Err(norm.refuse(format_args!(
            "has a mean of {mean:.2} where it should be near 0, so the norms are off by 1 from what the index's \
             {LAYER_FORMATS} implies; use the original checkpoint, or convert it again with `spillway convert`"
        )));
    }
    Ok(())
}
