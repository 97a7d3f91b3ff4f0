//! Finds a model for the commands that must not download its weights.

use std::{ffi::OsStr, path::Path};

use anyhow::{Error, Result, anyhow};
use tempfile::TempDir;

use crate::{
    HubId, Model, Unavailable,
    cache::{self, Cached},
    local, verify,
};

/// A model that is on this machine.
pub fn on_disk(given: &OsStr) -> Result<Model> {
    let found = match HubId::unless_path(given.as_ref()) {
        None => local(Path::new(given)),
        Some(id) => match cached(id) {
            Some(model) => verify::quickly(&model).map(|()| Model { path: model.path, name: id.to_string() }),
            None => Err(anyhow!("no such model: {id} is not a folder here, and not complete in the hub cache")),
        },
    };
    found.map_err(Unavailable::with_remedy)
}

/// The same, or else a header-only copy of a model on the hub, with the folder that holds it.
pub async fn on_disk_or_headers(given: &OsStr) -> Result<(Model, Option<TempDir>)> {
    #[cfg(feature = "download")]
    if let Some(id) =
        HubId::unless_path(given.as_ref()).filter(|&id| cached(id).is_none() && crate::variables::offline().is_none())
    {
        let folder = TempDir::with_prefix("spillway-")?;
        let path = crate::header_only::fetch(id, folder.path()).await.map_err(|error| {
            let remedy = if error.is::<std::io::Error>() { "; set TMPDIR to another folder" } else { "" };
            anyhow!("cannot read the headers of {id}: {error:#}{remedy}")
        })?;
        return Ok((Model { path, name: id.to_string() }, Some(folder)));
    }
    Ok((on_disk(given)?, None))
}

/// An error that calls the folder of a header-only copy by its model's name.
pub fn name_error(name: &str, headers: Option<&TempDir>, message: String) -> Error {
    let renamed = headers.map(|folder| message.replace(&*folder.path().to_string_lossy(), name));
    anyhow!(renamed.unwrap_or(message))
}

fn cached(id: HubId) -> Option<Cached> {
    let repository = cache::repository(id).ok()?;
    Cached::exact(&repository, id).or_else(|| Cached::closest(&repository, id)?.ok())
}
