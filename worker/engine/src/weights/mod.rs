//! A checkpoint's files: the digest that names its weights, and the checks that they have not changed since.

mod digest;
mod file;
mod stamp;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use spillway_ir::{Blob, Error, Op, Placement, Program, Result};

use self::digest::DigestCache;
use self::file::WeightFile;
use self::stamp::Stamp;
use crate::status::Status;

/// How often an idle worker looks at its mapped files.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Beside the weights, these say which bytes are which tensor.
const INDEXES: [&str; 2] = ["model.safetensors.index.json", spillway_checkpoint::ftw::INDEX];

/// The files that were opened last.
static CURRENT: Mutex<Weak<WeightFiles>> = Mutex::new(Weak::new());

/// A file of the worker's weights that is not as it was when opened. A SIGBUS is then the file's fault, and no
/// kernel's.
pub fn changed_weights_file() -> Option<PathBuf> {
    let files = CURRENT.lock().unwrap_or_else(PoisonError::into_inner).upgrade()?;
    files.all().find(|file| file.is_touched()).map(|file| file.path().to_owned())
}

/// What reading a checkpoint's headers has opened.
#[derive(Default)]
pub struct Contents {
    pub model: Vec<Blob>,
    pub draft_head: Vec<Blob>,
    /// The folder of the model's JSON files, if it has any.
    pub folder: Option<PathBuf>,
    /// Those that shape the arithmetic, as canonical JSON.
    pub settings: String,
}

#[derive(Default)]
pub struct WeightFiles {
    /// In order of name.
    model: Vec<WeightFile>,
    /// A head that lies among the model's tensors opens their files again, and reads through these handles.
    draft_head: Vec<WeightFile>,
    /// Has taken in the settings and any index.
    prefix: blake3::Hasher,
    snapshot: FileStamps,
}

impl WeightFiles {
    pub fn open(contents: &Contents) -> Result<Arc<Self>> {
        let open = |blobs: &[Blob]| blobs.iter().cloned().map(WeightFile::open).collect::<Result<Vec<_>>>();
        let (mut model, mut draft_head) = (open(&contents.model)?, open(&contents.draft_head)?);
        model.sort_by(|a, b| a.path().cmp(b.path()));
        draft_head.sort_by(|a, b| a.path().cmp(b.path()));

        let beside = |names: &[&str]| {
            Vec::from_iter(contents.folder.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))))
        };
        let mut prefix = blake3::Hasher::new();
        prefix.update(blake3::hash(contents.settings.as_bytes()).as_bytes());
        for index in beside(&INDEXES).iter().filter(|index| index.is_file()) {
            let bytes = std::fs::read(index).map_err(|error| file::unreadable(index, error))?;
            prefix.update(blake3::hash(&bytes).as_bytes());
        }
        let paths = model.iter().chain(&draft_head).map(|file| file.path().to_owned());
        let snapshot = FileStamps::take(paths.chain(beside(&INDEXES)).chain(beside(&[
            "config.json",
            "tokenizer.json",
            "tekken.json",
            "tiktoken.model",
        ])));
        let files = Arc::new(Self { model, draft_head, prefix, snapshot });
        *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&files);
        Ok(files)
    }

    fn all(&self) -> impl Iterator<Item = &WeightFile> {
        self.model.iter().chain(&self.draft_head)
    }

    /// If a file was written too shortly before `read_at` for its timestamps to show a further write: which, and how
    /// long to leave it alone before reading it again.
    pub fn unsettled(&self, read_at: SystemTime) -> Option<(PathBuf, Duration)> {
        let waits = self.all().filter_map(|file| Some((file.path().to_owned(), file.opened.time_to_settle(read_at)?)));
        waits.max_by_key(|&(_, wait)| wait)
    }

    /// The model's identity. It reads the files whose digests are not cached.
    pub fn digest(&self, status: &Status) -> Result<blake3::Hash> {
        self.digest_with(&DigestCache::default(), &self.model, status)
    }

    /// The same, with the draft head's files.
    pub fn digest_with_head(&self, status: &Status) -> Result<blake3::Hash> {
        self.digest_with(&DigestCache::default(), self.all(), status)
    }

    fn digest_with<'a>(
        &self,
        cache: &DigestCache,
        files: impl IntoIterator<Item = &'a WeightFile>,
        status: &Status,
    ) -> Result<blake3::Hash> {
        let files = Vec::from_iter(files);
        let total = files.iter().map(|file| file.opened.len).sum();
        let (progress, mut before) = (status.progress("hashing the weights"), 0);
        let (mut hasher, mut seen) = (self.prefix.clone(), Vec::new());
        for file in files {
            let digest = file.digest(cache, &|done| progress(before + done, total))?;
            before += file.opened.len;
            if !seen.contains(&file.opened) {
                seen.push(file.opened);
                hasher.update(digest.as_bytes());
            }
        }
        Ok(hasher.finalize())
    }

    /// Fails if any file's bytes may have changed since it was opened.
    pub fn verify(&self) -> Result<()> {
        self.all().try_for_each(WeightFile::verify)
    }

    /// Frees the system's cached copy, which hashing and loading have left.
    pub fn drop_from_file_cache(&self) {
        self.all().filter_map(|file| file.blob.file()).for_each(|(_, file)| spillway_ir::drop_from_file_cache(file));
    }

    pub fn snapshot(&self) -> FileStamps {
        self.snapshot.clone()
    }
}

