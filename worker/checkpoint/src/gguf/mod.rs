//! GGUF files, read as the checkpoint that they were converted from.
//!
//! Requests name canonical tensors. `names` finds them in the file, and `weights` undoes what conversion did to them.

mod catalog;

mod draft_head;
mod header;

mod metadata;
mod names;
mod ngram;
mod ollama;
mod pre_tokenizer;
mod reader;
mod sampling;
mod shards;
mod tokenizer;
mod types;
mod weights;
pub mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use catalog::GgufModel;
pub(crate) use catalog::list as list_files;
pub use header::GgufTensor;
pub use names::{ROPE_FREQS, layer};
pub(crate) use pre_tokenizer::PreTokenizer;
pub use pre_tokenizer::gguf_pre_tokenizer;
pub use sampling::EXTRA_GENERATION_CONFIG;
pub use shards::find_gguf;
pub(crate) use shards::read as read_shards;
pub use tokenizer::{TOKENS, WHOLE_TOKENIZER};

use crate::inventory::UsedTensors;
use crate::{Fusion, ModelMetadata, Registry, Result, Schema, Settings, chat_template, files, skipped};

/// What a file's metadata says of where its tensors lie.
#[derive(Default)]
pub struct Storage {
    /// Blocks from here on are a draft head.
    pub layers: usize,
    pub head_dim: usize,
    /// The modules that a file may stack in one tensor, by GGUF's names.
    pub fusions: Vec<Fusion>,
}

/// The file, the offset and the length of [`ROPE_FREQS`], the one tensor that may not hold zeros.
pub fn locate_rope_freqs(file: &Path) -> Option<(PathBuf, u64, usize)> {
    let tensor = shards::read(file).ok()?.1.remove("rope_freqs.weight")?;
    Some((tensor.file.to_path_buf(), tensor.start, tensor.data.len()))
}

pub(crate) struct Gguf {
    file: PathBuf,
    metadata: Settings,
    schema: &'static Schema,
    storage: Storage,
    /// By their names in the file.
    tensors: BTreeMap<String, GgufTensor>,
    /// If this stands for a draft head, the block that is its first layer.
    head: Option<usize>,
    used: UsedTensors,
}

impl Gguf {
    /// Reads the headers of a file, or of all shards of its set. Also returns the model's settings.
    pub fn open(file: &Path, registry: &Registry) -> Result<(Self, Settings)> {
        Self::read(file, registry, false)
    }

    fn read(file: &Path, registry: &Registry, for_head: bool) -> Result<(Self, Settings)> {
        let (mut metadata, mut tensors) = shards::read(file)?;
        ollama::respell(&mut metadata, &mut tensors)?;
        let (config, storage) = (registry.read_gguf)(file, &metadata, &tensors, for_head)?;
        let (schema, head) = (registry.schema(&config), for_head.then_some(storage.layers));
        Ok((
            Self { file: file.to_owned(), metadata, schema, storage, tensors, head, used: UsedTensors::default() },
            config,
        ))
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn metadata(&self) -> &Settings {
        &self.metadata
    }

    pub fn model_metadata(&self) -> Result<ModelMetadata> {
        let mut model = metadata::read(&self.metadata, &self.schema.gguf)?;
        if model.chat_template.is_none() {
            model.chat_template = chat_template::beside(files::folder_of(&self.file))?;
        }
        Ok(model)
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
