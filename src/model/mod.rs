//! Turns `--model` into a path on this machine.

mod cache;
mod choice;
#[cfg(feature = "download")]
mod download;
#[cfg(feature = "download")]
mod herald;
#[cfg(feature = "download")]
mod outline;
pub mod present;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use spillway_checkpoint::{GgufModel, find_gguf, ftw};
use spillway_proto::{SecureChannel, WorkerStatus};

use crate::cli::ModelFlags;

pub struct Model {
    pub path: PathBuf,
    /// What the API calls it.
    pub name: String,
}

/// A worker that waits for the model: the way to its scheduler, and a status with its id and device.
pub type Waiting = (SecureChannel, WorkerStatus);

/// A path wins over a hub id, and a complete copy in the hub cache is used with no call to the hub.
pub async fn find(flags: &ModelFlags, waiting: Vec<Waiting>) -> Result<Model> {
    let path = Path::new(&flags.model);
    let model = match path.to_str().and_then(HubId::parse) {
        Some(id) if !path.exists() => Model { path: fetch(id, waiting).await?, name: id.to_string() },
        _ => local(path)?,
    };
    Ok(Model { name: flags.served_model_name.clone().unwrap_or(model.name), ..model })
}

fn local(given: &Path) -> Result<Model> {
    ensure!(given.exists(), "no such model: {given:?} is not a folder, a file or a hub id (owner/name[:tag])");
    // Links stay unresolved: a file in the hub cache points away from its config.json or its other shards.
    let path = std::path::absolute(given).with_context(|| format!("cannot locate {given:?}"))?;
    let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
    let last_part = |path: &Path| path.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned());
    let name = cache::repository_of(folder).unwrap_or_else(|| last_part(folder));
    let Some(file) = find_gguf(&path)? else {
        // An FTW folder that was made from a GGUF file has none, and is refused with the reason.
        let has_config = ["config.json", ftw::INDEX].iter().any(|file| folder.join(file).symlink_metadata().is_ok());
        ensure!(has_config, "no such model: {folder:?} has no config.json, and no GGUF model was found");
        return Ok(Model { path, name });
    };
    let file_name = last_part(&file);
    let name = if path.is_dir() { name } else { GgufModel::of(&file_name).map_or(file_name, |model| model.stem) };
    Ok(Model { path: file, name })
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

#[cfg_attr(not(feature = "download"), expect(unused_variables))]
async fn fetch(id: HubId<'_>, waiting: Vec<Waiting>) -> Result<PathBuf> {
    let cache = cache::folder().context("cannot find the hub cache; set HF_HOME")?;
    let (snapshot, ggufs) = cache::ggufs(&cache, id);
    let certain = match id.tag {
        Some(tag) => choice::exact(&ggufs, tag).map(|model| snapshot.join(&model.files[0])),
        None => cache::complete_snapshot(&cache, id),
    };
    if let Some(path) = certain {
        return Ok(path);
    }
    // The hub may have a better match than the cache has, so this counts only if the hub cannot be asked.
    let cached = choice::choose(&ggufs, id.tag).map(|model| snapshot.join(&model.files[0]));
    let remedy = if is_offline() {
        "unset HF_HUB_OFFLINE to download it".to_owned()
    } else {
        #[cfg(feature = "download")]
        return download::fetch(&cache, id, cached.ok(), waiting).await;
        #[cfg(not(feature = "download"))]
        format!("this build cannot download, so run `hf download {}`", HubId { tag: None, ..id })
    };
    cached.map_err(|why| {
        let held = if ggufs.is_empty() { String::new() } else { format!(", which {why}") };
        anyhow!(
            "no such model: {id} is not a folder here, and not complete in the hub cache at {cache:?}{held}; {remedy}"
        )
    })
}

#[derive(Debug, Clone, Copy)]
struct HubId<'a> {
    owner: &'a str,
    name: &'a str,
    /// Picks one of a repository's GGUF models.
    tag: Option<&'a str>,
}

impl<'a> HubId<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let legal = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (repository, tag) = text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/')?;
        let legal_tag = |tag: &str| !tag.is_empty() && !tag.contains(char::is_control);
        (legal(owner) && legal(name) && tag.is_none_or(legal_tag)).then_some(Self { owner, name, tag })
    }
}

impl std::fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.tag.map_or(Ok(()), |tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert_eq!(HubId::parse("Qwen/Qwen3.5-0.8B").unwrap().name, "Qwen3.5-0.8B");
        assert_eq!(HubId::parse("a/b-GGUF:Q4_K_M").unwrap().tag, Some("Q4_K_M"));
        for text in [
            "a/b:", "C:/a/b", "", "name", "./name", "../name", "/name", "a/b/c", "a/..", "a/", "~/name", "a/b c",
            "C:\\a/b",
        ] {
            assert!(HubId::parse(text).is_none(), "{text}");
        }
    }
}
