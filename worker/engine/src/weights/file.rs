//! One open file of weights, and whether it still holds the bytes that it was opened with.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use spillway_ir::{Blob, Error, Result};

use super::digest::{self, DigestCache};
use super::stamp::Stamp;

pub fn changed(path: &Path) -> Error {
    Error::unavailable(
        format!("{}: the file changed while it was in use", path.display()),
        "write new weights under another name, and rename them into place",
    )
}

pub fn unreadable(path: &Path, error: impl Display) -> Error {
    Error::unavailable(format!("{}: {error}", path.display()), "see that it can be read, and that nothing writes it")
}

pub struct WeightFile {
    pub blob: Blob,
    pub opened: Stamp,
    /// The latest stamp under which its bytes were the same. `None` once they were not.
    verified: Mutex<Option<Stamp>>,
    digest: OnceLock<blake3::Hash>,
    /// Windows may stamp a file only when its writer closes it, so there writers are locked out instead.
    #[cfg(windows)]
    _lock: File,
}

fn parts(blob: &Blob) -> (&Path, &File) {
    blob.file().expect("only files are recorded")
}

impl WeightFile {
    pub fn open(blob: Blob) -> Result<Self> {
        let (path, file) = parts(&blob);
        #[cfg(windows)]
        let lock = {
            use std::os::windows::fs::OpenOptionsExt;
            use windows_sys::Win32::Storage::FileSystem::{FILE_SHARE_DELETE, FILE_SHARE_READ};
            let opened = File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path);
            opened.map_err(|error| unreadable(path, error))?
        };
        let opened = Stamp::of(file).map_err(|error| unreadable(path, error))?;
        Ok(Self {
            opened,
            verified: Mutex::new((opened.len == blob.len() as u64).then_some(opened)),
            digest: OnceLock::new(),
            blob,
            #[cfg(windows)]
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        parts(&self.blob).0
    }

    fn stamp(&self) -> Option<Stamp> {
        Stamp::of(parts(&self.blob).1).ok()
    }

    /// Whether anything about it has changed. This takes no lock, which a crashed thread might hold.
    pub fn is_touched(&self) -> bool {
        self.stamp() != Some(self.opened)
    }

    /// `progress` is told the bytes read so far, if any must be.
    pub fn digest(&self, cache: &DigestCache, progress: &(dyn Fn(u64) + Sync)) -> Result<blake3::Hash> {
        if let Some(&digest) = self.digest.get() {
            return Ok(digest);
        }
        let digest = cache.get_or_insert(&self.blob, &self.opened, || {
            let digest = digest::hash(&self.blob, progress);
            self.verify().and(digest)
        })?;
        Ok(*self.digest.get_or_init(|| digest))
    }

    /// Fails, now and from then on, if its bytes may have changed.
    pub fn verify(&self) -> Result<()> {
        let mut verified = self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        *verified = verified.and_then(|then| self.stamp().filter(|now| self.is_unwritten(&then, now)));
        verified.map(drop).ok_or_else(|| changed(self.path()))
    }

    fn is_unwritten(&self, then: &Stamp, now: &Stamp) -> bool {
        if (now.len, now.mtime) != (then.len, then.mtime) {
            return false;
        }
        // A deletion, a rename over it and a new hard link all move `ctime`, and leave the bytes alone.
        if now.ctime == then.ctime || now.links != then.links {
            return true;
        }
        // Only the bytes tell a `chmod` or a rename from a write that set `mtime` back, as `cp -p` does.
        self.digest.get().is_some_and(|&digest| {
            tracing::info!("{} has a new ctime, so it is hashed again", self.path().display());
            digest::hash(&self.blob, &|_| ()).is_ok_and(|found| found == digest)
        })
    }
}
