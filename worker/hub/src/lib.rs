//! Turns `--model` into a path on this machine: a folder or file, a copy in the Hugging Face hub cache, or a download.
//!
//! A file enters the cache only with the hub's size and hash. The crate knows nothing of workers, devices or gRPC.

#[cfg(feature = "download")]
mod api;
mod blob;
mod cache;
#[cfg(feature = "download")]
mod download;
mod gguf_tag;
#[cfg(feature = "download")]
mod header_only;
mod id;
pub mod library;
pub mod lookup;
mod manifest;
#[cfg(feature = "download")]
mod progress;
mod removal;
mod status;
#[cfg(feature = "download")]
mod store;
mod unavailable;
mod variables;
mod verify;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use spillway_checkpoint::{GgufModel, find_gguf, ftw};

use cache::{Cached, Snapshot};
use id::HubId;
use library::last_part;
pub use removal::Removal;
pub use status::{Status, StatusReporter, Step};
pub use unavailable::Unavailable;

/// Files that are fetched or hashed at once, as in `huggingface_hub`.
const PARALLEL_FILES: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// With the 10 s for which a request may be silent, tries are under 30 s apart.
const MAX_PAUSE: Duration = Duration::from_secs(15);

pub struct Model {
    pub path: PathBuf,
    /// What the API calls it.
    pub name: String,
}

/// Says why a model cannot be served. It runs on a header-only copy, before the weights are downloaded.
pub type Check = fn(Model) -> Result<()>;

