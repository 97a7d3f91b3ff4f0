//! Checkpoint files read as one canonical set of tensors.
//!
//! Canonical names are those of a text-only transformers model without its `model.` prefix: `embed_tokens.weight`,
//! `layers.0.mlp.gate.weight`, `lm_head.weight`. Matrices stay in their files; only headers, block scales and vectors
//! are read. What sets one architecture's files apart is in its [`Schema`], and this crate has none of its own.

mod adapter;
mod bos;
mod chat_template;
mod draft_head;
mod error;
mod files;
pub mod ftw;
mod fusion;
mod generation;
pub mod gguf;
mod inventory;
mod latent;
mod listing;
mod metadata;
mod min_precision;
mod ngram;
pub mod q4nx;
mod safetensors;
mod schema;
mod settings;
mod skipped;
mod tekken;
mod tiktoken;
pub mod views;
mod vision;
mod weights;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use adapter::is_adapter;
pub use chat_template::TOOL_TEMPLATE_FILE;
pub use error::{Error, ErrorKind, Result};
pub use fusion::Fusion;
pub use gguf::{GgufModel, ROPE_FREQS, find_gguf};
pub use inventory::{VisionTensor, Weight};
pub use latent::LatentShape;
pub use listing::{Listed, Listing};
pub use metadata::{ModelMetadata, TOKENIZER_FILES};
pub use min_precision::MinPrecision;
pub use ngram::{NgramShape, NgramTable};
pub use safetensors::quantized::INT4_SETTINGS_FILES;
pub use schema::{ExpertStorage, FtwSchema, GgufSchema, Q4nxSchema, Registry, Schema};
pub use settings::Settings;
pub use vision::{PROCESSOR_FILES, TowerFiles, choose_mmproj};

use crate::gguf::Gguf;
use crate::inventory::{RequestedWeights, UsedTensors};
use crate::safetensors::tensor::Tensor;
use crate::safetensors::{quantized, shards};

/// An opened model.
pub struct Checkpoint {
    folder: PathBuf,
    registry: &'static Registry,
    schema: &'static Schema,
    stored_config: Settings,
    /// With the schema's defaults.
    config: Settings,
    /// Those of safetensors files.
    tensors: HashMap<String, Tensor>,
    /// What has been asked for.
    requested: RequestedWeights,
    /// The keys of `tensors` that have been read.
    used: UsedTensors,
    /// If present, it answers every request for weights.
    gguf: Option<Gguf>,
    /// If the tensors are Q4NX's, the order of their tiles.
    q4nx: Option<q4nx::Order>,
    /// What the settings say of `qweight` tensors.
    qweight_layout: Option<quantized::Int4Layout>,
    /// Sets a draft head's canonical names apart from the model's, where people see them.
    prefix: &'static str,
}

impl Checkpoint {
    /// Opens a folder of safetensors, one such file with its `config.json` beside it, a GGUF file, any shard of a
    /// sharded one, a folder that holds one GGUF model, a Q4NX file or its folder, or an FTW folder.
    pub fn open(path: &Path, registry: &'static Registry) -> Result<Self> {
        // An adapter is the better reason for a checkpoint that cannot be read.
        let checkpoint = Self::read(path, registry)
            .map_err(|error| adapter::check_beside(path, &HashMap::new()).err().unwrap_or(error))?;
        adapter::check_tensors(&checkpoint.tensors)?;
        adapter::check_beside(path, &checkpoint.tensors)?;
        Ok(checkpoint)
    }

    fn read(path: &Path, registry: &'static Registry) -> Result<Self> {
        if let Some(file) = find_gguf(path)? {
            let (gguf, config) = Gguf::open(&file, registry)?;
            return Ok(Self { gguf: Some(gguf), ..Self::new(path, config, registry)? });
        }
        if let Some(folder) = ftw::find(path) {
            return ftw::read(folder, registry);
        }
        if let Some(file) = q4nx::find(path) {
            return q4nx::read(&file, registry);
        }
        let (folder, file) = shards::locate(path)?;
        let empty = Self::new(folder, Settings::of_model(folder)?, registry)?;
        let qweight_layout = quantized::check_settings(folder, &empty.config)?;
        let tensors = empty.read_trunk(folder, file)?;
        quantized::check_tensors(&tensors)?;
        Ok(Self { tensors, qweight_layout, ..empty })
    }

    /// Without any tensors.
    fn new(folder: &Path, stored_config: Settings, registry: &'static Registry) -> Result<Self> {
        let schema = registry.schema(&stored_config);
        Ok(Self {
            folder: folder.to_owned(),
            registry,
            schema,
            config: (schema.derive)(stored_config.with_defaults(schema.defaults)?)?,
            stored_config,
            tensors: HashMap::new(),
            requested: RequestedWeights::default(),
            used: UsedTensors::default(),
            gguf: None,
            q4nx: None,
            qweight_layout: None,
            prefix: "",
        })
    }

    pub fn schema(&self) -> &'static Schema {
        self.schema
    }

    /// The language model's settings, in transformers' spelling and with its defaults, wherever the checkpoint nests them.
    pub fn config(&self) -> &Settings {
        &self.config
    }

    /// The same without the defaults.
    pub fn stored_config(&self) -> &Settings {
        &self.stored_config
    }

    /// Reads the tokenizer, the chat template and the generation settings.
    pub fn model_metadata(&self) -> Result<ModelMetadata> {
        let mut model =
            self.gguf.as_ref().map_or_else(|| ModelMetadata::read(&self.folder, &self.config), Gguf::model_metadata)?;
        if let Some(corrected) =
            self.q4nx.and(self.schema.q4nx.as_ref()).and_then(|it| it.corrected_tokenizer(&model.tokenizer))
        {
            model.tokenizer = corrected;
        }
        model.chat_template = model.chat_template.or(self.schema.chat_template.map(String::from));
        let bos = model.special_tokens.get("bos_token").filter(|_| self.schema.needs_bos);
        if let Some(corrected) = bos.and_then(|bos| bos::with_bos(&model.tokenizer, bos)) {
            model.tokenizer = corrected;
        }
        Ok(model)
    }

    /// The keys and values of a GGUF file, or `None` for any other checkpoint.
    pub fn gguf_metadata(&self) -> Option<&Settings> {
        self.gguf.as_ref().map(Gguf::metadata)
    }

    /// Call this once every weight has been asked for. A tensor that is left over is part of a computation that
    /// would be skipped, unless `skipped` lists it.
    pub fn expect_all_used(&self) -> Result<()> {
        if let Some(gguf) = &self.gguf {
            return gguf.expect_all_used();
        }
        let is_head = !self.prefix.is_empty();
        let unused = self.tensors.iter().filter(|(name, tensor)| {
            !(self.used.contains(name) || is_head && skipped::is_indexer(name) || quantized::is_all_zero_point(tensor))
        });
        let unused: Vec<_> = unused.collect();
        match unused.iter().min_by_key(|(name, _)| *name) {
            Some((_, first)) => Err(first.refuse(skipped::left_over(unused.len()))),
            None => Ok(()),
        }
    }
}

/// Whether a path stands for an FTW or a Q4NX model.
fn is_ftw_or_q4nx(path: &Path) -> bool {
    ftw::find(path).is_some() || q4nx::find(path).is_some()
}
