//! Finds damage in a cached model, with no call to the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use spillway_checkpoint::Listing;

use crate::{
    Unavailable,
    blob::Blob,
    cache::{Cached, Snapshot},
    for_each_file,
    status::StatusReporter,
};

/// Hashes every file that has no recorded result yet. What cannot be hashed must at least be as long as its header
/// says.
pub async fn fully(model: &Cached, reporter: &StatusReporter) -> Result<()> {
    let (mut unhashed, mut all_known) = (Vec::new(), true);
    for (file, blob) in unverified(model)? {
        // Without a stamp the hashing would be repeated at each start.
        match blob.filter(|blob| blob.is_hashed() && blob.can_stamp()) {
            Some(blob) => unhashed.push((file, blob)),
            None => all_known = false,
        }
    }
    if !unhashed.is_empty() {
        let stage = format!("verifying the cached files of {}", model.snapshot.hub_id().unwrap_or_default());
        tracing::info!("{stage}, which is done once");
        reporter.begin(stage);
    }
    let hashing = for_each_file(&unhashed, async |(file, blob)| {
        let is_intact = blob.verify(file).await.with_context(|| format!("cannot read {}", file.display()))?;
        if is_intact { Ok(()) } else { bail!(damaged(&model.snapshot, file)) }
    });
    hashing.await?;
    if !all_known && let Err(error) = Listing::read(&model.path) {
        bail!(Unavailable::new(error.to_string(), remedy(&model.snapshot)));
    }
    Ok(())
}

/// Reads no large file.
pub fn quickly(model: &Cached) -> Result<()> {
    unverified(model).map(drop)
}

/// For a snapshot that is named by its path. The loader would take an error page for a chat template.
pub fn small_files(snapshot: &Snapshot) -> Result<()> {
    quickly(&Cached { weights: Vec::new(), ..Cached::folder(snapshot.clone()) })
}

/// The files that a quick look finds neither intact nor damaged.
fn unverified(model: &Cached) -> Result<Vec<(PathBuf, Option<Blob>)>> {
    let (snapshot, folder) = (&model.snapshot, model.snapshot.folder());
    let mut unverified = Vec::new();
    for name in model.files() {
        let (file, recorded) = (folder.join(&name), model.manifest.as_ref().and_then(|it| it.get(&name)?.clone()));
        if !file.is_file() {
            bail!(Unavailable::new(format!("{} is missing", file.display()), remedy(snapshot)));
        }
        if recorded.as_ref().is_some_and(|(size, _)| file.metadata().is_ok_and(|it| it.len() != *size)) {
            bail!(damaged(snapshot, &file));
        }
        let blob = recorded.map(|(_, etag)| Blob { repository: snapshot.repository.clone(), etag });
        let blob = blob.filter(Blob::is_hashed).or_else(|| Blob::behind(&snapshot.repository, &file));
        let matches = blob.as_ref().map_or(Ok(None), |blob| blob.quick_check(&file));
        match matches.with_context(|| format!("cannot read {}", file.display()))? {
            Some(true) => {}
            Some(false) => bail!(damaged(snapshot, &file)),
            None => unverified.push((file, blob)),
        }
    }
    Ok(unverified)
}

fn damaged(snapshot: &Snapshot, file: &Path) -> Unavailable {
    let reason = format!("{} is damaged: it does not match the hub's checksum", file.display());
    Unavailable::new(reason, remedy(snapshot))
}

fn remedy(snapshot: &Snapshot) -> String {
    let id = snapshot.hub_id().unwrap_or_default();
    format!("serve {id} by its hub id while online, which fetches the file, or run `hf download {id} --force-download`")
}