/// A path wins over a hub id, and a verified copy in the hub cache with a manifest is used with no call to the hub.
///
/// With a `reporter`, only a mistake in the command is an error. Any other failure is reported, and retried with
/// exponential backoff.
pub async fn find(path: &Path, check: Check, reporter: Option<StatusReporter>) -> Result<Model> {
    let id = HubId::unless_path(path);
    let retries = reporter.is_some();
    let reporter = reporter.unwrap_or_default();
    let mut preflight = Preflight { check, passed: String::new(), refusal: None, tries: 0 };
    let mut pause = FIRST_PAUSE;
    let tries = async {
        loop {
            let outcome = match id {
                Some(id) => {
                    from_hub(id, &reporter, &mut preflight).await.map(|path| Model { path, name: id.to_string() })
                }
                None => local(path),
            };
            let Err(error) = outcome else { return outcome };
            let Some(failure) = Unavailable::of(&error).filter(|_| retries) else {
                return Err(Unavailable::with_remedy(error));
            };
            let wait = failure.retry_after.unwrap_or(pause);
            reporter.fail(failure);
            tokio::time::sleep(wait).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    };
    let model = tokio::select! {
        model = tries => model?,
        Some(model) = filled_meanwhile(id, &reporter) => model,
    };
    reporter.succeed();
    Ok(model)
}

/// The hub may ask for a pause of minutes, in which someone else may fill or mend the cache.
async fn filled_meanwhile(id: Option<HubId<'_>>, reporter: &StatusReporter) -> Option<Model> {
    let (id, repository) = (id?, cache::repository(id?).ok()?);
    loop {
        tokio::time::sleep(MAX_PAUSE).await;
        if reporter.is_stalled()
            && let Some(model) = Cached::exact(&repository, id).filter(|model| model.manifest.is_some())
            && verify::fully(&model, &StatusReporter::default()).await.is_ok()
        {
            return Some(Model { path: model.path, name: id.to_string() });
        }
    }
}

/// Fetches a branch, a tag or a commit, whatever the cache holds already. Files that it has are not fetched again.
#[cfg_attr(not(feature = "download"), expect(unused_variables))]
pub async fn pull(given: &str, revision: &str, check: Check) -> Result<library::Entry> {
    let id = HubId::parse(given).with_context(|| format!("{given:?} is not a hub id (owner/name[:tag])"))?;
    ensure!(cache::stays_inside(revision), "{revision:?} is not a branch, a tag or a commit");
    if let Some(variable) = variables::offline() {
        bail!("cannot download {id}; unset {variable} to allow it");
    }
    #[cfg(not(feature = "download"))]
    bail!("this build cannot download, so run `hf download {}`", HubId { tag: None, ..id });
    #[cfg(feature = "download")]
    {
        let repository = cache::repository(id)?;
        let mut preflight = Preflight { check, passed: String::new(), refusal: None, tries: 0 };
        let path = download::pull(id, revision, &repository, &mut preflight).await.map_err(Unavailable::with_remedy)?;
        let entry = library::in_repository(&repository).into_iter().find(|entry| entry.path == path);
        entry.with_context(|| format!("{} was deleted as it was fetched", path.display()))
    }
}

pub fn is_hub_id(given: &str) -> bool {
    library::repository_of(given).is_some()
}

/// The name that [`find`] gives a model, or would if it were there.
pub fn name_of(given: &Path) -> String {
    match HubId::unless_path(given) {
        Some(id) => id.to_string(),
        None => local(given).map_or_else(|_| last_part(given), |model| model.name),
    }
}

fn local(given: &Path) -> Result<Model> {
    if let Some(entry) = given.to_str().filter(|_| !given.exists()).and_then(library::named) {
        return Ok(Model { name: entry.name, ..local(&entry.path)? });
    }
    ensure!(given.exists(), "no such model: {given:?} is not a folder, a file or a hub id (owner/name[:tag])");
    // Links stay unresolved: a file in the hub cache points away from its config.json or its other shards.
    let path = std::path::absolute(given).with_context(|| format!("cannot locate {given:?}"))?;
    let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
    let snapshot = Snapshot::at(folder);
    let name = snapshot.as_ref().and_then(Snapshot::hub_id).unwrap_or_else(|| last_part(folder));
    let Some(file) = find_gguf(&path)? else {
        // An FTW folder that was made from a GGUF file has none, and is refused with the reason.
        let has_config = ["config.json", ftw::INDEX].iter().any(|file| folder.join(file).symlink_metadata().is_ok());
        ensure!(has_config, "no such model: {folder:?} has no config.json, and no GGUF model was found");
        snapshot.iter().try_for_each(verify::small_files)?;
        return Ok(Model { path, name });
    };
    let file_name = last_part(&file);
    let name = if path.is_dir() { name } else { GgufModel::of(&file_name).map_or(file_name, |model| model.stem) };
    Ok(Model { path: file, name })
}

/// What the checks of a model's headers have found, so that not every try reads them all again.
#[cfg_attr(not(feature = "download"), expect(dead_code))]
struct Preflight {
    check: Check,
    /// The commit that can run.
    passed: String,
    /// The commit that cannot, and why.
    refusal: Option<(String, String)>,
    /// At that commit.
    tries: u32,
}

/// One try at a hub id.
#[cfg_attr(not(feature = "download"), expect(unused_variables))]
async fn from_hub(id: HubId<'_>, reporter: &StatusReporter, preflight: &mut Preflight) -> Result<PathBuf> {
    let repository = cache::repository(id)?;
    let offline = variables::offline();
    #[cfg(feature = "download")]
    if offline.is_none() {
        return download::ensure_cached(id, &repository, reporter, preflight).await;
    }
    let held = match Cached::exact(&repository, id).map(Ok).or_else(|| Cached::closest(&repository, id)) {
        Some(Ok(model)) => return verify::fully(&model, reporter).await.map(|()| model.path),
        Some(Err(why)) => format!(", which {why}"),
        None => {
            let folder = Snapshot::main(&repository).filter(|_| id.tag.is_none()).map(Cached::folder);
            folder.as_ref().and_then(Cached::lacks).map_or(String::new(), |name| format!(", which lacks {name}"))
        }
    };
    let remedy = match offline {
        Some(variable) => format!("unset {variable} to download it"),
        None => format!("this build cannot download, so run `hf download {}`", HubId { tag: None, ..id }),
    };
    let cache = repository.parent().unwrap_or(&repository);
    bail!("no such model: {id} is not a folder here, and not complete in the hub cache at {cache:?}{held}; {remedy}")
}

/// Works on several files at once, and drops the rest at the first failure.
async fn for_each_file<T>(files: &[T], work: impl AsyncFn(&T) -> Result<()>) -> Result<()> {
    stream::iter(files).map(|file| work(file)).buffer_unordered(PARALLEL_FILES).try_collect().await
}
