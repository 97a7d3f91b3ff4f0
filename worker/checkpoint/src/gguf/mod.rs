//! GGUF files, read as the checkpoint that they were converted from.
//!
//! Requests name canonical tensors. `names` finds them in the file, and `weights` undoes what conversion did to them.

mod card;
mod catalog;
mod config;
mod head;
mod header;
mod keys;
mod names;
mod ngram;
mod reader;
mod shards;
mod splitting;
mod tokenizer;
mod types;
mod weights;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use catalog::GgufModel;
pub use config::INTERLEAVED_HEADS;
pub use names::{ROTARY_DIVISORS, gguf_name};
pub use shards::find_gguf;
pub(crate) use shards::read as read_shards;
pub(crate) use splitting::Family;
pub use splitting::gguf_splitting;
pub use tokenizer::WHOLE_TOKENIZER;
pub use types::gguf_type_id;

use crate::{Card, Result, Settings};

pub struct Gguf {
    file: PathBuf,
    metadata: Settings,
    storage: config::Storage,
    /// By their names in the file.
    tensors: BTreeMap<String, header::Tensor>,
    /// If this stands for a draft head, the block that is its first layer.
    head: Option<usize>,
    used: Mutex<HashSet<String>>,
}

impl Gguf {
    /// Reads the headers of a file, or of all shards of its set. Also returns the model's settings.
    pub fn open(file: &Path) -> Result<(Self, Settings)> {
        let (metadata, tensors) = shards::read(file)?;
        let (config, storage) = config::translate(file, &metadata, &tensors, false)?;
        Ok((Self { file: file.to_owned(), metadata, storage, tensors, head: None, used: Mutex::default() }, config))
    }

    pub fn metadata(&self) -> &Settings {
        &self.metadata
    }

    pub fn card(&self) -> Result<Card> {
        card::read(&self.metadata)
    }

    pub fn locate_divisors(&self) -> Option<(&Path, u64, usize)> {
        let tensor = self.tensors.get(&self.name(ROTARY_DIVISORS).to_string())?;
        Some((&tensor.file, tensor.start, tensor.data.len()))
    }

    /// Refuses a tensor that nothing has asked for, unless it is known to make no difference.
    pub fn expect_all_used(&self) -> Result<()> {
        /// These serve only engines that round activations or the KV cache to 8 or 4 bits.
        const IDLE: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];
        let used = self.used();
        let mut unused = self.tensors.values().filter(|tensor| {
            // A trunk leaves the head's block alone, and a head may have spares for the tensors outside its own.
            let of_head = names::layer(&tensor.name).is_some_and(|layer| layer >= self.storage.layers);
            !(of_head != self.head.is_some()
                || used.contains(&tensor.name)
                // A head attends densely.
                || of_head && tensor.name.contains(".indexer.")
                || IDLE.iter().any(|suffix| tensor.name.ends_with(suffix)))
        });
        let Some(first) = unused.next() else { return Ok(()) };
        let others = unused.count();
        let more = if others > 0 { format!(" and {others} more") } else { String::new() };
        Err(first.refuse(format_args!("has no place in this architecture; ignoring it{more} would change the results")))
    }

    fn used(&self) -> MutexGuard<'_, HashSet<String>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
