//! Brings files into the hub cache, under the locks that `huggingface_hub` takes.
//!
//! A file grows as `blobs/ETAG.incomplete`, which outlasts a failure or the process, and is renamed once it is
//! verified.

use std::{
    fs::{self, File, TryLockError},
    io::{self, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncSeekExt, AsyncWriteExt},
    time::sleep,
};

use crate::{
    api::{self, Hub, RemoteFile},
    blob::{Blob, MAX_SMALL},
    cache::Snapshot,
    progress::Progress,
    variables,
};

const LOCK_POLL: Duration = Duration::from_millis(200);

/// A file of the hub, and its places in the cache.
pub struct Entry<'a> {
    hub: &'a Hub<'a>,
    pub remote: RemoteFile,
    blob: Blob,
    /// In the snapshot.
    link: PathBuf,
    /// How much of it was in the cache at first, intact or not.
    pub present: u64,
}

impl<'a> Entry<'a> {
    pub fn new(hub: &'a Hub, snapshot: &Snapshot, remote: RemoteFile) -> Self {
        let blob = Blob { repository: snapshot.repository.clone(), etag: remote.etag.clone() };
        let mut entry = Self { hub, link: snapshot.folder().join(&remote.name), remote, blob, present: 0 };
        let is_whole = [&entry.link, &entry.path("")].into_iter().any(|file| length(file) == Some(entry.remote.size));
        entry.present = if is_whole { entry.remote.size } else { entry.resumable() };
        entry
    }

    /// Leaves a verified file in the snapshot, and fetches only what that takes.
    pub async fn fetch(&self, progress: Option<&Progress<'_>>) -> Result<()> {
        let mut counted = self.present;
        let mut report = |bytes| progress.map_or((), |it| it.advance(std::mem::replace(&mut counted, bytes), bytes));
        let work = async {
            // This needs no lock, so a cache that is read-only will do.
            if self.is_intact(&self.link).await? {
                return Ok(());
            }
            let _lock = self.lock().await?;
            if !self.is_intact(&self.link).await? {
                self.back_up_rejected()?;
                if !self.is_intact(&self.path("")).await? {
                    self.download(&mut report).await?;
                }
                self.link()?;
            }
            report(self.remote.size);
            anyhow::Ok(())
        };
        work.await.with_context(|| self.remote.name.clone())
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.blob.repository.join("blobs").join(format!("{}{suffix}", self.blob.etag))
    }

    /// The bytes that an earlier try left. They are of use only if a hash will vouch for them.
    fn resumable(&self) -> u64 {
        length(&self.path(".incomplete"))
            .filter(|&bytes| bytes <= self.remote.size && self.blob.is_hashed())
            .unwrap_or(0)
    }

    async fn is_intact(&self, file: &Path) -> io::Result<bool> {
        Ok(length(file) == Some(self.remote.size) && self.blob.verify(file).await?)
    }

