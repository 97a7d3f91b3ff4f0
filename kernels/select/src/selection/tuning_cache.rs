//! The winners of timings, in a file for each device, driver and version of the kernels.
//!
//! A file that is missing, damaged or cannot be written only means that the timing is done again.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Changes with the file's layout and with the way of timing.
const VERSION: u32 = 1;
/// A file that has grown past this starts over.
const MOST_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone)]
pub struct Tuning {
    /// Where winners are remembered. The default is the kernel cache.
    pub folder: Option<PathBuf>,
    /// Forgets all that is remembered of the device.
    pub afresh: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { folder: spillway_gpu::cache_folder(), afresh: false }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub winner: String,
    /// Why, by variant.
    pub losers: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    device: String,
    /// By kernel, candidates and shapes.
    verdicts: BTreeMap<String, Verdict>,
}

pub struct Verdicts {
    path: Option<PathBuf>,
    file: File,
    /// Whether the file on disk is worth reading, which it is not if it could not be forgotten.
    trusted: bool,
}

impl Verdicts {
    /// `device` is its [identity](spillway_backend::Device::identity).
    pub fn open(device: String, tuning: &Tuning) -> Self {
        let mut hasher = DefaultHasher::new();
        device.hash(&mut hasher);
        let path = tuning.folder.as_ref().map(|folder| folder.join(format!("timings-{:016x}.json", hasher.finish())));
        let trusted = !tuning.afresh || path.as_ref().is_none_or(|path| fs::remove_file(path).is_ok());
        let mut verdicts = Self { path, file: File { version: VERSION, device, verdicts: BTreeMap::new() }, trusted };
        verdicts.merge();
        verdicts
    }

    pub fn get(&self, question: &str) -> Option<&Verdict> {
        self.file.verdicts.get(question)
    }

    /// Writes at once, since a later kernel may end the process.
    pub fn keep(&mut self, question: String, verdict: Verdict) {
        self.merge();
        self.file.verdicts.insert(question, verdict);
        if let Some(path) = &self.path {
            // Without a writable cache, the next start only times again.
            let _ = write(path, &self.file);
        }
    }

    /// Takes in what is on disk, where other workers write too.
    fn merge(&mut self) {
        let found = self.path.as_deref().filter(|_| self.trusted).and_then(read);
        if let Some(file) = found.filter(|file| (file.version, &file.device) == (VERSION, &self.file.device)) {
            self.file.verdicts.extend(file.verdicts);
        }
    }
}

fn read(path: &Path) -> Option<File> {
    let mut bytes = Vec::new();
    fs::File::open(path).ok()?.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

fn write(path: &Path, file: &File) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(std::process::id().to_string());
    let written = fs::write(&draft, serde_json::to_vec_pretty(file)?).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
