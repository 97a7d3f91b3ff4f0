//! GGUF files, read as the checkpoint that they were converted from.
//!
//! Requests name canonical tensors. `names` finds them in the file, and `weights` undoes what conversion did to them.

mod catalog;
mod config;
mod draft_head;
mod header;
mod keys;
mod metadata;
mod names;
mod ngram;
mod pre_tokenizer;
mod reader;
mod sampling;
mod shards;
mod tokenizer;
mod types;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use catalog::GgufModel;
pub use config::INTERLEAVED_HEADS;
pub use names::{ROPE_FREQS, gguf_name};
pub(crate) use pre_tokenizer::PreTokenizer;
pub use pre_tokenizer::gguf_pre_tokenizer;
pub use sampling::EXTRA_GENERATION_CONFIG;
pub use shards::find_gguf;
pub(crate) use shards::read as read_shards;
pub use tokenizer::WHOLE_TOKENIZER;
pub use types::gguf_type_id;

use crate::inventory::UsedTensors;
use crate::{ModelMetadata, Result, Settings, skipped};

pub struct Gguf {
    file: PathBuf,
    metadata: Settings,
    storage: config::Storage,
    /// By their names in the file.
    tensors: BTreeMap<String, header::Tensor>,
    /// If this stands for a draft head, the block that is its first layer.
    head: Option<usize>,
    used: UsedTensors,
}

impl Gguf {
    /// Reads the headers of a file, or of all shards of its set. Also returns the model's settings.
    pub fn open(file: &Path) -> Result<(Self, Settings)> {
        let (metadata, tensors) = shards::read(file)?;
        let (config, storage) = config::translate(file, &metadata, &tensors, false)?;
        Ok((
            Self { file: file.to_owned(), metadata, storage, tensors, head: None, used: UsedTensors::default() },
            config,
        ))
    }

    pub fn metadata(&self) -> &Settings {
        &self.metadata
    }

    pub fn model_metadata(&self) -> Result<ModelMetadata> {
        metadata::read(&self.metadata)
    }

    pub fn locate_rope_freqs(&self) -> Option<(&Path, u64, usize)> {
        let tensor = self.tensors.get(&self.name(ROPE_FREQS).to_string())?;
        Some((&tensor.file, tensor.start, tensor.data.len()))
    }

    /// Refuses a tensor that nothing has asked for, unless it is known to make no difference.
    pub fn expect_all_used(&self) -> Result<()> {
        let mut unused =
            self.tensors.values().filter(|it| !self.used.contains(&it.name) && !self.is_ignorable(&it.name));
        let Some(first) = unused.next() else { return Ok(()) };
        Err(first.refuse(skipped::left_over(1 + unused.count())))
    }

    fn is_ignorable(&self, name: &str) -> bool {
        /// A draft-only file may have these beside its block's own.
        const SPARES: [&str; 7] =
            ["token_embd", "output", "output_norm", "output_hc_norm", "output_hc_down", "output_hc_up", "rope_freqs"];
        let is_spare = name
            .rsplit_once('.')
            .is_some_and(|(module, role)| SPARES.contains(&module) && matches!(role, "weight" | "scale"));
        skipped::has_ignorable_suffix(name)
            || match self.head {
                Some(_) => is_spare || skipped::is_indexer(name),
                None => names::layer(name).is_some_and(|layer| layer >= self.storage.layers),
            }
    }
}
