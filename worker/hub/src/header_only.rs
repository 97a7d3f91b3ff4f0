//! A header-only copy of a hub model: its small files, and sparse files of the right size that hold only the headers.
//!
//! What is broken is left for the checkpoint's reader to refuse.

use std::{
    fs::{self, File},
    io::{Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::Value;
use spillway_checkpoint::{Listing, ftw};

use crate::{
    HubId,
    api::{Hub, RemoteFile},
    cache, for_each_file,
    status::StatusReporter,
};

/// More than any small file or header has.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// A GGUF header does not give its length, and holds the tokenizer.
const GGUF_GUESSES: [u64; 5] = [1 << 20, 4 << 20, 16 << 20, 64 << 20, MAX_HEADER_BYTES];
/// How the names of the tensors that are divided by end, and the number 1 in their type.
const DIVISORS: [(&str, &[u8]); 2] =
    [("global_scale", &1f32.to_le_bytes()), ("heads_vocab_sizes", &1i64.to_le_bytes())];

/// Fills `folder`, and returns the model's path in it. The tag may also name one safetensors or Q4NX file.
pub async fn fetch(id: HubId<'_>, folder: &Path) -> Result<PathBuf> {
    let reporter = StatusReporter::default();
    let hub = Hub::new(id, &reporter)?;
    let revision = hub.revision("main").await?;
    let is_weights =
        |name: &&str| revision.has(name) && [".safetensors", ".q4nx"].iter().any(|end| name.ends_with(end));
    let named = id.tag.filter(is_weights);
    if named.is_none()
        && let Some(model) = revision.gguf(id)?
    {
        return gguf(&hub, &Vec::from_iter(&hub.files(&revision, &model.files).await?), folder).await;
    }
    let small = hub.files(&revision, &revision.small_files()).await?;
    for_each_file(&small, async |file| copy(&hub, file, 0..MAX_HEADER_BYTES, folder).await.map(drop)).await?;
    let mut names = cache::served_files(folder, |name| revision.has(name)).unwrap_or_default();
    if let Some(named) = named.filter(|named| !names.contains(*named)) {
        names = [named.into()].into();
    }
    let names = Vec::from_iter(names.into_iter().filter(|name| revision.has(name)));
    safetensors(&hub, &Vec::from_iter(&hub.files(&revision, &names).await?), folder).await?;
    Ok(named.map_or(folder.to_owned(), |name| folder.join(name)))
}

/// Copies the headers of files of safetensors, Q4NX or FTW. Any index is in the folder already.
pub async fn safetensors(hub: &Hub<'_>, files: &[&RemoteFile], folder: &Path) -> Result<()> {
    let ftw_index = cache::parse_json(&fs::read(folder.join(ftw::INDEX)).unwrap_or_default());
    for_each_file(files, async |remote| {
        // FTW's shards have no header.
        if remote.name.ends_with(".ftw") {
            let (mut file, _) = copy(hub, remote, 0..0, folder).await?;
            return fill_divisors(&mut file, ftw_tensors(&ftw_index, &remote.name));
        }
        let (_, start) = copy(hub, remote, 0..8, folder).await?;
        let Some(&length) = start.first_chunk() else { return Ok(()) };
        // Enough of anything else shows what it is, such as a Git LFS pointer.
        let end = Some(u64::from_le_bytes(length))
            .filter(|&length| length < MAX_HEADER_BYTES)
            .map_or(64, |length| 8 + length);
        let (mut file, header) = copy(hub, remote, 8..end, folder).await?;
        let header = cache::parse_json(&header);
        let tensors = header.as_object().into_iter().flatten().map(|(name, tensor)| {
            let [from, to] = [0, 1].map(|i| end.saturating_add(tensor["data_offsets"][i].as_u64().unwrap_or(0)));
            (name.as_str(), from..to)
        });
        fill_divisors(&mut file, tensors)
    })
    .await
}

/// Where each tensor lies, counted from the start of one shard. Those of earlier shards come out empty.
fn ftw_tensors<'a>(index: &'a Value, shard: &str) -> impl Iterator<Item = (&'a str, Range<u64>)> {
    let list = |key: &str| index[key].as_array().into_iter().flatten();
    let number = |entry: &Value, key: &str| entry[key].as_u64().unwrap_or(0);
    let origin = list("shards").find(|entry| entry["file"] == shard).map_or(0, |entry| number(entry, "global_off"));
    list("tensors").map(move |tensor| {
        let from = number(tensor, "global_off");
        let to = from.saturating_add(number(tensor, "nbytes"));
        (tensor["name"].as_str().unwrap_or_default(), from.saturating_sub(origin)..to.saturating_sub(origin))
    })
}

/// Zeros do for every tensor but those that are divided by.
fn fill_divisors<'a>(file: &mut File, tensors: impl Iterator<Item = (&'a str, Range<u64>)>) -> Result<()> {
    let (size, mut room) = (file.metadata()?.len(), MAX_HEADER_BYTES);
    for (name, place) in tensors {
        if let Some((_, one)) = DIVISORS.iter().find(|(end, _)| name.ends_with(end)) {
            let bytes = place.end.min(size).saturating_sub(place.start).min(room);
            room -= bytes;
            write_ones(file, place.start.min(size), bytes, one)?;
        }
    }
    Ok(())
}

/// Copies the headers of the shards of a GGUF model, and returns the path of the first.
pub async fn gguf(hub: &Hub<'_>, shards: &[&RemoteFile], folder: &Path) -> Result<PathBuf> {
    let (first, others) = shards.split_first().context("a GGUF model has no file")?;
    let path = folder.join(&first.name);
    // Only the first shard has metadata.
    for_each_file(others, async |shard| copy(hub, shard, 0..GGUF_GUESSES[0], folder).await.map(drop)).await?;
    let mut fetched = 0;
    for guess in GGUF_GUESSES {
        copy(hub, first, fetched..guess, folder).await?;
        fetched = guess;
        if Listing::read(&path).is_ok() {
            break;
        }
    }
    if let Some((file, start, bytes)) = spillway_checkpoint::gguf::locate_rope_freqs(&path) {
        let mut file = File::options().write(true).open(file)?;
        write_ones(&mut file, start, MAX_HEADER_BYTES.min(bytes as u64), &1f32.to_le_bytes())?;
    }
    Ok(path)
}

/// `one` is the number in the tensor's type.
fn write_ones(file: &mut File, start: u64, bytes: u64, one: &[u8]) -> Result<()> {
    file.seek(SeekFrom::Start(start))?;
    Ok(file.write_all(&one.repeat(bytes as usize / one.len()))?)
}

/// Puts some of a file's bytes into a sparse file of its size, and returns those too.
async fn copy(hub: &Hub<'_>, remote: &RemoteFile, range: Range<u64>, folder: &Path) -> Result<(File, Vec<u8>)> {
    let range = range.start.min(remote.size)..range.end.min(remote.size);
    let bytes = hub.read(remote, range.clone()).await?;
    let path = folder.join(&remote.name);
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let mut file = File::options().write(true).create(true).truncate(false).open(&path)?;
        file.set_len(remote.size)?;
        file.seek(SeekFrom::Start(range.start))?;
        file.write_all(&bytes).map(|()| file)
    };
    let place = folder.parent().unwrap_or(folder).display();
    let file = write().with_context(|| format!("cannot write a sparse file of {} bytes in {place}", remote.size))?;
    Ok((file, bytes))
}
