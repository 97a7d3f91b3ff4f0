//! Deletes a model from the hub cache, and nothing that another model needs.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use crate::library::{self, Entry, children};

/// What deleting a model would take away.
pub struct Removal {
    /// The names of the complete models that go.
    pub models: Vec<String>,
    /// Files and whole folders, all in one repository of the cache. Links come before what they point to.
    pub paths: Vec<PathBuf>,
    pub bytes: u64,
}

impl Removal {
    /// `OWNER/NAME` is the whole repository, unfinished downloads included. With `:TAG` or `@REVISION` it is one model.
    pub fn plan(name: &str) -> Result<Self> {
        let Some(repository) = library::repository_of(name) else {
            bail!(
                "{name} is not a hub id; only models in the hub cache are deleted, by the names that `spillway list` shows"
            );
        };
        let entries = library::in_repository(&repository);
        let whole =
            |entries: Vec<Entry>| Self::of(entries.into_iter().map(|it| it.name).collect(), vec![repository.clone()]);
        if !name.contains([':', '@']) && repository.is_dir() {
            return Ok(whole(entries));
        }
        let Some(entry) = library::named(name) else {
            bail!("no such model: {name} is not in the hub cache; `spillway list` shows what is");
        };
        let snapshot = repository.join("snapshots").join(entry.commit.unwrap_or_default());
        let is_alone = entries.iter().filter(|other| other.path.starts_with(&snapshot)).count() == 1;
        let mut paths = match entry.gguf_files {
            files if !files.is_empty() => files,
            _ if is_alone => vec![snapshot.clone()],
            _ => files_in(&snapshot)
                .into_iter()
                .filter(|file| entries.iter().all(|it| !it.gguf_files.contains(file)))
                .collect(),
        };
        let (going, staying): (Vec<_>, Vec<_>) = files_in(&repository.join("snapshots"))
            .into_iter()
            .partition(|file| paths.iter().any(|path| file.starts_with(path)));
        let blobs = |files: Vec<PathBuf>| BTreeSet::from_iter(files.iter().filter_map(|it| blob(&repository, it)));
        if paths == [snapshot.clone()] {
            let points_here = |file: &PathBuf| fs::read_to_string(file).is_ok_and(|it| snapshot.ends_with(it.trim()));
            paths.extend(children(&repository.join("refs")).into_iter().filter(points_here));
        }
        paths.extend(blobs(going).difference(&blobs(staying)).cloned());
        Ok(Self::of(vec![entry.name], paths))
    }

    fn of(models: Vec<String>, paths: Vec<PathBuf>) -> Self {
        let files = paths.iter().flat_map(|path| files_in(path)).filter_map(|file| file.symlink_metadata().ok());
        Self { models, bytes: files.filter(|file| file.is_file()).map(|file| file.len()).sum(), paths }
    }

    /// No link is followed.
    pub fn carry_out(&self) -> Result<()> {
        let remove = |path: &Path| -> io::Result<()> {
            if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
        };
        self.paths.iter().try_for_each(|path| remove(path).with_context(|| format!("cannot delete {}", path.display())))
    }
}

/// The files and links at or under a path.
fn files_in(path: &Path) -> Vec<PathBuf> {
    if !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        return vec![path.into()];
    }
    fs::read_dir(path).into_iter().flatten().flatten().flat_map(|entry| files_in(&entry.path())).collect()
}

/// The repository's own blob behind a snapshot's file, if it has one.
fn blob(repository: &Path, file: &Path) -> Option<PathBuf> {
    let blob = crate::blob::Blob::behind(repository, file)?;
    Some(repository.join("blobs").join(blob.etag)).filter(|path| path.is_file())
}
