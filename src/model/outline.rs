//! A hub model without its weights: the small files, and sparse files of the right size that hold only the headers.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Seek, SeekFrom, Write},
    path::{Component, Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel, repository::RepoTreeEntry};
use serde_json::Value;
use spillway_checkpoint::{Checkpoint, GgufModel, ftw, q4nx};
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::{HubId, cache, choice};

/// How the names of the small files end.
const SMALL: [&str; 7] = [
    "config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    cache::INDEX,
    ftw::INDEX,
];
/// More than any small file or header has.
const LARGEST: u64 = 128 << 20;
/// A GGUF header does not give its length, and holds the tokenizer.
const GGUF_GUESSES: [u64; 4] = [1 << 20, 4 << 20, 16 << 20, 64 << 20];
/// How the names of the tensors that are divided by end, and the number 1 in their type.
const DIVISORS: [(&str, &[u8]); 2] =
    [("global_scale", &1f32.to_le_bytes()), ("heads_vocab_sizes", &1i64.to_le_bytes())];
const SILENCE: Duration = Duration::from_secs(20);

/// Fills `folder`, and returns the model's path in it.
pub async fn fetch(id: HubId<'_>, folder: &Path) -> Result<PathBuf> {
    let client = HFClient::builder().retry_max_attempts(3).build().context("cannot use the hub")?;
    let repository = client.model(id.owner, id.name);
    let sizes = list(&repository).await;
    let sizes =
        sizes.with_context(|| format!("{id} is not on this machine, and {} does not give it", client.endpoint()))?;
    let outline = Outline { repository, sizes, folder };
    let is_weights = |name: &&str| outline.has(name) && [".safetensors", ".q4nx"].iter().any(|end| name.ends_with(end));
    let filled = if id.tag.is_none()
        && [cache::INDEX, "model.safetensors", ftw::INDEX].iter().any(|file| outline.has(file))
    {
        outline.safetensors(None).await.map(|()| folder.to_owned())
    } else if let Some(file) = id.tag.or(Some(q4nx::FILE)).filter(is_weights) {
        outline.safetensors(Some(file)).await.map(|()| folder.join(file))
    } else {
        let models = GgufModel::among(outline.sizes.keys().map(String::as_str));
        ensure!(id.tag.is_some() || !models.is_empty(), "{id} has no safetensors weights and no GGUF model");
        let model = choice::choose(&models, id.tag).map_err(|why| anyhow!("{} {why}", HubId { tag: None, ..id }))?;
        outline.gguf(model).await
    };
    filled.with_context(|| format!("cannot read the headers of {id}"))
}

/// The size of each file.
async fn list(repository: &HFRepository<RepoTypeModel>) -> Result<BTreeMap<String, u64>> {
    let (mut entries, mut sizes) = (pin!(repository.list_tree().recursive(true).send()?), BTreeMap::new());
    while let Some(entry) = answer(async { entries.next().await.transpose() }).await? {
        if let RepoTreeEntry::File { path, size, .. } = entry {
            sizes.insert(path, size);
        }
    }
    Ok(sizes)
}

async fn answer<T>(request: impl Future<Output = Result<T, HFError>>) -> Result<T> {
    match timeout(SILENCE, request).await? {
        Err(HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
            bail!("no such model is public, and a private one needs HF_TOKEN")
        }
        result => result.map_err(|error| anyhow!("{}", anyhow!(error).root_cause())),
    }
}

/// `one` is the number in the tensor's type.
fn write_ones(file: &mut File, start: u64, bytes: u64, one: &[u8]) -> Result<()> {
    file.seek(SeekFrom::Start(start))?;
    Ok(file.write_all(&one.repeat(bytes as usize / one.len()))?)
}

struct Outline<'a> {
    repository: HFRepository<RepoTypeModel>,
    sizes: BTreeMap<String, u64>,
    folder: &'a Path,
}

