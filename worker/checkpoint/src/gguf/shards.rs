//! Which files hold a model, and that they belong together.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::GgufModel;
use super::header::{self, GgufTensor, Header, MAGIC};
use crate::{Error, Result, Settings, files};

const NUMBER: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";

/// The GGUF file that a path stands for: itself, or the one model of a folder that has no other weights.
pub fn find_gguf(path: &Path) -> Result<Option<PathBuf>> {
    let ends_in = |path: &Path, wanted| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(wanted));
    let Ok(entries) = fs::read_dir(path) else {
        return Ok((ends_in(path, "gguf") || starts_with_magic(path)).then(|| path.to_owned()));
    };
    let is_adapter = |entry: &fs::DirEntry| entry.file_name() == "adapter_model.safetensors";
    if entries.flatten().any(|entry| ends_in(&entry.path(), "safetensors") && !is_adapter(&entry))
        || crate::is_ftw_or_q4nx(path)
    {
        return Ok(None);
    }
    match GgufModel::in_folder(path, 1).as_slice() {
        [] => Ok(None),
        [model] => Ok(Some(path.join(&model.files[0]))),
        models => {
            let names: Vec<&str> = models.iter().map(|model| model.files[0].as_str()).collect();
            let reason = format!("the folder has {} GGUF models, so name one: {}", names.len(), names.join(", "));
            Err(Error::new(path, reason))
        }
    }
}

/// Stores of blobs keep GGUF files without an extension.
fn starts_with_magic(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
}

/// The first shard's metadata and every shard's tensors, given any one shard.
pub fn read(path: &Path) -> Result<(Settings, BTreeMap<String, GgufTensor>)> {
    let mut tensors = BTreeMap::new();
    let given = header::read(path)?;
    let count = given.metadata.get::<usize>(COUNT)?.unwrap_or(1);
    if count <= 1 {
        return Ok((add(&mut tensors, given)?, tensors));
    }
    let model = path.file_name().and_then(|name| GgufModel::of(name.to_str()?));
    let Some(model) = model.filter(|model| model.files.len() == count) else {
        let why = format!("the name of a shard must then end like -00001-of-{count:05}.gguf");
        return Err(given.metadata.refuse(COUNT, why));
    };
    let expected = given.metadata.size(TENSORS, None)?;
    let mut given = Some(given);
    let mut read_shard = |index: usize| {
        let file = path.with_file_name(&model.files[index]);
        if !files::is_listed(&file) {
            return Err(Error::new(&file, format!("shard {} of {count} is missing; download it", index + 1)));
        }
        let header = given.take_if(|_| file == path).map_or_else(|| header::read(&file), Ok)?;
        for (key, wanted) in [(NUMBER, index), (COUNT, count), (TENSORS, expected)] {
            if header.metadata.get(key)? != Some(wanted) {
                let why = format!("it must be {wanted}; the shards are misnamed or come from different sets");
                return Err(header.metadata.refuse(key, why));
            }
        }
        add(&mut tensors, header)
    };
    let metadata = read_shard(0)?;
    (1..count).try_for_each(|index| read_shard(index).map(drop))?;
    if tensors.len() != expected {
        let why = format!("the {count} shards have {} tensors, so they come from different sets", tensors.len());
        return Err(metadata.refuse(TENSORS, why));
    }
    Ok((metadata, tensors))
}

fn add(tensors: &mut BTreeMap<String, GgufTensor>, header: Header) -> Result<Settings> {
    for tensor in header.tensors {
        if let Some(first) = tensors.get(&tensor.name) {
            return Err(tensor.refuse(format_args!("occurs twice, first in {}", first.file.display())));
        }
        tensors.insert(tensor.name.clone(), tensor);
    }
    Ok(header.metadata)
}
