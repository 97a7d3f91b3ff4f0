//! Weight bytes that stay in their file until a back end wants them.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use crate::{Error, Result};

enum Source {
    File { path: PathBuf, file: File, map: Mmap },
    Memory(Vec<u8>),
}

/// A cheaply cloned range of a file or of memory, with no promise of alignment.
#[derive(Clone)]
pub struct Blob {
    source: Arc<Source>,
    range: Range<usize>,
}

impl Blob {
    /// Maps a whole file without reading it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is read-only, and a checkpoint is not rewritten while it is being served.
        let map = unsafe { Mmap::map(&file)? };
        Ok(Self { range: 0..map.len(), source: Arc::new(Source::File { path: path.to_owned(), file, map }) })
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this blob, or `None` if the range leaves it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len()).then(|| Self {
            source: self.source.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// The bytes in place. File pages that are touched count toward this process's memory.
    pub fn bytes(&self) -> &[u8] {
        match &*self.source {
            Source::File { map, .. } => &map[self.range.clone()],
            Source::Memory(bytes) => &bytes[self.range.clone()],
        }
    }

    /// Copies the bytes from `offset` on into `out`, bypassing the mapping so that no second copy stays resident.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        crate::ensure!(offset + out.len() <= self.len(), "read past the end of a tensor of {} bytes", self.len());
        match &*self.source {
            Source::File { path, file, .. } => read_exact_at(file, out, (self.range.start + offset) as u64)
                .map_err(|error| Error::Failed(format!("cannot read {}: {error}", path.display()))),
            Source::Memory(_) => {
                out.copy_from_slice(&self.bytes()[offset..offset + out.len()]);
                Ok(())
            }
        }
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), source: Arc::new(Source::Memory(bytes)) }
    }
}

/// Two blobs are equal when they are the same bytes of the same source, as a tied embedding and head are.
impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source) && self.range == other.range
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.len())
    }
}
