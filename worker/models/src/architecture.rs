//! The descriptor of an architecture: its program, its defaults, and its names in each container.

use std::path::Path;

use serde_json::{Map, Value};
use spillway_checkpoint::{Checkpoint, Registry, Result, Schema, Settings};

use crate::gguf::{self, Keys, Mapping};
use crate::layers::rope::Rotation;
use crate::{Model, arch};

pub static REGISTRY: Registry = Registry { schemas: arch::SCHEMAS, read_gguf: gguf::read };

/// Opens a checkpoint of any registered architecture: see [`Checkpoint::open`].
pub fn open(path: &Path) -> Result<Checkpoint> {
    Checkpoint::open(path, &REGISTRY)
}

/// Settings that change the arithmetic, each with the values that turn it off.
type Neutral = &'static [(&'static str, &'static [f64])];
type AddMtp = fn(&mut Model, &Checkpoint) -> Result<()>;

pub struct Architecture {
    /// Its `model_type`, its defaults and its tensors' names.
    pub schema: Schema,
    /// transformers' class of the language model.
    pub class: &'static str,
    pub(crate) build: fn(&Checkpoint) -> Result<Model>,
    /// Appends a multi-token prediction head, if the architecture can have one.
    pub(crate) add_mtp: Option<AddMtp>,
    /// Whether that head is published with `fc_embedding` and `fc_hidden` rather than with one `fc`.
    pub split_mtp_projection: bool,
    /// The settings that it implements, and that are refused in the architectures that do not list them.
    pub(crate) own_settings: Neutral,
    pub(crate) rotation: Rotation,
    /// Whether it is published under a `text_config`, beside a vision tower.
    pub multimodal: bool,
    /// Whether images have positions of their own, by M-RoPE.
    pub(crate) mrope: bool,
    /// Whether GGUF may list its KV heads layer by layer.
    pub(crate) kv_heads_by_layer: bool,
    /// Whether its attention is MLA, which GGUF describes in its own way.
    pub(crate) is_latent: bool,
    /// Its GGUF keys, beyond those of the decoder, attention and RoPE. They are read and written in this order.
    pub(crate) gguf_keys: &'static [Mapping],
    /// Among architectures that share a GGUF name, a file has the last registered one that this accepts.
    pub(crate) gguf_matches: fn(&Keys<'_>) -> Result<bool>,
    /// Respells a config that was read from GGUF as the architecture is published.
    pub(crate) respell_config: fn(&Model, &mut Map<String, Value>),
}

/// Those of architectures that are not implemented.
const UNSUPPORTED: Neutral = &[
    ("alibi", &[0.0]),
    ("attention_chunk_size", &[]),
    ("attn_logit_softcapping", &[0.0]),
    ("clip_qkv", &[]),
    ("llama_4_scaling", &[]),
    ("logit_scale", &[1.0]),
    ("no_rope_layers", &[1.0]),
    ("query_pre_attn_scalar", &[]),
    ("rope_local_base_freq", &[]),
];

/// Own settings that other architectures refuse with a reason of their own.
const ACTIVATIONS: [&str; 2] = ["hidden_act", "hidden_activation"];
pub(crate) const PER_LAYER: &str = "per_layer_config";

impl Architecture {
    /// A text model with a dense FFN and no draft head.
    pub(crate) const fn new(class: &'static str, build: fn(&Checkpoint) -> Result<Model>) -> Self {
        Self {
            schema: Schema::DEFAULT,
            class,
            build,
            add_mtp: None,
            split_mtp_projection: false,
            own_settings: &[],
            rotation: Rotation::Whole,
            multimodal: false,
            mrope: false,
            kv_heads_by_layer: false,
            is_latent: false,
            gguf_keys: &[gguf::DENSE_FFN],
            gguf_matches: |_| Ok(true),
            respell_config: |_, _| (),
        }
    }

    pub(crate) fn of(config: &Settings) -> Result<&'static Self> {
        config.get::<String>("model_type")?;
        arch::ALL.iter().find(|it| it.schema.describes(config)).ok_or_else(|| {
            let known = Vec::from_iter(arch::ALL.iter().map(|it| it.schema.model_type)).join(", ");
            config.refuse("model_type", format_args!("the supported architectures are {known}"))
        })
    }

    /// The `model_type` of the language model alone.
    pub fn text_model_type(&self) -> String {
        [self.schema.model_type, if self.multimodal { "_text" } else { "" }].concat()
    }

    pub(crate) fn owns(&self, setting: &str) -> bool {
        self.own_settings.iter().any(|(own, _)| *own == setting)
    }

    /// Refuses the settings by which other architectures compute differently.
    pub(crate) fn refuse_foreign_settings(&self, config: &Settings) -> Result<()> {
        if !self.owns(PER_LAYER) && config.section(PER_LAYER)?.is_some() {
            return Err(config.refuse(PER_LAYER, "settings that differ by layer are not supported"));
        }
        for key in ACTIVATIONS.into_iter().filter(|key| !self.owns(key)) {
            config.only(key, &["silu", "swish"])?;
        }
        let known = UNSUPPORTED.iter().chain(arch::ALL.iter().flat_map(|it| it.own_settings)).copied();
        config
            .expect_neutral(&Vec::from_iter(known.filter(|(key, _)| !self.owns(key) && !ACTIVATIONS.contains(key))))?;
        config.only("is_causal", &[true])
    }
}
