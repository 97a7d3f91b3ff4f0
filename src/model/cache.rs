//! The standard Hugging Face hub cache, which other tools fill and read too.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

use spillway_checkpoint::{GgufModel, ftw, q4nx};

use super::HubId;

/// Without these there is nothing to serve.
pub const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
pub const INDEX: &str = "model.safetensors.index.json";
/// A repository with one of these is a model's folder, rather than a collection of GGUF files.
pub const LEADS: [&str; 4] = [INDEX, "model.safetensors", ftw::INDEX, q4nx::FILE];

pub fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("HF_HUB_CACHE")
        .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(variable("HF_HOME")?.join("hub")))
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("huggingface/hub")))
        .or_else(|| Some(env::home_dir()?.join(".cache/huggingface/hub")))
}

/// The cached main branch.
fn snapshot(cache: &Path, id: HubId) -> Option<PathBuf> {
    let repository = cache.join(format!("models--{}--{}", id.owner, id.name));
    let commit = fs::read_to_string(repository.join("refs/main")).ok()?;
    Some(repository.join("snapshots").join(commit.trim()))
}

/// The hub id of a snapshot folder, whose own name is only a commit's hash.
pub fn repository_of(snapshot: &Path) -> Option<String> {
    let snapshots = snapshot.parent().filter(|parent| parent.ends_with("snapshots"))?;
    Some(snapshots.parent()?.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
}

/// The cached main branch, and the GGUF models that are complete in it.
pub fn ggufs(cache: &Path, id: HubId) -> (PathBuf, Vec<GgufModel>) {
    let Some(snapshot) = snapshot(cache, id) else { return Default::default() };
    let mut models = GgufModel::in_folder(&snapshot, 4);
    models.retain(|model| model.files.iter().all(|file| snapshot.join(file).is_file()));
    (snapshot, models)
}

/// The cached main branch, if it has every file that serving it as a folder needs.
pub fn complete_snapshot(cache: &Path, id: HubId) -> Option<PathBuf> {
    let snapshot = snapshot(cache, id)?;
    let weights = served_files(&snapshot, |name| snapshot.join(name).is_file())?;
    let mut needed = weights.iter().map(String::as_str).chain(REQUIRED);
    needed.all(|name| snapshot.join(name).is_file()).then_some(snapshot)
}

/// The weights' files in whichever format a repository `has`. Any index is in the snapshot. `None` if that is broken.
pub fn served_files(snapshot: &Path, has: impl Fn(&str) -> bool) -> Option<BTreeSet<String>> {
    if has(ftw::INDEX) {
        return ftw::weight_files(snapshot).ok().map(BTreeSet::from_iter);
    }
    let is_q4nx = LEADS.into_iter().find(|name| has(name)) == Some(q4nx::FILE);
    if is_q4nx { Some([q4nx::FILE.into()].into()) } else { weight_files(snapshot) }
}

/// The shards that the index names, or the single file of a model that has no index. `None` if the index is broken.
fn weight_files(snapshot: &Path) -> Option<BTreeSet<String>> {
    let Ok(index) = fs::read(snapshot.join(INDEX)) else { return Some(["model.safetensors".into()].into()) };
    let index: serde_json::Value =
        serde_json::from_slice(index.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&index)).ok()?;
    index["weight_map"].as_object()?.values().map(|shard| shard.as_str().map(String::from)).collect()
}
