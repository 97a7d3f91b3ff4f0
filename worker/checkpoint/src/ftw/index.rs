//! The index of an FTW folder, which cuts tensors out of one run of bytes that is spread over headerless shards.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use serde::Deserialize;
use spillway_ir::Blob;

use crate::safetensors::tensor::Tensor;
use crate::{Error, Result, Settings, files};

/// Those that are read, and then those that only describe the files or their origin.
const KEYS: [&str; 17] = [
    "format",
    "version",
    "shards",
    "tensors",
    "side_files",
    "quant_format",
    super::LAYER_FORMATS,
    "align",
    "copied_metadata",
    "counts",
    "dtype",
    "expert_bank_num_layers",
    "fingerprint",
    "moe_backend",
    "shard_limit",
    "source_model_path",
    "total_bytes",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shard {
    pub file: PathBuf,
    global_off: usize,
    nbytes: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    kind: String,
    dtype: String,
    shape: Vec<usize>,
    global_off: usize,
    nbytes: usize,
}

/// The entries of each kind.
#[derive(Default)]
pub struct Tensors {
    pub weights: Vec<Tensor>,
    pub banks: Vec<Tensor>,
}

/// FreeToken changes what its tensors mean by adding a key, and leaves `version` as it is.
pub fn check_keys(index: &Settings) -> Result<()> {
    let Some((key, _)) = index.entries().find(|(key, value)| !KEYS.contains(&key.as_str()) && !value.is_null()) else {
        return Ok(());
    };
    Err(index.refuse(key, "this is unknown, and may change what the tensors mean; use the original checkpoint"))
}

/// A file that the index names.
pub fn inside(path: &Path, file: &Path) -> Result<PathBuf> {
    if !file.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Error::new(path, format!("the file {file:?} lies outside the model's folder")));
    }
    Ok(path.with_file_name(file))
}

/// Reads no weights, and checks that every one of them is there.
pub fn tensors(path: &Path, index: &Settings) -> Result<Tensors> {
    let shards: Vec<Shard> = index.get("shards")?.unwrap_or_default();
    let mut shards =
        shards.iter().map(|shard| Ok((shard.global_off, open(path, shard)?))).collect::<Result<Vec<_>>>()?;
    shards.sort_by_key(|(start, _)| *start);
    if shards.array_windows().any(|[(start, shard), (next, _)]| shard.len() > next - start) {
        return Err(Error::new(path, "the shards overlap"));
    }
    let mut entries: Vec<Entry> = index.get("tensors")?.unwrap_or_default();
    entries.sort_by_key(|entry| (entry.global_off, entry.nbytes));
    if let Some([one, next]) = entries.array_windows().find(|[one, next]| one.nbytes > next.global_off - one.global_off)
    {
        return Err(Error::new(path, format!("tensor {} overlaps {}", one.name, next.name)));
    }
    let (file, mut seen, mut tensors) = (Arc::<Path>::from(path), HashSet::new(), Tensors::default());
    for Entry { name, kind, dtype, shape, global_off, nbytes } in entries {
        let refuse = |why: &str| Error::new(path, format!("tensor {name} {why}"));
        let known = self::dtype(&dtype).ok_or_else(|| refuse(&format!("is {dtype}, which is not supported")))?;
        if shape.iter().try_fold(known.bitsize() / 8, |bytes, &size| bytes.checked_mul(size)) != Some(nbytes) {
            return Err(refuse(&format!("is {dtype} {shape:?}, unlike its {nbytes} bytes")));
        }
        let parts = shards.iter().filter_map(|(start, shard)| {
            let end = global_off.saturating_add(nbytes).saturating_sub(*start).min(shard.len());
            shard.slice(global_off.saturating_sub(*start)..end).filter(|part| !part.is_empty())
        });
        let data = Blob::joined(parts.collect());
        if data.len() != nbytes {
            return Err(refuse("has bytes that are in no shard"));
        }
        if !seen.insert(name.clone()) {
            return Err(refuse("is listed twice"));
        }
        let list = match kind.as_str() {
            "weight" => &mut tensors.weights,
            "experts_bank" => &mut tensors.banks,
            _ => return Err(refuse(&format!("is of the unknown kind {kind:?}"))),
        };
        list.push(Tensor { file: file.clone(), name, dtype: known, shape, data, origin: None });
    }
    Ok(tensors)
}

fn open(index: &Path, shard: &Shard) -> Result<Blob> {
    let path = inside(index, &shard.file)?;
    let size = files::size(&path)?;
    let file = Blob::open(&path).map_err(|error| Error::new(&path, error))?;
    file.slice(0..shard.nbytes).ok_or_else(|| {
        let start = file.slice(0..file.len().min(64)).map(|start| start.bytes().to_vec()).unwrap_or_default();
        let why = format!("the file is truncated: it has {size} bytes, but the index gives it {}", shard.nbytes);
        files::refuse_lfs_pointer(&path, &start).err().unwrap_or_else(|| Error::new(&path, why))
    })
}

/// By PyTorch's name.
fn dtype(name: &str) -> Option<Dtype> {
    Some(match name {
        "bfloat16" => Dtype::BF16,
        "float16" => Dtype::F16,
        "float32" => Dtype::F32,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        "uint8" => Dtype::U8,
        "int32" => Dtype::I32,
        "int64" => Dtype::I64,
        _ => return None,
    })
}
