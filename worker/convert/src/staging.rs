//! The hidden folder in which an output grows, and the move that makes it visible.

use std::ffi::OsString;
use std::fs::{self, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use crate::{Error, Plan, Result};

const SUFFIX: &str = ".spillway-partial";
const LOCK: &str = "lock";
const FILES: &str = "files";
/// For the file system's own records.
const SPARE: u64 = 1 << 20;

/// A path that is free to take an output.
pub(crate) struct Destination {
    path: PathBuf,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NewFolder,
    /// It may be a mount point, so it is filled instead of being replaced.
    EmptyFolder,
    GgufFile,
}

impl Destination {
    /// Changes nothing.
    pub fn check(out: &Path, source: &Path, plan: &Plan) -> Result<Self> {
        let (shown, path, bytes) = (out.display(), resolve(out)?, plan.bytes);
        if source.is_dir() && path.starts_with(resolve(source)?) {
            return Err(Error::new(format_args!("{shown} is within the source, which is never changed")));
        }
        let is_gguf = |path: &Path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
        let kind = match (path.symlink_metadata().is_ok(), is_gguf(out) && !path.is_dir()) {
            (false, false) => Kind::NewFolder,
            (true, false) => Kind::EmptyFolder,
            (true, true) => return Err(Error::new(format_args!("{shown} exists, and nothing is ever overwritten"))),
            (false, true) if matches!(&plan.files[..], [file] if is_gguf(file.name.as_ref())) => Kind::GgufFile,
            (false, true) => {
                let remedy = "name a folder, or a --format such as q8_0 or gguf-bf16";
                return Err(Error::new(format_args!("{} is not GGUF, so it cannot be {shown}; {remedy}", plan.format)));
            }
        };
        if kind == Kind::EmptyFolder {
            let entries = fs::read_dir(&path).map_err(Error::io("use as a folder", out))?.flatten();
            let mut names = entries.map(|entry| entry.file_name());
            if let Some(name) = names.find(|name| name != SUFFIX && name != "lost+found") {
                let why = "nothing is ever overwritten, so name a new or an empty folder";
                return Err(Error::new(format_args!("{shown} already holds {}; {why}", name.display())));
            }
        }
        let destination = Self { path, kind };
        match destination.room().filter(|&room| room < bytes.saturating_add(SPARE)) {
            Some(room) => Err(Error::new(format_args!(
                "not enough disk space for {shown}: the output takes {}, and {} is free",
                ByteSize(bytes),
                ByteSize(room),
            ))),
            None => Ok(destination),
        }
    }

    /// `None` for a folder.
    pub fn file_name(&self) -> Option<String> {
        self.path.file_name().filter(|_| self.kind == Kind::GgufFile).map(|name| name.to_string_lossy().into())
    }

    fn staging(&self) -> PathBuf {
        if self.kind == Kind::EmptyFolder {
            return self.path.join(SUFFIX);
        }
        let name = [".".as_ref(), self.path.file_name().unwrap_or_default(), SUFFIX.as_ref()];
        self.path.with_file_name(OsString::from_iter(name))
    }

    /// The bytes that an output can take, if the system tells. Those of an abandoned run count as free.
    fn room(&self) -> Option<u64> {
        let free = fs4::available_space(self.path.ancestors().find(|folder| folder.exists())?).ok()?;
        let left = fs::read_dir(self.staging().join(FILES)).into_iter().flatten().flatten();
        Some(free + left.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum::<u64>())
    }

    /// Takes over what a killed run has left.
    pub fn stage(&self) -> Result<Staging> {
        let root = self.staging();
        fs::create_dir_all(&root).map_err(Error::io("create", &root))?;
        let lock = fs::File::create(root.join(LOCK)).map_err(Error::io("write in", &root))?;
        // On a file system without locks, two runs into one folder are the user's to avoid.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::new(format_args!("another conversion is writing {}", self.path.display())));
        }
        let staging = Staging { root, path: self.path.clone(), kind: self.kind, _lock: lock };
        let files = staging.files();
        let _ = fs::remove_dir_all(&files);
        fs::create_dir(&files).map_err(Error::io("create", &files))?;
        Ok(staging)
    }
}

/// Dropping it removes whatever has not been published.
pub(crate) struct Staging {
    root: PathBuf,
    path: PathBuf,
    kind: Kind,
    _lock: fs::File,
}

impl Staging {
    pub fn files(&self) -> PathBuf {
        self.root.join(FILES)
    }

    /// Moves the folder, or else its files in the given order. Nothing loads without the last.
    pub fn publish<'a>(self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let moves = match self.kind {
            Kind::EmptyFolder => names.map(|name| (self.files().join(name), self.path.join(name))).collect(),
            Kind::NewFolder => vec![(self.files(), self.path.clone())],
            Kind::GgufFile => names.map(|name| (self.files().join(name), self.path.clone())).collect(),
        };
        if let Some((_, to)) = moves.iter().find(|(_, to)| to.symlink_metadata().is_ok()) {
            return Err(Error::new(format_args!("{} appeared during the conversion, and is kept", to.display())));
        }
        moves.iter().try_for_each(|(from, to)| fs::rename(from, to).map_err(Error::io("create", to)))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // An abandoned run may add a file meanwhile. What cannot be removed at all is taken over by the next run.
        let _ = (0..8).find(|_| fs::remove_dir_all(&self.root).is_ok());
    }
}

/// The absolute path without links, of which only the start need exist.
fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).map_err(Error::io("use", path))?;
    match (absolute.canonicalize(), absolute.parent(), absolute.file_name()) {
        (Err(error), Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(name))
        }
        (resolved, ..) => resolved.map_err(Error::io("use", path)),
    }
}
