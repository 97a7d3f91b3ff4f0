//! A file's digest, and the cache that saves reading the file for it at every start.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use blake3::{Hash, Hasher};
use rayon::prelude::*;
use spillway_ir::{Blob, Error, Result};

use super::stamp::Stamp;

/// Changes with an entry's layout and with the way of hashing.
const VERSION: u32 = 1;
/// What one thread hashes at a time. It is part of the digest's definition.
pub const PIECE_BYTES: usize = 4 << 20;
/// Small enough to be hashed from the core's own cache.
const READ_BYTES: usize = 256 << 10;
const SAMPLE_BYTES: usize = 4096;

/// The entries that this process has made, by name. With these it hashes a file once, even if it can write no cache.
static MADE: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// A hash list: BLAKE3 over the BLAKE3 of each piece, on all cores. It reads past the mapping, so nothing stays
/// resident and a truncation is only an error.
pub fn hash(blob: &Blob, progress: &(dyn Fn(u64) + Sync)) -> Result<Hash> {
    let done = AtomicU64::new(0);
    let hash_piece = |buffer: &mut Vec<u8>, start: usize| {
        let (mut hasher, end) = (Hasher::new(), blob.len().min(start + PIECE_BYTES));
        for offset in (start..end).step_by(READ_BYTES) {
            let bytes = &mut buffer[..READ_BYTES.min(end - offset)];
            blob.read_at(offset, bytes)?;
            hasher.update(bytes);
        }
        let len = (end - start) as u64;
        progress(done.fetch_add(len, Relaxed) + len);
        Ok(*hasher.finalize().as_bytes())
    };
    // Rayon's global pool would keep its threads for as long as the worker runs.
    let pool = rayon::ThreadPoolBuilder::new().build();
    let pool = pool.map_err(|error| Error::Failed(format!("cannot start the threads that hash weights: {error}")))?;
    let starts = (0..blob.len()).into_par_iter().step_by(PIECE_BYTES);
    let pieces: Vec<_> = pool.install(|| starts.map_init(|| vec![0; READ_BYTES], hash_piece).collect::<Result<_>>())?;
    Ok(blake3::hash(pieces.as_flattened()))
}

/// A folder with a line of text for each inode. An entry that is missing, damaged or cannot be written only means that
/// its file is hashed again.
pub struct DigestCache(pub Option<PathBuf>);

impl Default for DigestCache {
    /// Beside the kernel cache.
    fn default() -> Self {
        Self(spillway_kernels::Tuning::default().folder.map(|kernels| kernels.with_file_name("digests")))
    }
}

impl DigestCache {
    pub fn get_or_insert(&self, blob: &Blob, stamp: &Stamp, hash: impl FnOnce() -> Result<Hash>) -> Result<Hash> {
        // One piece is hashed about as fast as an entry is written.
        if blob.len() <= PIECE_BYTES {
            return hash();
        }
        // Read-only images, such as squashfs, may give every file the same inode and times in each build.
        let mut sample = [0; SAMPLE_BYTES];
        blob.read_at(blob.len() / 2, &mut sample)?;
        let Stamp { device, inode, len, mtime, ctime, .. } = stamp;
        let name = format!("{device:x}-{inode:x}");
        let key = format!("{VERSION} {len} {mtime} {ctime} {} ", blake3::hash(&sample));

        let made = || MADE.lock().unwrap_or_else(PoisonError::into_inner);
        let parse = |entry: &str| Hash::from_hex(entry.strip_prefix(&key)?).ok();
        let stored = || parse(&std::fs::read_to_string(self.0.as_ref()?.join(&name)).ok()?);
        if let Some(digest) = stored().or_else(|| parse(made().get(&name)?)) {
            return Ok(digest);
        }
        let digest = hash()?;
        let entry = format!("{key}{digest}");
        if let Some(Err(error)) = self.0.as_ref().map(|folder| write(folder, &name, &entry)) {
            tracing::debug!("a digest cannot be cached, so the next start hashes its file again: {error}");
        }
        made().insert(name, entry);
        Ok(digest)
    }
}

fn write(folder: &Path, name: &str, entry: &str) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(entry.as_bytes())?;
    Ok(file.persist(folder.join(name)).map(drop)?)
}
