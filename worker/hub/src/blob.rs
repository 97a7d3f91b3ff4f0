//! Whether a file has the contents that its ETag promises.
//!
//! The hub's ETag is the SHA-256 of a file in Git LFS, and the Git blob id of any other. A small file is hashed each
//! time. A large one is hashed once, and the result is stamped with its size and time of change, as in Git's index.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// Above any tokenizer or error page, and hashed in a few hundredths of a second.
pub const MAX_SMALL: u64 = 64 << 20;
/// In a repository's folder. The number is the version of the stamps' format.
const STAMPS: &str = "spillway/verified-1";

/// `None` if the ETag is no hash, as a mirror's may not be.
pub fn hash_matches(mut contents: impl Read, size: u64, etag: &str) -> io::Result<Option<bool>> {
    let mut hashers = hashers(etag, size);
    if hashers.is_empty() {
        return Ok(None);
    }
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = contents.read(&mut buffer)? {
        hashers.iter_mut().for_each(|hasher| hasher.update(&buffer[..count]));
    }
    let hex = |hasher: Context| String::from_iter(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
    Ok(Some(hashers.into_iter().any(|hasher| hex(hasher).eq_ignore_ascii_case(etag))))
}

/// The hashes that an ETag of this form may be. A mirror may give a plain SHA-1, which looks like a Git blob id.
fn hashers(etag: &str, size: u64) -> Vec<Context> {
    match etag.len() {
        _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => Vec::new(),
        64 => vec![Context::new(&SHA256)],
        40 => {
            let plain = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            let mut git = plain.clone();
            git.update(format!("blob {size}\0").as_bytes());
            vec![git, plain]
        }
        _ => Vec::new(),
    }
}

/// An entry of a repository's `blobs`, which need not exist yet.
#[derive(Clone)]
pub struct Blob {
    pub repository: PathBuf,
    pub etag: String,
}

impl Blob {
    /// The blob that a snapshot's file links to. Where links cannot be had, it is the one that a small file is a copy
    /// of.
    pub fn behind(repository: &Path, file: &Path) -> Option<Self> {
        let blob = fs::read_link(file).ok().or_else(|| blob_with_same_contents(&repository.join("blobs"), file))?;
        let etag = blob.file_name().filter(|_| blob.parent().is_some_and(|folder| folder.ends_with("blobs")))?;
        Some(Self { repository: repository.to_owned(), etag: etag.to_str()?.into() })
    }

    pub fn is_hashed(&self) -> bool {
        !hashers(&self.etag, 0).is_empty()
    }

    /// Whether `file` has this blob's contents, if that can be told without reading a large file.
    pub fn quick_check(&self, file: &Path) -> io::Result<Option<bool>> {
        let metadata = fs::metadata(file)?;
        if metadata.len() <= MAX_SMALL {
            return hash_matches(File::open(file)?, metadata.len(), &self.etag);
        }
        let recorded = fs::read_to_string(self.stamps().join(&self.etag)).unwrap_or_default();
        Ok(recorded.strip_prefix(&stamp(&metadata)?).and_then(|matches| matches.parse().ok()))
    }

    /// Whether `file` has this blob's contents, as far as the ETag can tell. This may read all of it.
    pub async fn verify(&self, file: &Path) -> io::Result<bool> {
        let (blob, file) = (self.clone(), file.to_owned());
        tokio::task::spawn_blocking(move || {
            if let Some(matches) = blob.quick_check(&file)? {
                return Ok(matches);
            }
            let contents = File::open(file)?;
            let metadata = contents.metadata()?;
            let Some(matches) = hash_matches(contents, metadata.len(), &blob.etag)? else { return Ok(true) };
            if blob.can_stamp() {
                // A stamp that is lost or cut short only has the file hashed again.
                let _ = fs::write(blob.stamps().join(&blob.etag), format!("{}{matches}", stamp(&metadata)?));
            }
            Ok(matches)
        })
        .await?
    }

    /// Not in a cache that is read-only or full.
    pub fn can_stamp(&self) -> bool {
        let probe = fs::create_dir_all(self.stamps()).and_then(|()| tempfile::tempfile_in(self.stamps()));
        probe.and_then(|mut probe| io::Write::write_all(&mut probe, b"?")).is_ok()
    }

    fn stamps(&self) -> PathBuf {
        self.repository.join(STAMPS)
    }
}

fn stamp(metadata: &fs::Metadata) -> io::Result<String> {
    let modified = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(format!("{} {} ", metadata.len(), modified.as_nanos()))
}

fn blob_with_same_contents(blobs: &Path, file: &Path) -> Option<PathBuf> {
    let size = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.len());
    let wanted = size(file).filter(|&size| size <= MAX_SMALL)?;
    let contents = fs::read(file).ok()?;
    // What has an extension is unfinished or set aside.
    let mut blobs = fs::read_dir(blobs).ok()?.flatten().map(|entry| entry.path()).filter(|it| it.extension().is_none());
    blobs.find(|blob| size(blob) == Some(wanted) && fs::read(blob).is_ok_and(|other| other == contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etags_are_those_of_git_and_git_lfs() {
        let matches = |text: &str, etag| hash_matches(text.as_bytes(), text.len() as u64, etag).unwrap();
        // From `git hash-object`, `sha256sum` and `sha1sum`.
        let git = "ce013625030ba8dba906f756967f9e9ca394464a";
        let lfs = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03";
        for etag in [git, lfs, "f572d396fae9206628714fb2ce00f72e94f2258f"] {
            assert_eq!([matches("hello\n", etag), matches("hellO\n", etag)], [Some(true), Some(false)]);
        }
        assert_eq!(matches("hello\n", "5f3a-1c"), None);
    }
}
