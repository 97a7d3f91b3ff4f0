//! Finds a model for the commands that must not download its weights.

use std::{ffi::OsStr, path::Path};

use anyhow::{Error, Result, anyhow};
use tempfile::TempDir;

use super::{
    HubId, Model, Unavailable,
    cache::{self, Cached},
    local, verify,
};

/// A model that is on this machine.
pub fn on_disk(given: &OsStr) -> Result<Model> {
    let found = match hub_id(given) {
        None => local(Path::new(given)),
        Some(id) => match cached(id) {
            Some(model) => verify::quickly(&model).map(|()| Model { path: model.path, name: id.to_string() }),
            None => Err(anyhow!("no such model: {id} is not a folder here, and not complete in the hub cache")),
        },
    };
    found.map_err(Unavailable::with_remedy)
}

/// The same, or else the outline of a model on the hub, with the folder that holds it.
pub async fn or_outline(given: &OsStr) -> Result<(Model, Option<TempDir>)> {
    #[cfg(feature = "download")]
    if let Some(id) = hub_id(given).filter(|&id| cached(id).is_none() && super::variables::offline().is_none()) {
        let folder = TempDir::with_prefix("spillway-")?;
        let path = super::outline::fetch(id, folder.path()).await.map_err(|error| {
            let remedy = if error.is::<std::io::Error>() { "; set TMPDIR to another folder" } else { "" };
            anyhow!("cannot read the headers of {id}: {error:#}{remedy}")
        })?;
        return Ok((Model { path, name: id.to_string() }, Some(folder)));
    }
    Ok((on_disk(given)?, None))
}

/// An error that calls the folder of an outline by its model's name.
pub fn naming(name: &str, outline: Option<&TempDir>, message: String) -> Error {
    let renamed = outline.map(|folder| message.replace(&*folder.path().to_string_lossy(), name));
    anyhow!(renamed.unwrap_or(message))
}

fn hub_id(given: &OsStr) -> Option<HubId<'_>> {
    given.to_str().and_then(HubId::parse).filter(|_| !Path::new(given).exists())
}

fn cached(id: HubId) -> Option<Cached> {
    let repository = cache::repository(id).ok()?;
    Cached::exact(&repository, id).or_else(|| Cached::closest(&repository, id)?.ok())
}
