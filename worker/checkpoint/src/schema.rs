//! How an architecture is stored in each container. Reading and writing both follow it.

use std::collections::BTreeMap;
use std::path::Path;

use crate::gguf::{GgufTensor, Storage};
use crate::{Fusion, Result, Settings};

/// The part of an architecture's descriptor that concerns its files.
pub struct Schema {
    /// Without the `_text` that a text-only save of a multimodal model adds.
    pub model_type: &'static str,
    /// What messages call it.
    pub title: &'static str,
    /// A JSON object with transformers' values for the keys that `config.json` may lack.
    pub defaults: &'static str,
    /// Adds the settings that shared layers read, where the architecture gives them in its own way.
    pub derive: fn(Settings) -> Result<Settings>,
    /// Whether RMS norms multiply by 1 + w. GGUF and Q4NX store the sum.
    pub zero_centered_norms: bool,
    /// The last words of the modules that are exceptions to that.
    pub plain_norms: &'static [&'static str],
    /// Whether MLPs have a `gate_proj`. Otherwise their activation is a squared ReLU.
    pub gated_mlps: bool,
    /// Whether `q_proj` also holds each head's output gates.
    pub gated_attention: bool,
    /// The modules that are published as one tensor.
    pub fusions: fn(&Settings) -> Result<Vec<Fusion>>,
    /// Parts of canonical names, and what safetensors have in their place. Each applies in turn, in either direction.
    /// With a leading `*`, it applies to routed experts only.
    pub renames: &'static [(&'static str, &'static str)],
    /// The same for how names start, or with a leading dot how they go on after a layer's number. The first that fits
    /// applies.
    pub modules: &'static [(&'static str, &'static str)],
    /// What leads the published names of a text model's layers.
    pub trunk: &'static str,
    /// Whether safetensors hold the MTP head as one more layer, as DeepSeek and GLM publish it, and not under `mtp.`.
    pub mtp_as_layer: bool,
    pub experts: ExpertStorage,
    /// Whether a plain prompt gets the BOS even if the tokenizer adds none.
    pub needs_bos: bool,
    /// For a checkpoint that has none, where the publisher builds prompts in code.
    pub chat_template: Option<&'static str>,
    pub gguf: GgufSchema,
    /// `None` if FreeToken does not have the architecture.
    pub ftw: Option<FtwSchema>,
    /// `None` if Q4NX is not implemented for it.
    pub q4nx: Option<Q4nxSchema>,
}

/// How safetensors are written with a layer's routed experts. Reading takes them fused or one by one.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpertStorage {
    OneByOne,
    /// In `gate_up_proj` and `down_proj`.
    Fused,
    FusedUnlessQuantized,
    /// The same, but transformers loads only the fused ones.
    FusedForTransformers,
    /// Fused, and transposed if its shape says so, as Qwen3-VL was published.
    FusedEitherWay,
    /// Fused with gate and up rows in turn, which no shape shows. Floats are transposed, and MXFP4 is in `_blocks`.
    Interleaved,
}

pub struct GgufSchema {
    /// `general.architecture`.
    pub name: &'static str,
    /// Canonical modules and their names in a file, where the common table has others or none. The first is written.
    /// A draft head's own modules start with `mtp.`.
    pub tensors: &'static [(&'static str, &'static [&'static str])],
    /// Those of [`Schema::fusions`] that are written as one tensor. Any of them is read.
    pub fused: &'static [&'static str],
    /// Whether the rows of query and key heads are permuted so that neighbours rotate together.
    pub permuted_qk: bool,
    /// Whether llama.cpp divides the RoPE frequencies by `rope_freqs.weight`.
    pub rope_freqs: bool,
    /// Whether Gated DeltaNet's value heads are reordered to take the key heads in turn.
    pub interleaved_value_heads: bool,
    /// A `tokenizer.ggml.pre` that llama.cpp's converter writes by mistake, and the right one.
    pub wrong_pre_tokenizer: Option<(&'static str, &'static str)>,
}

