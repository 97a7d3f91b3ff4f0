//! The layout of the standard Hugging Face hub cache, which other tools fill and read too.
//!
//! A repository's folder has `refs/main`, which holds a commit, and `snapshots/COMMIT/NAME`, which is a link to
//! `blobs/ETAG`.

use std::{
    collections::BTreeSet,
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result};
use spillway_checkpoint::{
    GgufModel, INT4_SETTINGS_FILES, PROCESSOR_FILES, TOKENIZER_FILES, TOOL_TEMPLATE_FILE, ftw, is_adapter, q4nx,
};

use crate::{
    HubId, gguf_tag,
    manifest::{self, Manifest},
    variables,
};

const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The other files beside the weights that the loader reads, or refuses a model for.
const OPTIONAL: [&str; 18] = [
    INDEX,
    ftw::INDEX,
    INT4_SETTINGS_FILES[0],
    INT4_SETTINGS_FILES[1],
    PROCESSOR_FILES[0],
    PROCESSOR_FILES[1],
    TOOL_TEMPLATE_FILE,
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "hf_quant_config.json",
    "source_metadata.gguf",
    "special_tokens_map.json",
    "tokenizer_config.json",
];
/// A repository with one of these is a model's folder, rather than a collection of GGUF files.
#[cfg(feature = "download")]
pub const WEIGHT_ENTRY_FILES: [&str; 4] = [INDEX, SINGLE, ftw::INDEX, q4nx::FILE];

/// Without these there is nothing to serve. Which tokenizer it is depends on what the folder `has`.
pub fn required(has: impl Fn(&str) -> bool) -> [&'static str; 2] {
    ["config.json", TOKENIZER_FILES.into_iter().find(|name| has(name)).unwrap_or(TOKENIZER_FILES[0])]
}

/// Those of a folder's files that the loader needs beside the weights. One file of an adapter is enough to refuse it.
pub fn small_files(names: &BTreeSet<String>) -> Vec<String> {
    let known = required(|name| names.contains(name)).into_iter().chain(OPTIONAL).filter_map(|name| names.get(name));
    known.chain(names.iter().find(|name| is_adapter(name))).cloned().collect()
}

/// A repository's folder in the cache, which need not exist.
pub fn repository(id: HubId) -> Result<PathBuf> {
    let cache = variables::cache().context("cannot find the hub cache; set HF_HOME")?;
    Ok(std::path::absolute(cache)?.join(format!("models--{}--{}", id.owner, id.name)))
}

/// Whether a name from the hub stays below the folder that it is joined to, on any system.
pub fn stays_inside(name: &str) -> bool {
    let is_plain = |part: &str| matches!(Path::new(part).components().next(), Some(Component::Normal(_)));
    name.split('/').all(is_plain) && !name.contains(|c: char| c.is_control() || c == '\\' || cfg!(windows) && c == ':')
}

/// Whether a commit or an ETag can be the name of one file.
pub fn is_file_name(name: &str) -> bool {
    stays_inside(name) && !name.contains('/')
}

/// The cached files of one commit.
#[derive(Clone)]
pub struct Snapshot {
    pub repository: PathBuf,
    pub commit: String,
}

impl Snapshot {
    /// The cached main branch.
    pub fn main(repository: &Path) -> Option<Self> {
        let commit = fs::read_to_string(repository.join("refs/main")).ok()?.trim().to_owned();
        is_file_name(&commit).then(|| Self { repository: repository.to_owned(), commit })
    }

    /// The snapshot that a folder is, if it is one.
    pub fn at(folder: &Path) -> Option<Self> {
        let repository = folder.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?.to_owned();
        Some(Self { repository, commit: folder.file_name()?.to_str()?.into() })
    }

    pub fn folder(&self) -> PathBuf {
        self.repository.join("snapshots").join(&self.commit)
    }

