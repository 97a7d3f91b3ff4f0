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
    api::{Hub, RemoteFile, Revision},
    cache::{self, Cached, Snapshot},
    for_each_file, header_only, lookup,
    manifest::{self, Manifest},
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
    let mut cached = Cached::exact(repository, id);
    if let Some(model) = cached.as_mut().filter(|model| model.manifest.is_none()) {
        model.manifest = ask_for_manifest(id, &model.snapshot, reporter).await;
    }
    // A damaged copy is repaired from its own commit, so that a model is never updated unasked.
    let (context, commit) = match cached {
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
    downloader.fetch(&revision, "main", preflight).await.context(context)
}

/// The path of a verified copy of what a branch, a tag or a commit is on the hub now.
pub async fn pull(id: HubId<'_>, name: &str, repository: &Path, preflight: &mut Preflight) -> Result<PathBuf> {
    let reporter = StatusReporter::default();
    let downloader = Downloader { hub: Hub::new(id, &reporter)?, repository };
    let fetched = async { downloader.fetch(&downloader.hub.revision(name).await?, name, preflight).await };
    let at = if name == "main" { String::new() } else { format!(" at {name}") };
    fetched.await.with_context(|| format!("cannot download {id}{at}"))
}

/// For a model that an earlier version or another tool has fetched. It still serves if the hub does not answer.
async fn ask_for_manifest(id: HubId<'_>, snapshot: &Snapshot, reporter: &StatusReporter) -> Option<Manifest> {
    let hub = Hub::new(id, reporter).ok()?.without_retries();
    let revision = hub.revision(&snapshot.commit).await.ok()?;
    let names = revision.small_files();
    // A gated model lists its files to anyone.
    let Ok(files) = hub.files(&revision, &names).await else {
        return Some(names.into_iter().map(|name| (name, None)).collect());
    };
    Some(manifest_of(&files)).inspect(|manifest| manifest::record(snapshot, manifest))
}

fn manifest_of<'a>(files: impl IntoIterator<Item = &'a RemoteFile>) -> Manifest {
    files.into_iter().map(|file| (file.name.clone(), Some((file.size, file.etag.clone())))).collect()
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
                Err(error) if !error.is::<Unavailable>() => {
                    let main = self.hub.revision("main").await?;
                    tracing::warn!("the hub has dropped commit {commit}, so {} is fetched in its place", main.commit);
                    return Ok(main);
                }
                outcome => return outcome,
            }
        }
        self.hub.revision("main").await
    }

    /// Returns the model's folder, or the first file of its GGUF. `name` then stands for that revision in the cache.
    async fn fetch(&self, revision: &Revision, name: &str, preflight: &mut Preflight) -> Result<PathBuf> {
        preflight.recall(&revision.commit)?;
        let id = self.hub.id;
        let snapshot = Snapshot { repository: self.repository.to_owned(), commit: revision.commit.clone() };
        let gguf = revision.gguf(id)?;
        self.hub.reporter.begin(format!("downloading {id}"));
        let (small, names) = match &gguf {
            Some(model) => (Manifest::new(), model.files.clone()),
            // The weights come last, so that an interrupted download never looks complete.
            None => self.fetch_small_files(revision, &snapshot).await?,
        };
        let weights = self.entries(revision, &snapshot, &names).await?;
        let mmproj = Vec::from_iter(gguf.as_ref().and_then(|model| revision.mmproj(model)));
        let mmproj = self.entries(revision, &snapshot, &mmproj).await?;
        let sum = |bytes: fn(&Entry) -> u64| mmproj.iter().chain(&weights).map(bytes).fold(0, u64::saturating_add);
        let (present, total) = (sum(|entry| entry.present), sum(|entry| entry.remote.size));
        // Past the middle there is little to save, and a file system without sparse files may lack room for the copy.
        if present < total / 2 && preflight.passed != revision.commit {
            let (check, is_gguf) = (preflight.check, gguf.is_some());
            let check = || self.check_headers(&snapshot, &small, &weights, is_gguf, check);
            // No hash vouches for a part of a file, so a refusal may come of a wrong byte.
            let refusal = if check().await?.is_some() { check().await? } else { None };
            preflight.conclude(&revision.commit, refusal)?;
        }
        if present < total {
            tracing::info!("downloading {id} ({})", ByteSize(total - present));
        }
        let progress = Progress::start(&self.hub, present, total)?;
        for files in [&mmproj, &weights] {
            for_each_file(files, async |entry| entry.fetch(Some(&progress)).await).await?;
        }
        if gguf.is_none() {
            manifest::record(&snapshot, &small);
        }
        store::publish(&snapshot, name).with_context(|| format!("cannot write in {}", self.repository.display()))?;
        Ok(if gguf.is_some() { snapshot.folder().join(&names[0]) } else { snapshot.folder() })
    }

    /// Returns their manifest, and the names of the weights' files.
    async fn fetch_small_files(&self, revision: &Revision, snapshot: &Snapshot) -> Result<(Manifest, Vec<String>)> {
        for name in cache::required(|name| revision.has(name)) {
            ensure!(revision.has(name), "it has no {name}");
        }
        let entries = self.entries(revision, snapshot, &revision.small_files()).await?;
        for_each_file(&entries, async |entry| entry.fetch(None).await).await?;
        let index = if revision.has(ftw::INDEX) { ftw::INDEX } else { cache::INDEX };
        let weights = cache::served_files(&snapshot.folder(), |name| revision.has(name));
        let weights = weights.with_context(|| format!("it has a broken {index}"))?;
        Ok((manifest_of(entries.iter().map(|entry| &entry.remote)), Vec::from_iter(weights)))
    }

    async fn entries(&self, revision: &Revision, snapshot: &Snapshot, names: &[String]) -> Result<Vec<Entry<'_>>> {
        let files = self.hub.files(revision, names).await?;
        Ok(files.into_iter().map(|file| Entry::new(&self.hub, snapshot, file)).collect())
    }

    /// Runs `check` on a header-only copy. Returns why the model cannot run, if it cannot.
    async fn check_headers(
        &self,
        snapshot: &Snapshot,
        small: &Manifest,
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
            for name in small.keys() {
                let copy = folder.path().join(name);
                copy.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::copy(snapshot.folder().join(name), copy)?;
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

impl Preflight {
    /// Repeats the last refusal of a commit, except at tries 2, 4, 8, 16 and each 32nd, which read its headers again.
    fn recall(&mut self, commit: &str) -> Result<()> {
        let Some((_, why)) = self.refusal.as_ref().filter(|(refused, _)| refused == commit) else {
            self.tries = 1;
            return Ok(());
        };
        self.tries += 1;
        if self.tries.is_power_of_two() || self.tries.is_multiple_of(32) { Ok(()) } else { bail!(cannot_run(why)) }
    }

    fn conclude(&mut self, commit: &str, refusal: Option<String>) -> Result<()> {
        self.refusal = refusal.map(|why| (commit.into(), why));
        if let Some((_, why)) = &self.refusal {
            bail!(cannot_run(why));
        }
        self.passed = commit.into();
        Ok(())
    }
}

fn cannot_run(why: &str) -> Unavailable {
    let reason = format!("its headers show that it cannot be run: {why}");
    Unavailable::new(reason, "choose another model, or another quantization of this one")
}