pub struct FtwSchema {
    /// Whether FreeToken has biases for queries, keys and values. It has no others.
    pub qkv_bias: bool,
    /// Whether FreeToken 0.1 stored zero-centered norms with their 1 added.
    pub legacy_norm_offset: bool,
    /// The class that FreeToken knows it by, if that is not the language model's.
    pub class: Option<&'static str>,
}

pub struct Q4nxSchema {
    /// How a name ends canonically and in the file, where they differ.
    pub endings: &'static [(&'static str, &'static str)],
    /// How the canonical names end of the matrices that have a BF16 copy beside their tiles.
    pub copied: &'static [&'static str],
    /// Whether FastFlowLM's builds have a matrix as Q8_0 rather than Q4_1, by its canonical name and its shape.
    pub is_q8: fn(&str, &[usize]) -> bool,
    /// The model's `tokenizer.ggml.pre`. The converters of Q4NX write a generic pattern in its place.
    pub pre_tokenizer: &'static str,
}

impl Schema {
    /// Canonical names, and nothing fused.
    pub const DEFAULT: Self = Self {
        model_type: "",
        title: "",
        defaults: "{}",
        derive: Ok,
        zero_centered_norms: false,
        plain_norms: &[],
        gated_mlps: true,
        gated_attention: false,
        fusions: |_| Ok(Vec::new()),
        renames: &[],
        modules: &[],
        trunk: "model.",
        mtp_as_layer: false,
        experts: ExpertStorage::OneByOne,
        needs_bos: false,
        chat_template: None,
        gguf: GgufSchema::named(""),
        ftw: None,
        q4nx: None,
    };

    /// Whether a config has this `model_type`.
    pub fn describes(&self, config: &Settings) -> bool {
        let name = config.value("model_type").and_then(|name| name.as_str()).unwrap_or_default();
        name.strip_suffix("_text").unwrap_or(name) == self.model_type
    }

    /// Whether the model adds 1 to a tensor, by its canonical name. Gated DeltaNet's own norm is never zero-centered.
    pub fn is_zero_centered(&self, name: &str) -> bool {
        let module = name.strip_suffix(".weight").unwrap_or_default();
        let is_norm =
            module.rsplit('.').next().is_some_and(|leaf| leaf.contains("norm") && !self.plain_norms.contains(&leaf));
        self.zero_centered_norms && is_norm && !module.ends_with("linear_attn.norm")
    }
}

impl GgufSchema {
    /// With the common tensor names, and nothing reordered.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            tensors: &[],
            fused: &[],
            permuted_qk: false,
            rope_freqs: false,
            interleaved_value_heads: false,
            wrong_pre_tokenizer: None,
        }
    }
}

impl FtwSchema {
    pub const DEFAULT: Self = Self { qkv_bias: false, legacy_norm_offset: false, class: None };
}

/// Turns a GGUF file's metadata into a config. With the flag, the file need hold only a draft head.
type ReadGguf = fn(&Path, &Settings, &BTreeMap<String, GgufTensor>, bool) -> Result<(Settings, Storage)>;

/// The architectures that a checkpoint may have.
pub struct Registry {
    pub schemas: &'static [&'static Schema],
    pub read_gguf: ReadGguf,
}

impl Registry {
    /// An unknown architecture gets the default. Building its model is what fails.
    pub(crate) fn schema(&self, config: &Settings) -> &'static Schema {
        self.schemas.iter().find(|schema| schema.describes(config)).unwrap_or(&&Schema::DEFAULT)
    }

    /// For messages: the `model_type`s that FTW has.
    pub fn ftw_model_types(&self) -> String {
        Vec::from_iter(self.schemas.iter().filter(|it| it.ftw.is_some()).map(|it| it.model_type)).join(", ")
    }

    /// For messages: the titles and the `model_type`s that Q4NX has.
    pub fn q4nx_models(&self) -> [String; 2] {
        let schemas = self.schemas.iter().filter(|it| it.q4nx.is_some());
        let (titles, types): (Vec<_>, Vec<_>) = schemas.map(|it| (it.title, it.model_type)).unzip();
        [titles.join(", "), types.join(", ")]
    }
}
