//! The tuning cache: the autotuner's choices, in a file for each device, driver and version of the kernels.
//!
//! A file that is missing, damaged or cannot be written only means that the timing is done again.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Reason;

/// Changes with the file's layout and with the way of timing.
const VERSION: u32 = 2;
/// A file that has grown past this starts over.
const MAX_BYTES: u64 = 4 << 20;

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
pub struct TunedChoice {
    pub winner: String,
    /// Why, by variant.
    pub losers: BTreeMap<String, Reason>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    device: String,
    /// By kernel, candidates and shapes.
    choices: BTreeMap<String, TunedChoice>,
}

pub struct TuningCache {
    path: Option<PathBuf>,
    file: File,
    /// Whether the file on disk is worth reading, which it is not if it could not be forgotten.
    trusted: bool,
}

impl TuningCache {
    /// `device` is its [identity](spillway_ir::Device::identity).
    pub fn open(device: String, tuning: &Tuning) -> Self {
        let mut hasher = DefaultHasher::new();
        device.hash(&mut hasher);
        let path = tuning.folder.as_ref().map(|folder| folder.join(format!("timings-{:016x}.json", hasher.finish())));
        let trusted = !tuning.afresh || path.as_ref().is_none_or(|path| fs::remove_file(path).is_ok());
        let mut tuning_cache =
            Self { path, file: File { version: VERSION, device, choices: BTreeMap::new() }, trusted };
        tuning_cache.merge();
        tuning_cache
    }

    pub fn get(&self, cache_key: &str) -> Option<&TunedChoice> {
        self.file.choices.get(cache_key)
    }

    /// Writes at once, since a later kernel may end the process.
    pub fn keep(&mut self, cache_key: String, choice: TunedChoice) {
        self.merge();
        self.file.choices.insert(cache_key, choice);
        if let Some(path) = &self.path {
            // Without a writable cache, the next start only times again.
            let _ = write(path, &self.file);
        }
    }

    /// Takes in what is on disk, where other workers write too.
    fn merge(&mut self) {
        let found = self.path.as_deref().filter(|_| self.trusted).and_then(read);
        if let Some(file) = found.filter(|file| (file.version, &file.device) == (VERSION, &self.file.device)) {
            self.file.choices.extend(file.choices);
        }
    }
}

fn read(path: &Path) -> Option<File> {
    let mut bytes = Vec::new();
    fs::File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

fn write(path: &Path, file: &File) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(std::process::id().to_string());
    let written = fs::write(&draft, serde_json::to_vec_pretty(file)?).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