/// The files that a loaded program goes on reading. There are none if it has all its weights in memory.
#[derive(Clone, Default)]
pub struct MappedFiles(Option<Arc<WeightFiles>>);

impl MappedFiles {
    pub fn of(program: &Program, files: &Arc<WeightFiles>) -> Self {
        let maps =
            program.ops.iter().flat_map(Op::own_matrices).any(|matrix| matrix.placement == Some(Placement::Mapped))
                || program.moes().any(|moe| moe.placement().is_some_and(Placement::reads_file));
        Self(maps.then(|| files.clone()))
    }

    /// Call it once between each step's end and the use of its results. It looks only at the files that the step read,
    /// with one `fstat` each. That is enough, as a write sets a file's times before it changes a byte.
    pub fn verify_step(&self) -> Result<()> {
        let Some(files) = &self.0 else { return Ok(()) };
        files.all().filter(|file| file.blob.take_read()).try_for_each(WeightFile::verify)
    }

    pub fn verify(&self) -> Result<()> {
        self.0.as_deref().map_or(Ok(()), WeightFiles::verify)
    }

    /// Completes once [`Self::verify`] fails.
    pub async fn changed(&self) -> Error {
        let Some(files) = &self.0 else { return std::future::pending().await };
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if let Err(error) = files.verify() {
                return error;
            }
        }
    }

    /// Gives up on the work once a file has changed.
    pub async fn unless_changed<T>(&self, work: impl Future<Output = Option<T>>) -> Option<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            _ = self.changed() => None,
        }
    }
}

/// What lay at a checkpoint's paths when it was read. It keeps no file open.
#[derive(Debug, Clone, Default)]
pub struct FileStamps(Vec<(PathBuf, Option<Stamp>)>);

impl FileStamps {
    fn take(paths: impl Iterator<Item = PathBuf>) -> Self {
        Self(paths.map(|path| (path.clone(), Stamp::at(&path))).collect())
    }

    /// A path that now leads to another file, or to one that was written. A deletion alone brings nothing new to read.
    pub fn replaced(&self) -> Option<Error> {
        let (path, _) = self.0.iter().find(|(path, then)| Stamp::at(path).is_some_and(|now| Some(now) != *then))?;
        Some(file::changed(path))
    }

    /// Completes once [`Self::replaced`] finds one.
    pub async fn replacement(&self) -> Error {
        loop {
            if let Some(error) = self.replaced() {
                return error;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