    pub fn hub_id(&self) -> Option<String> {
        Some(self.repository.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
    }

    pub fn has(&self, name: &str) -> bool {
        self.folder().join(name).is_file()
    }
}

/// A model in the cache. Its files have yet to be verified.
pub struct Cached {
    pub snapshot: Snapshot,
    /// The snapshot's folder, or the first file of a GGUF model.
    pub path: PathBuf,
    /// The weights' files.
    pub weights: Vec<String>,
    /// `None` if nothing says which small files the folder should have.
    pub manifest: Option<Manifest>,
}

impl Cached {
    /// The model that an id means whatever else the hub has. It is whole, or has been.
    pub fn exact(repository: &Path, id: HubId) -> Option<Self> {
        let snapshot = Snapshot::main(repository)?;
        if let Some(tag) = id.tag {
            return gguf_tag::exact(&ggufs(&snapshot), tag).map(|model| Self::gguf(snapshot, model));
        }
        Some(Self::folder(snapshot)).filter(|model| model.lacks().is_none() || manifest::is_recorded(&model.snapshot))
    }

    pub fn folder(snapshot: Snapshot) -> Self {
        // A broken index names no shards. The index itself is then found damaged, or is refused by the loader.
        let weights = served_files(&snapshot.folder(), |name| snapshot.has(name)).into_iter().flatten().collect();
        Self { path: snapshot.folder(), manifest: manifest::read(&snapshot), snapshot, weights }
    }

    /// A file without which a folder is no model.
    pub fn lacks(&self) -> Option<&str> {
        required(|name| self.snapshot.has(name))
            .into_iter()
            .chain(self.weights.iter().map(String::as_str))
            .find(|name| !self.snapshot.has(name))
    }

    /// The small files that a folder has or should have, and then the weights. A dangling link counts.
    pub fn files(&self) -> Vec<String> {
        let listed = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let listed = listed.filter_map(|entry| entry.file_name().into_string().ok());
        let names = listed.chain(self.manifest.iter().flat_map(Manifest::keys).cloned()).collect();
        [small_files(&names), self.weights.clone()].concat()
    }

    /// The best of the cached GGUF models, though the hub may have a better one. `None` if there are none, and an
    /// error that lists them if none fits.
    pub fn closest(repository: &Path, id: HubId) -> Option<Result<Self>> {
        let snapshot = Snapshot::main(repository)?;
        let models = ggufs(&snapshot);
        (!models.is_empty()).then(|| gguf_tag::choose(&models, id.tag).map(|model| Self::gguf(snapshot, model)))
    }

    fn gguf(snapshot: Snapshot, model: &GgufModel) -> Self {
        let path = snapshot.folder().join(&model.files[0]);
        Self { path, snapshot, weights: model.files.clone(), manifest: Some(Manifest::new()) }
    }
}

/// The GGUF models that are complete.
pub fn ggufs(snapshot: &Snapshot) -> Vec<GgufModel> {
    let mut models = GgufModel::in_folder(&snapshot.folder(), 4);
    models.retain(|model| model.files.iter().all(|file| snapshot.has(file)));
    models
}

/// The weights' files in whichever format a repository `has`. Any index is in `folder`. `None` if that is broken.
pub fn served_files(folder: &Path, has: impl Fn(&str) -> bool) -> Option<BTreeSet<String>> {
    if has(ftw::INDEX) {
        return ftw::weight_files(folder).ok().map(BTreeSet::from_iter);
    }
    // As in the loader, a single file wins over an index.
    match [SINGLE, INDEX, q4nx::FILE].into_iter().find(|name| has(name)).unwrap_or(SINGLE) {
        INDEX => indexed_shards(&folder.join(INDEX)),
        single => Some([single.into()].into()),
    }
}

fn indexed_shards(index: &Path) -> Option<BTreeSet<String>> {
    let index = parse_json(&fs::read(index).ok()?);
    index["weight_map"].as_object()?.values().map(|shard| shard.as_str().map(String::from)).collect()
}

/// Null if it is broken.
pub fn parse_json(json: &[u8]) -> serde_json::Value {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn ordinary_names_stay_inside() {
        for name in ["config.json", "Q8_0/a b#1?.gguf", ".gitattributes", "模型..v2.gguf"] {
            assert!(stays_inside(name), "{name}");
        }
        for name in ["", ".", "..", "/etc/a", "a/../../b", "a//b", "a/", "..\\a", "a\nb"] {
            assert!(!stays_inside(name), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_name_that_passes_only_descends(parts in prop::collection::vec("\\.\\.|\\.|/|\\\\|C:|a", 0..6)) {
            let name = parts.concat();
            let descends = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
            prop_assert!(!stays_inside(&name) || descends && !name.is_empty());
        }
    }
}
