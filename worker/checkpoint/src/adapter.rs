//! Refuses LoRA and other adapters. Without its adapter a fine-tuned model would answer as its base does.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde::de::IgnoredAny;

use crate::safetensors::tensor::Tensor;
use crate::{Error, Result, files};

const REMEDY: &str =
    "merge it into the weights, as `spillway convert --lora`, PEFT's merge_and_unload() or mlx_lm.fuse does";
/// Several times the header of an adapter for every expert of a large model.
const MAX_HEADER_BYTES: u64 = 100 << 20;

/// Whether a file in a model's own folder is named as PEFT, MLX, diffusers and others name an adapter's.
pub fn is_adapter(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let Some((stem, extension)) = name.rsplit_once('.').filter(|_| !name.starts_with('.') && !name.contains('/'))
    else {
        return false;
    };
    let has = |words: &[&str]| stem.split(|c: char| !c.is_ascii_alphabetic()).any(|word| words.contains(&word));
    // A model's own shards, and the projectors of its towers, may have the same words in their names.
    name == "adapter_config.json"
        || ["safetensors", "bin", "pt", "pth", "npz"].contains(&extension)
            && has(&["adapter", "adapters", "lora"])
            && !has(&["of", "merged", "fused", "vision", "audio"])
}

/// PEFT renames the matrices that it wraps, so this comes before they are missed.
pub fn check_tensors(tensors: &HashMap<String, Tensor>) -> Result<()> {
    match tensors.values().filter(|tensor| is_lora(&tensor.name)).min_by_key(|tensor| &tensor.name) {
        Some(tensor) => Err(tensor.refuse(format_args!("belongs to a LoRA adapter, which is not supported; {REMEDY}"))),
        None => Ok(()),
    }
}

/// `path` is a model's folder, or a file of its weights. The files of its `tensors` are no adapter, whatever their name.
pub fn check_beside(path: &Path, tensors: &HashMap<String, Tensor>) -> Result<()> {
    let own = HashSet::<_>::from_iter(tensors.values().filter_map(|it| it.file.file_name()).chain(path.file_name()));
    let folder = if path.is_dir() { path } else { files::folder_of(path) };
    // A GGUF file may lie among any others, so only PEFT's own names count there.
    let is_shared = folder != path && tensors.is_empty();
    let names = BTreeSet::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.file_name()));
    let fault = |name: &str| {
        if is_adapter(name) && (!is_shared || name.starts_with("adapter_")) {
            return Some("an adapter is not supported".to_owned());
        }
        let tensor = (!is_shared && name.ends_with(".safetensors")).then(|| lora_tensor(&folder.join(name)))??;
        Some(format!("tensor {tensor} belongs to a LoRA adapter, which is not supported"))
    };
    let mut others = names.iter().filter(|name| !own.contains(name.as_os_str()));
    let Some((name, fault)) = others.find_map(|name| Some((name, fault(name.to_str()?)?))) else { return Ok(()) };
    let why = format!("{fault}; {REMEDY}, or move its files away to serve the weights without it");
    Err(Error::new(&folder.join(name), why))
}

fn is_lora(tensor: &str) -> bool {
    tensor.split('.').any(|part| part == "lora" || part.starts_with("lora_"))
}

/// The file is not opened as a `Blob`, which would count it among the model's weights.
fn lora_tensor(path: &Path) -> Option<String> {
    let mut file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let (mut length, mut header) = ([0; 8], Vec::new());
    file.read_exact(&mut length).ok()?;
    file.take(Some(u64::from_le_bytes(length)).filter(|&it| it <= MAX_HEADER_BYTES)?).read_to_end(&mut header).ok()?;
    let tensors: BTreeMap<String, IgnoredAny> = serde_json::from_slice(&header).ok()?;
    tensors.into_keys().find(|name| is_lora(name))
}
