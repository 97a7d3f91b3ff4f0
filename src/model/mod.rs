//! Turns `--model` into a path on this machine.

mod blob;
mod cache;
mod choice;
#[cfg(feature = "download")]
mod download;
mod herald;
#[cfg(feature = "download")]
mod hub;
#[cfg(feature = "download")]
mod outline;
pub mod present;
#[cfg(feature = "download")]
mod progress;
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
use spillway_proto::{SecureChannel, WorkerStatus};

use crate::cli::ModelFlags;
use cache::{Cached, Snapshot};
use herald::Herald;
use unavailable::Unavailable;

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

/// A worker that waits for the model: the way to its scheduler, and a status with its id and device.
pub type Waiting = (SecureChannel, WorkerStatus);

/// A path wins over a hub id, and a sound copy in the hub cache is used with no call to the hub.
///
/// While workers are `waiting`, only a mistake in the command is an error. Any other failure becomes their status, and
/// is tried again.
pub async fn find(flags: &ModelFlags, waiting: Vec<Waiting>) -> Result<Model> {
    let (path, persists) = (Path::new(&flags.model), !waiting.is_empty());
    let id = path.to_str().and_then(HubId::parse).filter(|_| !path.exists());
    let (herald, mut preflight, mut pause) = (Herald::new(waiting), Preflight::default(), FIRST_PAUSE);
    let model = loop {
        let outcome = match id {
            Some(id) => from_hub(id, &herald, &mut preflight).await.map(|path| Model { path, name: id.to_string() }),
            None => local(path),
        };
        let error = match outcome {
            Ok(model) => break model,
            Err(error) => error,
        };
        let Some(failure) = Unavailable::of(&error).filter(|_| persists) else {
            return Err(Unavailable::with_remedy(error));
        };
        let wait = failure.retry_after.unwrap_or(pause);
        herald.fail(failure);
        tokio::time::sleep(wait).await;
        pause = MAX_PAUSE.min(pause * 2);
    };
    herald.succeed();
    Ok(Model { name: flags.served_model_name.clone().unwrap_or(model.name), ..model })
}

fn local(given: &Path) -> Result<Model> {
    ensure!(given.exists(), "no such model: {given:?} is not a folder, a file or a hub id (owner/name[:tag])");
    // Links stay unresolved: a file in the hub cache points away from its config.json or its other shards.
    let path = std::path::absolute(given).with_context(|| format!("cannot locate {given:?}"))?;
    let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
    let last_part = |path: &Path| path.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned());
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

/// The last check of a model from its headers, which later tries at the same commit do not repeat.
#[derive(Default)]
#[cfg_attr(not(feature = "download"), expect(dead_code))]
struct Preflight {
    commit: String,
    /// Why the model cannot run, if it cannot.
    refusal: Option<String>,
}

/// One try at a hub id.
#[cfg_attr(not(feature = "download"), expect(unused_variables))]
async fn from_hub(id: HubId<'_>, herald: &Herald, preflight: &mut Preflight) -> Result<PathBuf> {
    let repository = cache::repository(id)?;
    let offline = variables::offline();
    #[cfg(feature = "download")]
    if offline.is_none() {
        return download::ensure_cached(id, &repository, herald, preflight).await;
    }
    let held = match Cached::exact(&repository, id).map(Ok).or_else(|| Cached::closest(&repository, id)) {
        Some(Ok(model)) => return verify::fully(&model, herald).await.map(|()| model.path),
        Some(Err(why)) => format!(", which {why}"),
        None => String::new(),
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
