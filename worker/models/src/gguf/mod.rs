//! GGUF's metadata to and from transformers' config. Each group of keys has its reading and its writing side by side.

mod decoder;
mod ffn;
mod gated_delta;
mod keys;
mod mla;
mod rope;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Display;
use std::path::Path;

use serde_json::{Value, json};
use spillway_checkpoint::gguf::writer::Metadata;
use spillway_checkpoint::gguf::{GgufTensor, Storage, TOKENS, layer};
use spillway_checkpoint::{Checkpoint, ROPE_FREQS, Result, Settings, Weight};
use spillway_ir::{Attention, Op};

pub(crate) use self::decoder::{KV_HEADS, LOGIT_SOFTCAP, OPTIONAL_WINDOW, POST_ATTENTION_NORM};
pub(crate) use self::ffn::{
    DENSE_FFN, DENSE_LAYERS, DENSE_WIDTH, EXPERT_WIDTH, MOE, MOE_WITH_DENSE_WIDTH, NORMALIZED_SIGMOID_MOE,
    SHARED_EXPERT, SIGMOID_MOE,
};
pub(crate) use self::gated_delta::{GATED_DELTA, GATED_DELTA_WITH_SIGMOID};
pub(crate) use self::keys::Keys;
pub(crate) use self::mla::{MLA, MLA_TENSORS};
pub(crate) use self::rope::TEMPERATURE;
pub use crate::layers::gated_delta::INTERLEAVED_HEADS;
use crate::{Architecture, Model, arch};

pub type WriteResult<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// How some keys and some settings correspond.
pub(crate) enum Mapping {
    /// A key and a setting that hold the same whole number.
    Size(&'static str, &'static str),
    /// The same for a factor, which is 1 if it is absent.
    Factor(&'static str, &'static str),
    Custom {
        read: fn(&mut Reader<'_>) -> Result<()>,
        write: fn(&mut Writer<'_>) -> WriteResult,
    },
}

/// Builds a config from a file's keys and from which tensors it has.
pub(crate) struct Reader<'a> {
    architecture: &'static Architecture,
    tensors: &'a BTreeMap<String, GgufTensor>,
    pub keys: Keys<'a>,
    pub config: Value,
    pub storage: Storage,
}

/// With `for_head`, the file need not hold the trunk.
pub(crate) fn read(
    file: &Path,
    metadata: &Settings,
    tensors: &BTreeMap<String, GgufTensor>,
    for_head: bool,
) -> Result<(Settings, Storage)> {
    let (architecture, keys) = identify(metadata)?;
    let listed = metadata.value(TOKENS).and_then(Value::as_array).map(Vec::len);
    let embedded = tensors.get("token_embd.weight").and_then(|table| table.shape.first().copied());
    let config = json!({"model_type": architecture.text_model_type(), "vocab_size": listed.or(embedded).unwrap_or(1)});
    let mut reader = Reader { architecture, tensors, keys, config, storage: Storage::default() };
    reader.decoder(for_head)?;
    reader.rope()?;
    reader.config["attention_bias"] = reader.any_layer_has("attn_output.bias").into();
    for mapping in architecture.gguf_keys {
        match *mapping {
            Mapping::Size(key, setting) => _ = reader.size(key, setting, None)?,
            Mapping::Factor(key, setting) => reader.config[setting] = reader.keys.nonzero(key)?.into(),
            Mapping::Custom { read, .. } => read(&mut reader)?,
        }
    }
    let Reader { keys, config, storage, .. } = reader;
    keys.check_the_rest()?;
    Ok((Settings::new(file, config.as_object().cloned().unwrap_or_default()), storage))
}

fn identify(metadata: &Settings) -> Result<(&'static Architecture, Keys<'_>)> {
    const KEY: &str = "general.architecture";
    const COMPANION: &str = "this file only accompanies a language model; name the model's own file";
    let name: String = metadata.get(KEY)?.unwrap_or_default();
    if matches!(metadata.get::<String>("general.type")?.as_deref(), Some("mmproj" | "adapter" | "imatrix")) {
        return Err(metadata.refuse("general.type", COMPANION));
    }
    for architecture in arch::ALL.iter().rev().filter(|it| it.schema.gguf.name == name) {
        if (architecture.gguf_matches)(&Keys::new(metadata, &name))? {
            return Ok((architecture, Keys::new(metadata, &name)));
        }
    }
    let names = Vec::from_iter(arch::ALL.iter().map(|it| it.schema.gguf.name));
    let once = (0..names.len()).filter(|&at| !names[..at].contains(&names[at])).map(|at| names[at]);
    let known = format!("the supported architectures are {}", Vec::from_iter(once).join(", "));
    Err(metadata.refuse(KEY, if name == "clip" { COMPANION } else { &known }))
}

impl Reader<'_> {
    /// The layers of the trunk that have a tensor.
    pub fn layers_with(&self, leaf: &str) -> impl Iterator<Item = usize> {
        let own = move |name: &String| layer(name).filter(|layer| *name == format!("blk.{layer}.{leaf}"));
        self.tensors.keys().filter_map(own).filter(|&layer| layer < self.storage.layers)
    }

