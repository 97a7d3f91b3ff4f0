//! Checkpoint files read as one canonical set of tensors.
//!
//! Canonical names are those of a text-only transformers model without its `model.` prefix: `embed_tokens.weight`,
//! `layers.0.mlp.gate.weight`, `lm_head.weight`. Matrices stay in their files; only headers, block scales and vectors
//! are read.

mod card;
mod error;
mod files;
mod header;
mod names;
mod quantized;
mod settings;
mod shards;
mod tensor;
mod weights;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use card::Card;
pub use error::{Error, Result};
pub use settings::Settings;

use crate::tensor::Tensor;

/// An opened model folder.
pub struct Checkpoint {
    folder: PathBuf,
    config: Settings,
    tensors: HashMap<String, Tensor>,
}

impl Checkpoint {
    /// Opens a folder of safetensors, or one such file with its `config.json` beside it.
    pub fn open(path: &Path) -> Result<Self> {
        let (folder, file) = shards::locate(path)?;
        let config = Settings::read(&folder.join("config.json"))?.into_text_model()?;
        quantized::check_settings(folder, &config)?;
        let tensors = shards::read(folder, file)?;
        quantized::check_tensors(&tensors)?;
        Ok(Self { folder: folder.to_owned(), config, tensors })
    }

    /// The language model's settings, in transformers' spelling, wherever the checkpoint nests them.
    pub fn config(&self) -> &Settings {
        &self.config
    }

    /// Reads the tokenizer, the chat template and the generation settings.
    pub fn card(&self) -> Result<Card> {
        Card::read(&self.folder, &self.config)
    }
}
