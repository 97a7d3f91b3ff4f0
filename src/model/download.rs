//! Fetches the files that serving needs, and no others, into the hub cache.

use std::{
    collections::HashMap,
    io::IsTerminal,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use hf_hub::{
    HFClient, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressStyle};
use spillway_checkpoint::{GgufModel, ftw};
use spillway_proto::LoadProgress;
use tokio::sync::watch;

use super::{HubId, Waiting, cache, choice, herald};

/// Read where a model has them.
const OPTIONAL: [&str; 8] = [
    cache::INDEX,
    ftw::INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "hf_quant_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

/// A network that drops packets gives no error, only silence.
const FIRST_ANSWER: Duration = Duration::from_secs(20);

/// A model's folder, or the first file of its GGUF. `cached` stands in if the hub does not answer.
pub async fn fetch(folder: &Path, id: HubId<'_>, cached: Option<PathBuf>, waiting: Vec<Waiting>) -> Result<PathBuf> {
    let client = HFClient::builder().cache_dir(folder).retry_max_attempts(3).build().context("cannot use the hub")?;
    let repository = client.model(id.owner, id.name);
    let unreachable = |why: &dyn std::fmt::Display| {
        anyhow!("{id} is not a folder or in the hub cache, and {} cannot be reached: {why}", client.endpoint())
    };
    let info = match tokio::time::timeout(FIRST_ANSWER, repository.info().send()).await {
        Ok(Ok(info)) => info,
        Ok(Err(HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => {
            bail!("no such model: {id} is not a folder here or a public model on the hub; a private one needs HF_TOKEN")
        }
        Ok(Err(error)) => return cached.ok_or_else(|| unreachable(&anyhow!(error).root_cause())),
        Err(timeout) => return cached.ok_or_else(|| unreachable(&timeout)),
    };
    let progress = herald::start(waiting, format!("downloading {id}"));
    let listed: Vec<_> = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
    let has = |name: &str| listed.iter().any(|file| file == name);
    let failed = |error: HFError| anyhow!("cannot download {id}: {error}");
    if id.tag.is_some() || !cache::LEADS.into_iter().any(has) {
        let models = GgufModel::among(listed.iter().map(String::as_str));
        ensure!(id.tag.is_some() || !models.is_empty(), "{id} has no safetensors weights and no GGUF model");
        let model = choice::choose(&models, id.tag).map_err(|why| anyhow!("{} {why}", HubId { tag: None, ..id }))?;
        if let Some(shard) = model.files.iter().find(|file| !has(file)) {
            bail!("{id} lacks the shard {shard}");
        }
        let download =
            repository.snapshot_download().allow_patterns(model.files.iter().map(|file| literal(file)).collect());
        return Ok(download.progress(Bar::new(id, progress)?).send().await.map_err(failed)?.join(&model.files[0]));
    }
    for name in cache::REQUIRED {
        ensure!(has(name), "{id} has no {name}");
    }

    // The weights come last, so that an interrupted download never looks complete.
    let small = cache::REQUIRED.into_iter().chain(OPTIONAL).map(String::from).collect();
    let snapshot = repository.snapshot_download().allow_patterns(small).send().await.map_err(failed)?;
    let index = if has(ftw::INDEX) { ftw::INDEX } else { cache::INDEX };
    let weights = cache::served_files(&snapshot, has).with_context(|| format!("{id} has a broken {index}"))?;
    let download = repository.snapshot_download().allow_patterns(weights.into_iter().collect());
    download.progress(Bar::new(id, progress)?).send().await.map_err(failed)?;
    cache::complete_snapshot(folder, id).with_context(|| format!("{id} lacks a shard that its index names"))
}

/// The glob that matches only this name.
fn literal(file: &str) -> String {
    file.chars().map(|c| if "*?[]{}".contains(c) { format!("[{c}]") } else { c.into() }).collect()
}

struct Bar {
    bar: ProgressBar,
    progress: watch::Sender<LoadProgress>,
    /// Bytes received, by file.
    received: Mutex<HashMap<String, u64>>,
}

impl Bar {
    fn new(id: HubId, progress: watch::Sender<LoadProgress>) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
        Ok(Self {
            bar: ProgressBar::no_length().with_style(style).with_message(id.to_string()),
            progress,
            received: Mutex::default(),
        })
    }

    /// Counts per file and in total arrive mixed, and either may lag.
    fn advance(&self, bytes: u64) {
        let (before, total) = (self.bar.position(), self.bar.length().unwrap_or(0).max(1));
        self.bar.set_position(bytes.max(before));
        if bytes * 100 / total > before * 100 / total {
            self.progress.send_modify(|progress| (progress.done, progress.total) = (bytes, total));
        }
        // A log has no bar, and gets a line for each tenth.
        if !std::io::stderr().is_terminal() && bytes * 10 / total > before * 10 / total {
            tracing::info!("downloaded {} of {}", ByteSize(bytes), ByteSize(total));
        }
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if self.bar.length().is_none() => {
                tracing::info!("downloading {} ({})", self.bar.message(), ByteSize(*total_bytes));
                self.bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                let mut received = self.received.lock().unwrap_or_else(PoisonError::into_inner);
                received.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                self.advance(received.values().sum());
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.advance(*bytes_completed),
            DownloadEvent::Start { .. } | DownloadEvent::Complete => {}
        }
    }
}
