//! Finds a model for the commands that must not download its weights.

use std::{ffi::OsStr, path::Path};

use anyhow::{Error, Result, anyhow};
use tempfile::TempDir;

use super::{HubId, Model, cache, choice, local};

/// A model that is on this machine.
pub fn on_disk(given: &OsStr) -> Result<Model> {
    let Some(id) = hub_id(given) else { return local(Path::new(given)) };
    cached(id).ok_or_else(|| anyhow!("no such model: {id} is not a folder here, and not complete in the hub cache"))
}

/// The same, or else the outline of a model on the hub, with the folder that holds it.
pub async fn or_outline(given: &OsStr) -> Result<(Model, Option<TempDir>)> {
    let found = on_disk(given);
    #[cfg(feature = "download")]
    if let Some(id) = hub_id(given).filter(|_| found.is_err() && !super::is_offline()) {
        let folder = TempDir::with_prefix("spillway-")?;
        let path = super::outline::fetch(id, folder.path()).await?;
        return Ok((Model { path, name: id.to_string() }, Some(folder)));
    }
    Ok((found?, None))
}

/// An error that calls the folder of an outline by its model's name.
pub fn naming(name: &str, outline: Option<&TempDir>, message: String) -> Error {
    let renamed = outline.map(|folder| message.replace(&*folder.path().to_string_lossy(), name));
    anyhow!(renamed.unwrap_or(message))
}

fn hub_id(given: &OsStr) -> Option<HubId<'_>> {
    given.to_str().and_then(HubId::parse).filter(|_| !Path::new(given).exists())
}

fn cached(id: HubId) -> Option<Model> {
    let cache = cache::folder()?;
    let (snapshot, ggufs) = cache::ggufs(&cache, id);
    let gguf = choice::choose(&ggufs, id.tag).ok().map(|model| snapshot.join(&model.files[0]));
    let path = cache::complete_snapshot(&cache, id).filter(|_| id.tag.is_none()).or(gguf)?;
    Some(Model { path, name: id.to_string() })
}
