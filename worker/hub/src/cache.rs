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
use spillway_checkpoint::{GgufModel, ftw, q4nx};

use crate::{HubId, gguf_tag, variables};

/// Without these there is nothing to serve.
pub const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
pub const ADAPTER: &str = "adapter_config.json";
const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The other files beside the weights that the loader reads, or refuses a model for.
const OPTIONAL: [&str; 10] = [
    INDEX,
    ftw::INDEX,
    ADAPTER,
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

/// Every file but the weights that a model's folder may need.
pub fn small_files() -> impl Iterator<Item = &'static str> {
    REQUIRED.into_iter().chain(OPTIONAL)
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
    fn main(repository: &Path) -> Option<Self> {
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

    /// A file that the snapshot lacks, and without which the replies would differ. Only `huggingface_hub`'s record of
    /// the commit's files can tell, which it keeps after a download of some of them.
    pub fn missing_file(&self) -> Option<&'static str> {
        let tree = fs::read(self.repository.join(format!("trees/{}.json", self.commit))).ok()?;
        let tree = parse_json(&tree);
        let names = [ADAPTER, "chat_template.jinja", "generation_config.json", "tokenizer_config.json"];
        names.into_iter().find(|name| tree["files"].get(name).is_some() && !self.has(name))
    }
}

/// A model whose files are all in the cache. They have yet to be verified.
pub struct Cached {
    pub snapshot: Snapshot,
    /// The snapshot's folder, or the first file of a GGUF model.
    pub path: PathBuf,
    pub files: Vec<String>,
}

impl Cached {
    /// The model that an id means whatever else the hub has.
    pub fn exact(repository: &Path, id: HubId) -> Option<Self> {
        let snapshot = Snapshot::main(repository)?;
        if let Some(tag) = id.tag {
            return gguf_tag::exact(&ggufs(&snapshot), tag).map(|model| Self::gguf(snapshot, model));
        }
        // A broken index names no shards. The index itself is then found damaged, or is refused by the loader.
        let weights = served_files(&snapshot.folder(), |name| snapshot.has(name)).unwrap_or_default();
        let is_complete = weights.iter().map(String::as_str).chain(REQUIRED).all(|name| snapshot.has(name));
        let files = small_files().filter(|name| snapshot.has(name)).map(String::from).chain(weights).collect();
        is_complete.then(|| Self { path: snapshot.folder(), snapshot, files })
    }

    /// The best of the cached GGUF models, though the hub may have a better one. `None` if there are none, and an
    /// error that lists them if none fits.
    pub fn closest(repository: &Path, id: HubId) -> Option<Result<Self>> {
        let snapshot = Snapshot::main(repository)?;
        let models = ggufs(&snapshot);
        (!models.is_empty()).then(|| gguf_tag::choose(&models, id.tag).map(|model| Self::gguf(snapshot, model)))
    }

    fn gguf(snapshot: Snapshot, model: &GgufModel) -> Self {
        Self { path: snapshot.folder().join(&model.files[0]), snapshot, files: model.files.clone() }
    }
}

/// The GGUF models that are complete.
fn ggufs(snapshot: &Snapshot) -> Vec<GgufModel> {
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