impl Outline<'_> {
    fn has(&self, name: &str) -> bool {
        self.sizes.contains_key(name)
    }

    /// The model's files or the `named` one, which may be Q4NX. What is broken or missing is left for the checkpoint's
    /// reader to refuse.
    async fn safetensors(&self, named: Option<&str>) -> Result<()> {
        for name in self.sizes.keys().filter(|name| !name.contains('/') && SMALL.iter().any(|end| name.ends_with(end)))
        {
            self.copy(name, LARGEST).await?;
        }
        let mut files = cache::served_files(self.folder, |name| self.has(name)).unwrap_or_default();
        if let Some(named) = named.filter(|named| !files.contains(*named)) {
            files = [named.into()].into();
        }
        for name in files.iter().filter(|name| self.has(name)) {
            // FTW's shards have no header.
            if name.ends_with(".ftw") {
                self.copy(name, 0).await?;
                continue;
            }
            let (_, start) = self.copy(name, 8).await?;
            let length = start.first_chunk().map(|&length| u64::from_le_bytes(length));
            // Enough of anything else shows what it is, such as a Git LFS pointer.
            let end = length.filter(|&length| length < LARGEST).map_or(64, |length| 8 + length);
            let (mut file, start) = self.copy(name, end).await?;
            // Zeros do for every tensor but those that are divided by.
            let header = serde_json::from_slice(start.get(8..).unwrap_or_default()).unwrap_or(Value::Null);
            let divisors = header.as_object().into_iter().flatten().filter_map(|(name, tensor)| {
                DIVISORS.iter().find(|(end, _)| name.ends_with(end)).map(|(_, one)| (tensor, one))
            });
            let (size, mut room) = (file.metadata()?.len(), LARGEST);
            for (tensor, one) in divisors {
                let [from, to] = [0, 1].map(|i| end.saturating_add(tensor["data_offsets"][i].as_u64().unwrap_or(0)));
                let bytes = to.min(size).saturating_sub(from).min(room);
                room -= bytes;
                write_ones(&mut file, from.min(size), bytes, one)?;
            }
        }
        Ok(())
    }

    async fn gguf(&self, model: &GgufModel) -> Result<PathBuf> {
        let path = self.folder.join(&model.files[0]);
        // Only the first shard has metadata.
        for name in &model.files[1..] {
            self.copy(name, GGUF_GUESSES[0]).await?;
        }
        for guess in GGUF_GUESSES {
            self.copy(&model.files[0], guess).await?;
            let Ok(checkpoint) = Checkpoint::open(&path) else { continue };
            if let Some((file, start, bytes)) = checkpoint.locate_divisors() {
                write_ones(
                    &mut File::options().write(true).open(file)?,
                    start,
                    LARGEST.min(bytes as u64),
                    &1f32.to_le_bytes(),
                )?;
            }
            break;
        }
        Ok(path)
    }

    /// Makes a file of the hub's size with only its first bytes, and returns those too.
    async fn copy(&self, name: &str, most: u64) -> Result<(File, Vec<u8>)> {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "{name:?} lies outside the model's folder");
        let size = *self.sizes.get(name).with_context(|| format!("the shard {name} is missing"))?;
        let start = self.read(name, size.min(most)).await.with_context(|| name.to_owned())?;
        let path = self.folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(self.folder))?;
        let mut file = File::create(path)?;
        file.write_all(&start)?;
        file.set_len(size).context("the folder for temporary files cannot hold a sparse file; set TMPDIR")?;
        Ok((file, start))
    }

    /// A file's first bytes. A mirror that ignores the range is hung up on.
    async fn read(&self, name: &str, wanted: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if wanted > 0 {
            let request = self.repository.download_file_stream().filename(name).range(0..wanted);
            let (_, mut stream) = answer(request.send()).await?;
            while (bytes.len() as u64) < wanted {
                let chunk = answer(async { stream.next().await.transpose() }).await?;
                bytes
                    .extend_from_slice(&chunk.with_context(|| format!("only {} of {wanted} bytes came", bytes.len()))?);
            }
        }
        bytes.truncate(wanted as usize);
        Ok(bytes)
    }
}
