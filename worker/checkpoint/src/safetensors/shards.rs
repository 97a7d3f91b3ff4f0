//! Which files hold the weights.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::safetensors::header;
use crate::safetensors::tensor::Tensor;
use crate::{Error, Result, files};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Default, Deserialize)]
struct Index {
    weight_map: HashMap<String, PathBuf>,
}

/// The model's folder, and the weights file if the path names one.
pub fn locate(path: &Path) -> Result<(&Path, Option<&Path>)> {
    if fs::metadata(path).map_err(|error| Error::new(path, error))?.is_dir() {
        return Ok((path, None));
    }
    match path.file_name() {
        Some(file) if is_safetensors(path) => Ok((files::folder_of(path), Some(Path::new(file)))),
        _ => Err(Error::new(path, "this is neither a model folder nor a .safetensors or GGUF file")),
    }
}

/// Gives a wanted tensor's canonical name.
type Naming<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The wanted tensors by canonical name.
pub fn read(folder: &Path, file: Option<&Path>, naming: Naming<'_>) -> Result<HashMap<String, Tensor>> {
    let (shards, index) = choose(folder, file, naming)?;
    let mut tensors = HashMap::with_capacity(index.weight_map.len());
    for shard in &shards {
        for tensor in header::read(&folder.join(shard))? {
            let superseded = index.weight_map.get(&tensor.name).is_some_and(|listed| listed.as_os_str() != shard);
            let Some(name) = naming(&tensor.name).filter(|_| !superseded) else { continue };
            if let Some(Tensor { name, file, .. }) = tensors.get(&name) {
                return Err(tensor.refuse(format_args!("repeats {name} of {}", file.display())));
            }
            tensors.insert(name, tensor);
        }
    }
    Ok(tensors)
}

/// As in transformers, a single file wins over an index. Naming one shard of an index means all of them.
fn choose(folder: &Path, file: Option<&Path>, naming: Naming<'_>) -> Result<(BTreeSet<PathBuf>, Index)> {
    let single = Path::new(SINGLE);
    let file = file.or(files::is_listed(&folder.join(single)).then_some(single));
    let index_path = folder.join(INDEX);
    if file != Some(single) && files::is_listed(&index_path) {
        let index: Index = files::parse_json(&index_path, &files::read_text(&index_path)?)?;
        if file.is_none_or(|file| index.weight_map.values().any(|shard| shard == file)) {
            return Ok((served_shards(&index_path, &index, naming)?, index));
        }
    }
    let shards = file.map_or_else(|| list(folder), |file| Ok([file.to_owned()].into()))?;
    // Where shards are numbered from 0, their count may be the last number or one more.
    let from_zero = shards.iter().any(|shard| shard.to_string_lossy().contains("-00000-of-"));
    Ok((if from_zero { shards } else { with_siblings(shards) }, Index::default()))
}

/// With no index, only a name such as `model-00001-of-00003.safetensors` tells which other shards there must be.
fn with_siblings(mut shards: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
    let siblings = shards.iter().find_map(|shard| {
        let (start, end) = shard.to_str()?.rsplit_once("-of-")?;
        let ((stem, own), count) = (start.rsplit_once('-')?, number(end.split_once('.')?.0)?);
        number(own).map(|_| Vec::from_iter((1..=count).map(|number| format!("{stem}-{number:05}-of-{end}"))))
    });
    shards.extend(siblings.into_iter().flatten().map(PathBuf::from));
    shards
}

fn served_shards(path: &Path, index: &Index, naming: Naming<'_>) -> Result<BTreeSet<PathBuf>> {
    let served = index.weight_map.iter().filter(|(name, _)| naming(name).is_some());
    let shards: BTreeSet<&OsStr> = served.map(|(_, shard)| shard.as_os_str()).collect();
    let inside = |shard: &Path| shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match shards.iter().find(|shard| !inside(Path::new(shard))) {
        Some(shard) => Err(Error::new(path, format!("shard {shard:?} lies outside the model's folder"))),
        None => Ok(shards.into_iter().map(PathBuf::from).collect()),
    }
}

fn list(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let entries = fs::read_dir(folder).map_err(|error| Error::new(folder, error))?;
    let visible = entries.flatten().map(|entry| entry.file_name()).filter(|n| !n.as_encoded_bytes().starts_with(b"."));
    let shards: BTreeSet<PathBuf> = visible.map(PathBuf::from).filter(|name| is_safetensors(name)).collect();
    if shards.is_empty() {
        let why = "the file is missing, and the folder has no other safetensors, GGUF, Q4NX or FTW weights";
        return Err(Error::new(&folder.join(SINGLE), format_args!("{why}; download the model again")));
    }
    Ok(shards)
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
}
