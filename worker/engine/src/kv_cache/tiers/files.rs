//! The prefix cache's files: one for each block, named by its key, with its last use as its time of modification.
//!
//! A file is a mark with the format's version, a checksum, and the block. The checksum covers the key too, so a file
//! that is torn, altered or renamed is found out when it is read. That is why nothing is synced.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::BlockKey;

const MARK: &[u8; 16] = b"spillway-kv 1\n\0\0";
const HEADER_BYTES: usize = MARK.len() + blake3::OUT_LEN;
const EXTENSION: &str = "kv";
/// A file system gives out space in units of about this.
const DISK_UNIT: u64 = 4096;

/// The disk space that a block takes.
pub fn space_for(block_bytes: usize) -> u64 {
    ((HEADER_BYTES + block_bytes) as u64).next_multiple_of(DISK_UNIT)
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub struct Folder(PathBuf);

impl Folder {
    /// Its own folder within `parent`, which only this user can enter. Nothing else in `parent` is touched.
    pub fn open(parent: &Path) -> io::Result<Self> {
        let (path, mut builder) = (parent.join("prefixes"), DirBuilder::new());
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&path)?;
        // This fails for a folder that another user has put there.
        #[cfg(unix)]
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        match tempfile::tempfile_in(&path) {
            Err(error) if !is_full(&error) => Err(error),
            _ => Ok(Self(path)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, key: &BlockKey) -> PathBuf {
        self.0.join(key.to_hex().as_str()).with_extension(EXTENSION)
    }

    /// Every block's key and disk space, least recently used first.
    pub fn list(&self) -> io::Result<Vec<(BlockKey, u64)>> {
        let block = |entry: fs::DirEntry| {
            let key = BlockKey::from_hex(entry.path().file_stem()?.as_encoded_bytes()).ok()?;
            let metadata = entry.metadata().ok().filter(|it| it.is_file() && entry.path() == self.file(&key))?;
            Some((metadata.modified().ok()?, key, metadata.len().max(1).next_multiple_of(DISK_UNIT)))
        };
        let mut blocks = Vec::from_iter(fs::read_dir(&self.0)?.flatten().filter_map(block));
        blocks.sort_by_key(|&(used, ..)| used);
        Ok(blocks.into_iter().map(|(_, key, space)| (key, space)).collect())
    }

    /// Leaves no file if it fails.
    pub fn write(&self, key: &BlockKey, block: &[u8]) -> io::Result<()> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        self.remove(key);
        let mut file = options.write(true).create_new(true).open(self.file(key))?;
        let written = file.write_all(&header(key, block)).and_then(|()| file.write_all(block));
        // The system's own stamp is too coarse to keep the order of a prefix's pages.
        written.and_then(|()| file.set_modified(SystemTime::now())).inspect_err(|_| self.remove(key))
    }

    pub fn read(&self, key: &BlockKey, block_bytes: usize) -> io::Result<Vec<u8>> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "it is damaged, or of another version");
        let mut file = File::open(self.file(key))?;
        if file.metadata()?.len() != (HEADER_BYTES + block_bytes) as u64 {
            return Err(damaged());
        }
        let (mut found, mut block) = ([0; HEADER_BYTES], vec![0; block_bytes]);
        file.read_exact(&mut found)?;
        file.read_exact(&mut block)?;
        if found[..] == header(key, &block) { Ok(block) } else { Err(damaged()) }
    }

    pub fn touch(&self, key: &BlockKey) -> io::Result<()> {
        File::options().write(true).open(self.file(key))?.set_modified(SystemTime::now())
    }

    /// A file that cannot be removed is listed again, and tried again in its turn.
    pub fn remove(&self, key: &BlockKey) {
        let _ = fs::remove_file(self.file(key));
    }
}

fn header(key: &BlockKey, block: &[u8]) -> Vec<u8> {
    [&MARK[..], blake3::keyed_hash(key.as_bytes(), block).as_bytes()].concat()
}
