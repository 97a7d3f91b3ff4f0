//! Checkpoint files read as one canonical set of tensors.
//!
//! Canonical names are those of a text-only transformers model without its `model.` prefix: `embed_tokens.weight`,
//! `layers.0.mlp.gate.weight`, `lm_head.weight`. Matrices stay in their files; only headers, block scales and vectors
//! are read.

mod card;
mod error;
mod files;
mod gguf;
mod head;
mod header;
mod names;
mod ngram;
mod quantized;
mod settings;
mod shards;
mod tekken;
mod tensor;
mod weights;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use card::Card;
pub use error::{Error, Result};
pub use gguf::{GgufModel, INTERLEAVED_HEADS, ROTARY_DIVISORS, find_gguf};
pub use ngram::{NgramShape, NgramTable};
pub use settings::Settings;

use crate::gguf::Gguf;
use crate::tensor::Tensor;

/// An opened model.
pub struct Checkpoint {
    folder: PathBuf,
    config: Settings,
    /// Those of safetensors files.
    tensors: HashMap<String, Tensor>,
    /// The names of those that have been read as vectors.
    vectors: Mutex<HashSet<String>>,
    /// If present, it answers every request for weights.
    gguf: Option<Gguf>,
    /// Sets a draft head's canonical names apart from the model's, where people see them.
    prefix: &'static str,
}

impl Checkpoint {
    /// Opens a folder of safetensors, one such file with its `config.json` beside it, a GGUF file, any shard of a
    /// sharded one, or a folder that holds one GGUF model.
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(file) = find_gguf(path)? {
            let (gguf, config) = Gguf::open(&file)?;
            return Ok(Self {
                folder: path.to_owned(),
                config,
                tensors: HashMap::new(),
                vectors: Mutex::default(),
                gguf: Some(gguf),
                prefix: "",
            });
        }
        let (folder, file) = shards::locate(path)?;
        let config = Settings::read(&folder.join("config.json"))?.into_text_model()?;
        quantized::check_settings(folder, &config)?;
        let tensors = shards::read(folder, file, &names::canonical)?;
        quantized::check_tensors(&tensors)?;
        Ok(Self { folder: folder.to_owned(), config, tensors, vectors: Mutex::default(), gguf: None, prefix: "" })
    }

    /// The language model's settings, in transformers' spelling, wherever the checkpoint nests them.
    pub fn config(&self) -> &Settings {
        &self.config
    }

    /// Reads the tokenizer, the chat template and the generation settings.
    pub fn card(&self) -> Result<Card> {
        self.gguf.as_ref().map_or_else(|| Card::read(&self.folder, &self.config), Gguf::card)
    }

    /// The file, the offset and the length of [`ROTARY_DIVISORS`], the one GGUF tensor that may not hold zeros.
    pub fn locate_divisors(&self) -> Option<(&Path, u64, usize)> {
        self.gguf.as_ref()?.locate_divisors()
    }

    /// Call this once every weight has been asked for. A tensor that is left over is part of a computation that
    /// would be skipped. Safetensors files hold harmless extras too, so there only norms, biases and sinks count.
    pub fn expect_all_used(&self) -> Result<()> {
        if let Some(gguf) = &self.gguf {
            return gguf.expect_all_used();
        }
        let used = self.vectors();
        let counts = |name: &str| ["norm.weight", ".bias", ".sinks"].iter().any(|suffix| name.ends_with(suffix));
        let unused = self.tensors.iter().filter(|(name, _)| counts(name) && !used.contains(*name));
        unused.min_by_key(|(name, _)| *name).map_or(Ok(()), |(_, tensor)| {
            Err(tensor
                .refuse("has no place in the model that config.json describes; ignoring it would change the results"))
        })
    }

    fn vectors(&self) -> MutexGuard<'_, HashSet<String>> {
        self.vectors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
