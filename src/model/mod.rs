//! Turns `--model` into a path on this machine.

mod cache;
#[cfg(feature = "download")]
mod download;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::ModelFlags;

pub struct Model {
    pub path: PathBuf,
    /// What the API calls it.
    pub name: String,
}

/// A path wins over a hub id, and a complete copy in the hub cache is used with no call to the hub.
pub async fn find(flags: &ModelFlags) -> Result<Model> {
    let path = Path::new(&flags.model);
    let model = match path.to_str().and_then(HubId::parse) {
        Some(id) if !path.exists() => Model { path: fetch(id).await?, name: id.to_string() },
        _ => local(path)?,
    };
    Ok(Model { name: flags.served_model_name.clone().unwrap_or(model.name), ..model })
}

fn local(given: &Path) -> Result<Model> {
    ensure!(given.exists(), "no such model: {given:?} is not a folder, a file or a hub id (owner/name)");
    // Links stay unresolved: a file in the hub cache points away from its config.json.
    let path = std::path::absolute(given).with_context(|| format!("cannot locate {given:?}"))?;
    let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
    ensure!(folder.join("config.json").symlink_metadata().is_ok(), "no such model: {folder:?} has no config.json");
    let name = folder.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned());
    Ok(Model { path, name })
}

async fn fetch(id: HubId<'_>) -> Result<PathBuf> {
    let cache = cache::folder().context("cannot find the hub cache; set HF_HOME")?;
    if let Some(snapshot) = cache::complete_snapshot(&cache, id) {
        return Ok(snapshot);
    }
    let missing = format!("no such model: {id} is not a folder here, and not complete in the hub cache at {cache:?}");
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    if std::env::var("HF_HUB_OFFLINE").is_ok_and(is_on) {
        bail!("{missing}; unset HF_HUB_OFFLINE to download it");
    }
    #[cfg(feature = "download")]
    return download::snapshot(&cache, id).await;
    #[cfg(not(feature = "download"))]
    bail!("{missing}; this build cannot download, so run `hf download {id}`");
}

#[derive(Debug, Clone, Copy)]
struct HubId<'a> {
    owner: &'a str,
    name: &'a str,
}

impl<'a> HubId<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let legal = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = text.split_once('/')?;
        (legal(owner) && legal(name)).then_some(Self { owner, name })
    }
}

impl std::fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert_eq!(HubId::parse("Qwen/Qwen3.5-0.8B").unwrap().name, "Qwen3.5-0.8B");
        for text in ["", "name", "./name", "../name", "/name", "a/b/c", "a/..", "a/", "~/name", "a/b c", "C:\\a/b"] {
            assert!(HubId::parse(text).is_none(), "{text}");
        }
    }
}