    pub fn any_layer_has(&self, leaf: &str) -> bool {
        self.layers_with(leaf).next().is_some()
    }

    /// Carries a size over, under its name in transformers.
    pub fn size(&mut self, key: &str, setting: &str, default: Option<usize>) -> Result<usize> {
        let size = self.keys.size(key, default)?;
        self.config[setting] = size.into();
        Ok(size)
    }

    /// Reads a switch for each block as `layer_types`: `kind` where it is on, and full attention elsewhere.
    fn layer_types(&mut self, key: &str, kind: &str) -> Result<()> {
        let Some(switches) = self.keys.get::<Vec<bool>>(key)? else { return Ok(()) };
        let layers = self.storage.layers;
        let short = || self.keys.refuse(key, format_args!("it must cover all {layers} layers"));
        let switches = switches.get(..layers).ok_or_else(short)?;
        self.config["layer_types"] = switches.iter().map(|&on| if on { kind } else { "full_attention" }).collect();
        Ok(())
    }
}

/// Sets the keys that describe a model. What they cannot say is refused, since it would be lost unseen.
pub struct Writer<'a> {
    /// Without its draft head.
    pub model: &'a Model,
    pub checkpoint: &'a Checkpoint,
    /// With the draft head's.
    pub weights: &'a [Weight],
    pub keys: &'a mut Metadata,
    /// Takes what the user should know of the result.
    pub notes: &'a mut Vec<String>,
    /// The tensors that stand for settings, by canonical name. It starts empty.
    pub constants: Vec<(String, Vec<f32>)>,
}

pub(crate) fn inexpressible<T>(what: impl Display) -> WriteResult<T> {
    Err(format!("GGUF cannot describe {what}, so the model would change; choose a safetensors format").into())
}

impl<'a> Writer<'a> {
    /// Returns [`Self::constants`].
    pub fn write(mut self) -> WriteResult<Vec<(String, Vec<f32>)>> {
        let architecture = self.model.architecture;
        self.keys.prefix = format!("{}.", architecture.schema.gguf.name);
        self.decoder()?;
        for mapping in architecture.gguf_keys {
            match *mapping {
                Mapping::Size(key, setting) => self.size(key, setting)?,
                Mapping::Factor(key, setting) => self.factor(key, setting)?,
                Mapping::Custom { write, .. } => write(&mut self)?,
            }
        }
        if self.window().is_some() && !self.keys.contains("attention.sliding_window") {
            return inexpressible("a sliding window in this architecture");
        }
        let divisors = self.rope()?;
        self.constants.extend(divisors.map(|divisors| (ROPE_FREQS.into(), divisors)));
        self.keys.prefix.clear();
        Ok(self.constants)
    }

    pub(crate) fn config(&self) -> &'a Settings {
        self.checkpoint.config()
    }

    pub(crate) fn ops(&self) -> impl Iterator<Item = &'a Op> + use<'a> {
        self.model.whole.ops.iter()
    }

    pub(crate) fn attentions(&self) -> impl Iterator<Item = &'a Attention> + use<'a> {
        self.ops().filter_map(|op| if let Op::Attention(attention) = op { Some(attention) } else { None })
    }

    fn has_draft_head(&self) -> bool {
        self.weights.iter().any(|weight| weight.name.starts_with("mtp."))
    }

    /// The canonical name of each block's layer. A draft head's is the last.
    pub(crate) fn blocks(&self) -> Vec<String> {
        let trunk = (0..self.model.layers()).map(|layer| format!("layers.{layer}"));
        trunk.chain(self.has_draft_head().then(|| "mtp.layers.0".into())).collect()
    }

    /// For each block, whether it has a tensor.
    pub(crate) fn blocks_with(&self, leaf: &str) -> Vec<bool> {
        let owners = Vec::from_iter(self.weights.iter().filter_map(|it| it.name.strip_suffix(leaf)?.strip_suffix('.')));
        self.blocks().iter().map(|layer| owners.contains(&layer.as_str())).collect()
    }

    pub(crate) fn size(&mut self, key: &str, setting: &str) -> WriteResult {
        self.keys.set(key, self.config().size(setting, None)?);
        Ok(())
    }

    pub(crate) fn factor(&mut self, key: &str, setting: &str) -> WriteResult {
        self.keys.set(key, self.config().positive(setting, Some(1.0))? as f32);
        Ok(())
    }
}

/// Turns the config that was read from a GGUF file into the one that its model was published with.
pub fn respell_config(
    model: &Model,
    checkpoint: &Checkpoint,
    config: &mut serde_json::Map<String, Value>,
) -> WriteResult {
    rope::respell(model, checkpoint, config)?;
    (model.architecture.respell_config)(model, config);
    Ok(())
}