    /// The system releases the lock when the file is closed, however the process ends.
    async fn lock(&self) -> io::Result<File> {
        let repository = &self.blob.repository;
        let folder = repository.with_file_name(".locks").join(repository.file_name().unwrap_or_default());
        fs::create_dir_all(&folder)?;
        let lock = File::options()
            .append(true)
            .read(true)
            .create(true)
            .open(folder.join(format!("{}.lock", self.blob.etag)))?;
        let mut has_waited = false;
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {}
                // Some network file systems have no locks. Two writers then put the same bytes in the same places.
                Err(TryLockError::Error(error)) if error.kind() != io::ErrorKind::Unsupported => return Err(error),
                _ => return Ok(lock),
            }
            if !std::mem::replace(&mut has_waited, true) {
                let message = format!("waiting for another download of {}", self.remote.name);
                tracing::info!("{message}");
                self.hub.reporter.delay(message);
            }
            sleep(LOCK_POLL).await;
        }
    }

    /// Keeps a copy of a small file that is about to be replaced, as someone may have edited it on purpose.
    fn back_up_rejected(&self) -> io::Result<()> {
        fs::create_dir_all(self.blob.repository.join("blobs"))?;
        let Some(bytes) = length(&self.link) else { return Ok(()) };
        let mut message = format!("{} does not match the hub's checksum, so it is fetched again", self.link.display());
        if bytes <= MAX_SMALL {
            fs::write(self.path(".rejected"), fs::read(&self.link)?)?;
            message += &format!("; what it held is kept as {}", self.path(".rejected").display());
        }
        tracing::warn!("{message}");
        Ok(())
    }

    async fn download(&self, report: &mut impl FnMut(u64)) -> Result<()> {
        let partial = self.path(".incomplete");
        let mut offset = self.resumable();
        let (mut furthest, mut failures) = (offset, 0);
        while let Err(error) = self.attempt(&partial, &mut offset, report).await {
            // A connection that keeps breaking is tried for as long as each one gets further.
            if offset > furthest {
                (furthest, failures) = (offset, 0);
            }
            self.hub.back_off(&self.remote.name, error, failures).await?;
            failures += 1;
        }
        // A rename leaves the old contents to whoever has them mapped.
        Ok(fs::rename(partial, self.path(""))?)
    }

    /// Writes the rest of the file from `offset` on, and verifies all of it as it lies on the disk.
    async fn attempt(&self, partial: &Path, offset: &mut u64, report: &mut impl FnMut(u64)) -> Result<()> {
        let writing = || format!("cannot write {}", partial.display());
        let file =
            File::options().write(true).create(true).truncate(*offset == 0).open(partial).with_context(writing)?;
        let mut file = tokio::fs::File::from_std(file);
        file.seek(SeekFrom::Start(*offset)).await.with_context(writing)?;
        let mut body = self.hub.body(&self.remote, *offset..self.remote.size);
        while let Some(chunk) = body.next().await? {
            file.write_all(&chunk).await.with_context(writing)?;
            // Otherwise a full disk would show only at the next write.
            file.flush().await.with_context(writing)?;
            *offset += chunk.len() as u64;
            report(*offset);
        }
        file.sync_all().await.with_context(writing)?;
        drop(file);
        if self.is_intact(partial).await? {
            return Ok(());
        }
        *offset = 0;
        fs::remove_file(partial)?;
        Err(api::wrong_hash())
    }

    /// Points the snapshot at the blob in one step. Without symbolic links, a hard link or else a copy stands in.
    fn link(&self) -> io::Result<()> {
        let (blob, staged) = (self.path(""), self.path(".link"));
        let _ = fs::remove_file(&staged);
        let up = "../".repeat(self.remote.name.split('/').count() + 1);
        if !symlink(&format!("{up}blobs/{}", self.blob.etag), &staged) {
            // `huggingface_hub` may have made the blob itself a link, into a store that repositories share.
            fs::hard_link(fs::canonicalize(&blob)?, &staged).or_else(|_| fs::copy(&blob, &staged).map(drop))?;
        }
        fs::create_dir_all(self.link.parent().unwrap_or(&self.link))?;
        fs::rename(staged, &self.link)
    }
}

/// Makes a complete snapshot the one that a branch or a tag stands for. Until then an older one stays in use.
pub fn publish(snapshot: &Snapshot, name: &str) -> io::Result<()> {
    let file = snapshot.repository.join("refs").join(name);
    if name == snapshot.commit || fs::read_to_string(&file).is_ok_and(|commit| commit == snapshot.commit) {
        return Ok(());
    }
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    // A plain file gets the usual permissions, so that the other users of a shared cache can read it.
    let mut staged = tempfile::Builder::new().make_in(&snapshot.repository, |path| File::create_new(path))?;
    staged.write_all(snapshot.commit.as_bytes())?;
    staged.as_file().sync_all()?;
    Ok(staged.persist(file).map(drop)?)
}

fn length(file: &Path) -> Option<u64> {
    fs::metadata(file).ok().map(|metadata| metadata.len())
}

/// Whether the link was made. Windows allows them only to some users.
fn symlink(target: &str, link: &Path) -> bool {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;
    let target = PathBuf::from_iter(target.split('/'));
    !variables::is_true("HF_HUB_DISABLE_SYMLINKS") && symlink(target, link).is_ok()
}
