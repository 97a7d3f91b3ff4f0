//! Fetches the files that serving needs, and no others, into the hub cache.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use spillway_checkpoint::ftw;
use tempfile::TempDir;

use crate::{
    Check, HubId, Model, Preflight, Unavailable,
    api::{Hub, Revision},
    cache::{self, Cached, Snapshot},
    for_each_file, header_only, lookup,
    progress::Progress,
    status::StatusReporter,
    store::{self, Entry},
    verify,
};

/// The path of a verified copy in the cache, which is fetched or repaired if need be.
pub async fn ensure_cached(
    id: HubId<'_>,
    repository: &Path,
    reporter: &StatusReporter,
    preflight: &mut Preflight,
) -> Result<PathBuf> {
    // A damaged copy is repaired from its own commit, so that a model is never updated unasked.
    let (context, commit) = match Cached::exact(repository, id) {
        None => (format!("cannot download {id}"), None),
        Some(model) => match verify::fully(&model, reporter).await {
            Ok(()) => return Ok(model.path),
            Err(damage) => (format!("{damage:#}; {id} cannot be fetched again"), Some(model.snapshot.commit)),
        },
    };
    let downloader = Downloader { hub: Hub::new(id, reporter)?, repository };
    let revision = match downloader.revision(commit.as_deref()).await {
        Ok(revision) => revision,
        // The hub may have a better match than the cache has, so the closest counts only if the hub cannot be asked.
        Err(error) => match Cached::closest(repository, id) {
            Some(Ok(model)) if error.is::<Unavailable>() && commit.is_none() => {
                return verify::fully(&model, reporter).await.map(|()| model.path);
            }
            _ => return Err(error.context(context)),
        },
    };
    downloader.fetch(&revision, preflight).await.context(context)
}

struct Downloader<'a> {
    hub: Hub<'a>,
    repository: &'a Path,
}

impl Downloader<'_> {
    /// The main branch, or else the `preferred` commit while the hub has it.
    async fn revision(&self, preferred: Option<&str>) -> Result<Revision> {
        if let Some(commit) = preferred {
            match self.hub.revision(commit).await {
                Err(error) if !error.is::<Unavailable>() => {}
                outcome => return outcome,
            }
        }
        self.hub.revision("main").await
    }

    /// Returns the model's folder, or the first file of its GGUF.
    async fn fetch(&self, revision: &Revision, preflight: &mut Preflight) -> Result<PathBuf> {
        expect_runnable(preflight, revision)?;
        let id = self.hub.id;
        let snapshot = Snapshot { repository: self.repository.to_owned(), commit: revision.commit.clone() };
        let gguf = revision.gguf(id)?;
        self.hub.reporter.begin(format!("downloading {id}"));
        let names = match &gguf {
            Some(model) => model.files.clone(),
            // The weights come last, so that an interrupted download never looks complete.
            None => self.fetch_small_files(revision, &snapshot).await?,
        };
        let weights = self.entries(revision, &snapshot, &names).await?;
        let sum = |bytes: fn(&Entry) -> u64| weights.iter().map(bytes).fold(0, u64::saturating_add);
        let (present, total) = (sum(|entry| entry.present), sum(|entry| entry.remote.size));
        // Past the middle there is little to save, and a file system without sparse files may lack room for the copy.
        if present < total / 2 && preflight.commit != revision.commit {
            preflight.refusal = self.check_headers(&snapshot, &weights, gguf.is_some(), preflight.check).await?;
            preflight.commit.clone_from(&revision.commit);
            expect_runnable(preflight, revision)?;
        }
        if present < total {
            tracing::info!("downloading {id} ({})", ByteSize(total - present));
        }
        let progress = Progress::start(&self.hub, present, total)?;
        for_each_file(&weights, async |entry| entry.fetch(Some(&progress)).await).await?;
        store::publish(&snapshot).with_context(|| format!("cannot write in {}", self.repository.display()))?;
        Ok(if gguf.is_some() { snapshot.folder().join(&names[0]) } else { snapshot.folder() })
    }

    /// Returns the names of the weights' files.
    async fn fetch_small_files(&self, revision: &Revision, snapshot: &Snapshot) -> Result<Vec<String>> {
        for name in cache::REQUIRED {
            ensure!(revision.has(name), "it has no {name}");
        }
        let names = Vec::from_iter(cache::small_files().filter(|name| revision.has(name)).map(String::from));
        for_each_file(&self.entries(revision, snapshot, &names).await?, async |entry| entry.fetch(None).await).await?;
        let index = if revision.has(ftw::INDEX) { ftw::INDEX } else { cache::INDEX };
        let weights = cache::served_files(&snapshot.folder(), |name| revision.has(name));
        Ok(Vec::from_iter(weights.with_context(|| format!("it has a broken {index}"))?))
    }

    async fn entries(&self, revision: &Revision, snapshot: &Snapshot, names: &[String]) -> Result<Vec<Entry<'_>>> {
        let files = self.hub.files(revision, names).await?;
        Ok(files.into_iter().map(|file| Entry::new(&self.hub, snapshot, file)).collect())
    }

    /// Runs `check` on a header-only copy. Returns why the model cannot run, if it cannot.
    async fn check_headers(
        &self,
        snapshot: &Snapshot,
        weights: &[Entry<'_>],
        is_gguf: bool,
        check: Check,
    ) -> Result<Option<String>> {
        // A container may have no other folder that it can write in.
        let folder =
            fs::create_dir_all(self.repository).and_then(|()| TempDir::with_prefix_in(".outline-", self.repository));
        let folder = folder.with_context(|| format!("cannot write in {}", self.repository.display()))?;
        let files = Vec::from_iter(weights.iter().map(|entry| &entry.remote));
        let path = if is_gguf {
            header_only::gguf(&self.hub, &files, folder.path()).await?
        } else {
            for name in cache::small_files().filter(|name| snapshot.has(name)) {
                fs::copy(snapshot.folder().join(name), folder.path().join(name))?;
            }
            header_only::safetensors(&self.hub, &files, folder.path()).await?;
            folder.path().to_owned()
        };
        let name = self.hub.id.to_string();
        let model = Model { path, name: name.clone() };
        let refusal = tokio::task::spawn_blocking(move || check(model).err()).await?;
        Ok(refusal.map(|error| lookup::name_error(&name, Some(&folder), format!("{error:#}")).to_string()))
    }
}

fn expect_runnable(preflight: &Preflight, revision: &Revision) -> Result<()> {
    let Some(why) = preflight.refusal.as_ref().filter(|_| preflight.commit == revision.commit) else { return Ok(()) };
    let reason = format!("its headers show that it cannot be run: {why}");
    bail!(Unavailable::new(reason, "choose another model, or another quantization of this one"))
}
