//! A checkpoint that has passed every check which needs no weights.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;
use spillway_checkpoint::{Checkpoint, ErrorKind};
use spillway_ir::{Blob, CacheDtype, Device, Error, HyperPre, Norm, Op, Program, Result};
use spillway_models::{Model, Vision};
use spillway_proto::{ModelMetadata, SamplingDefaults};

use super::vision;
use crate::memory::host::HostMemory;
use crate::memory::placement::{Placed, Placer};
use crate::memory::{AGENT_CONTEXT, prefix_cache};
use crate::spec_decode::with_draft_lm_head;
use crate::weights::Contents;
use crate::{Config, MemoryConfig, Speculation};

/// Settings that only say where and by what a checkpoint was saved.
const PROVENANCE: [&str; 2] = ["_name_or_path", "transformers_version"];

pub struct ModelSource {
    pub(crate) model: Model,
    pub(crate) program: Arc<Program>,
    /// Ids that may be sampled: the vocabulary without its padding.
    pub(crate) unpadded_vocab: usize,
    pub(crate) contents: Contents,
    pub(crate) vision: Option<Vision>,
    /// What is odd about the files or the flags, but changes no reply.
    warnings: Vec<String>,
    /// Names the tensors that are below their precision floor.
    pub(crate) precision_warning: Option<String>,
    /// The same without the draft head's, which can spoil no reply.
    pub(crate) trunk_precision_warning: Option<String>,
    /// The program without its draft head, if it has one that the flags do not insist on.
    headless: Option<Arc<Program>>,
    /// The model without its draft head.
    pub(crate) bare: Model,
    /// False once the system has refused to pin a table.
    pins_tables: bool,
    /// Set if its weights are shared with other workers: what they know them by.
    pub(crate) shared_as: Option<[u8; 32]>,
}

/// Why there is no plan.
pub(crate) struct PlanError {
    pub error: Error,
    /// There would be one without the flags.
    pub of_flags: bool,
}

impl ModelSource {
    /// Reads the configuration's model.
    pub fn read(config: &Config) -> Result<(Self, ModelMetadata)> {
        let refused = |error: spillway_checkpoint::Error| match error.kind {
            ErrorKind::Checkpoint => Error::Invalid(error.to_string()),
            ErrorKind::GenerationSetting => {
                Error::unavailable(error.to_string(), "edit the checkpoint's generation settings")
            }
        };
        let (checkpoint, model_files) = Blob::record(|| spillway_models::open(&config.model));
        let checkpoint = checkpoint.map_err(refused)?;
        let mut model = Model::from_checkpoint(&checkpoint).map_err(refused)?;
        let metadata = checkpoint.model_metadata().map_err(refused)?;
        let unpadded_vocab = metadata.vocabulary.min(model.vocabulary());
        let whole = |model: &Model| program(model, 0..model.layers(), unpadded_vocab, config);
        let (vision, tower_files) = Blob::record(|| vision::open(&checkpoint, &model, &metadata.tokenizer, config));
        let (vision, blind_because) = vision?;
        let (mut bare, required) = (model.clone(), config.speculation.requires_head());
        let (head, head_files) = Blob::record(|| add_head(&mut model, &checkpoint, config));
        let (head, headless_because) = match head {
            Err(why) if required => {
                let remedy = match config.speculation.draft_model {
                    Some(_) => "point --draft-model at this model's head, or leave the flag out",
                    None => "name a head with --draft-model, or leave --speculation at auto",
                };
                return Err(Error::unavailable(format!("the draft head cannot be used: {why}"), remedy));
            }
            Err(why) => (None, Some(format!("the draft head is left out: {why}"))),
            Ok(head) => (head, None),
        };
        if let Some(vision) = &vision {
            [&mut model, &mut bare].into_iter().for_each(|model| vision.attach(model));
        }
        let (program, plain) = (whole(&model)?, whole(&bare)?);
        let idle_rules = config.overrides.check(&program)?;
        let headless = (program.has_draft_head() && !required).then_some(plain);
        let (tokens, rows) = (metadata.vocabulary, model.vocabulary());
        let excess_tokens =
            (tokens > rows).then(|| check_excess_tokens(&metadata.tokenizer, tokens, rows)).transpose()?;
        let metadata = ModelMetadata {
            name: config.served_model_name.clone(),
            tokenizer_json: metadata.tokenizer,
            chat_template: metadata.chat_template,
            special_tokens: metadata.special_tokens.into_iter().collect(),
            stop_token_ids: metadata.stop_ids,
            defaults: Some(SamplingDefaults {
                temperature: metadata.temperature,
                top_k: metadata.top_k,
                top_p: metadata.top_p,
                min_p: metadata.min_p,
                repetition_penalty: metadata.repetition_penalty,
                presence_penalty: metadata.presence_penalty,
                frequency_penalty: metadata.frequency_penalty,
                logit_bias: metadata.logit_bias,
                stop_strings: metadata.stop_strings,
                max_tokens: metadata.max_new_tokens,
            }),
            vocab_size: model.vocabulary() as u32,
            // Reading the weights for it is left to a worker that loads them.
            weights_digest: String::new(),
            image_preprocessor: vision.iter().map(|it| serde_json::json!(it.preprocessor).to_string()).collect(),
        };
        let Speculation { lookup, draft_tokens, .. } = config.speculation;
        let idle_depth = (draft_tokens.is_some() && lookup == Some(false) && head.is_none())
            .then(|| "--draft-tokens has no effect with --speculation off".to_owned());
        let warnings = [excess_tokens, headless_because, blind_because, idle_depth]
            .into_iter()
            .flatten()
            .chain(idle_rules)
            .collect();
        let contents = Contents {
            model: [model_files, if vision.is_some() { tower_files } else { Vec::new() }].concat(),
            draft_head: if head.is_some() { head_files } else { Vec::new() },
            folder: checkpoint.folder().map(Into::into),
            settings: canonical_settings(&checkpoint),
        };
        let source = Self {
            model,
            program,
            unpadded_vocab,
            contents,
            vision,
            warnings,
            precision_warning: checkpoint.precision_warning(head.as_ref()),
            trunk_precision_warning: checkpoint.precision_warning(None),
            headless,
            bare,
            pins_tables: true,
            shared_as: None,
        };
        Ok((source, metadata))
    }

    /// Has later plans cover only these layers.
    pub(crate) fn keep(&mut self, layers: Range<usize>, config: &Config) -> Result<()> {
        self.program = program(&self.model, layers.clone(), self.unpadded_vocab, config)?;
        let optional = self.headless.is_some() && self.program.has_draft_head();
        self.headless = optional.then(|| program(&self.bare, layers, self.unpadded_vocab, config)).transpose()?;
        Ok(())
    }

    /// Drops a draft head that is optional, and says whether there was one.
    pub(crate) fn drop_head(&mut self, why: &Error) -> bool {
        let Some(program) = self.headless.take() else { return false };
        self.program = program;
        self.warnings.push(format!("the draft head is left out, since with it {why}"));
        true
    }

    /// Drops a vision tower that the flags do not name, and says whether there was one.
    pub(crate) fn drop_tower(&mut self, why: &Error, config: &Config) -> bool {
        let drops = self.program.tower().is_some() && config.mmproj.is_none();
        if drops {
            self.headless = self.headless.as_deref().map(|program| vision::without_tower(program).into());
            self.program = vision::without_tower(&self.program).into();
            self.warnings.push(format!("images are refused, since with the vision tower {why}"));
        }
        drops
    }

    /// Has later plans pin no table by default, and says whether that is a change.
    pub(crate) fn stop_pinning(&mut self, why: &str) -> bool {
        if self.pins_tables {
            self.warnings.push(format!("lookup tables are not pinned, since the system refused ({why})"));
        }
        std::mem::take(&mut self.pins_tables)
    }

    pub fn architecture(&self) -> &str {
        self.model.architecture()
    }

    pub(crate) fn plan(
        &self,
        device: &dyn Device,
        flags: &MemoryConfig,
        host: HostMemory,
    ) -> std::result::Result<Placed, PlanError> {
        let max_context = self.model.max_context().min(flags.max_model_len.unwrap_or(usize::MAX));
        let host =
            self.shared_as.map_or(host, |digest| crate::memory::sharing::credit(host, device, &self.program, digest));
        let host = host.within(flags.ram_limit, device.info().memory.is_some());
        let host =
            prefix_cache::set_aside(flags, &self.program, host).map_err(|error| PlanError { error, of_flags: true })?;
        let placer = Placer { device, flags, host, max_context, pins_tables: self.pins_tables };
        let refusal = |error| {
            let mut unplaced = Program::clone(&self.program);
            unplaced.ops.iter_mut().flat_map(Op::matrices_mut).flatten().for_each(|matrix| matrix.placement = None);
            PlanError { error, of_flags: Placer { flags: &MemoryConfig::default(), ..placer }.place(&unplaced).is_ok() }
        };
        let mut placed = placer.place(&self.program).map_err(refusal)?;
        // A draft head is not worth reading experts from disk.
        let headless = self.headless.iter().filter(|_| placed.spills).find_map(|program| placer.place(program).ok());
        if let Some(headless) = headless.filter(|headless| !headless.spills) {
            placed = headless;
            placed.plan.warnings.push("the draft head is left out, since with it the experts would not fit".into());
        }
        // Nor are cheaper drafts worth a slower strategy, or a shorter context.
        let gains = |other: &Placed| {
            let kept =
                |it: &Placed| (it.spills, it.plan.backend_config.experts.strategy, it.plan.context.min(AGENT_CONTEXT));
            kept(other) == kept(&placed)
        };
        let with_copy = with_draft_lm_head(&self.program).filter(|_| placed.program.has_draft_head());
        placed = with_copy.and_then(|program| placer.place(&program).ok()).filter(gains).unwrap_or(placed);
        prefix_cache::add(&mut placed.plan, flags, &placed.program, host, device.info().is_unified);
        placed.plan.warnings.extend(self.warnings.clone());
        Ok(placed)
    }

    /// A file that was given its full size before it was downloaded has sound headers, and zeros where the rest would
    /// be. No trained norm is all zeros. This is apart from [`Self::read`], which also serves for headers alone.
    pub(crate) fn expect_filled(&self) -> Result<()> {
        let empty = |op: &&Op| match op {
            Op::Norm(Norm { weight, .. }) | Op::HyperPre(HyperPre { norm: weight, .. }) => {
                weight.iter().all(|&it| it == 0.0)
            }
            _ => false,
        };
        match self.program.ops.iter().filter(empty).count() {
            0 => Ok(()),
            count => Err(Error::unavailable(
                format!("{count} of the model's norms hold only zeros, as after an interrupted download"),
                "download the weights again",
            )),
        }
    }
}

/// The same text however the settings' file orders and spaces them.
fn canonical_settings(checkpoint: &Checkpoint) -> String {
    let entries = checkpoint.stored_config().entries().filter(|(key, _)| !PROVENANCE.contains(&key.as_str()));
    let mut settings = Value::from_iter(entries.map(|(key, value)| (key.clone(), value.clone())));
    settings.sort_all_objects();
    settings.to_string()
}

/// Some checkpoints add a token, such as one for padding, and give it no row. Only a request that holds it fails, by
/// its id, so that is a warning. Ordinary tokens without rows mean that every id may stand for other text.
fn check_excess_tokens(tokenizer_json: &[u8], tokens: usize, rows: usize) -> Result<String> {
    let tokenizer: Value = serde_json::from_slice(tokenizer_json).unwrap_or_default();
    let added = tokenizer["added_tokens"].as_array().into_iter().flatten();
    let added = HashSet::<u64>::from_iter(added.filter_map(|token| token["id"].as_u64()));
    let lacks_row = |id: u64| id >= rows as u64 && !added.contains(&id);
    let is_foreign = match &tokenizer["model"]["vocab"] {
        Value::Object(ids) => ids.values().filter_map(Value::as_u64).any(lacks_row),
        Value::Array(pieces) => (0..pieces.len() as u64).any(lacks_row),
        _ => true,
    };
    let sizes = format!("the tokenizer has {tokens} tokens but the embedding {rows} rows");
    if is_foreign {
        let reason = format!("{sizes}, so it is another model's");
        return Err(Error::unavailable(reason, "give the checkpoint the tokenizer.json that it was published with"));
    }
    Ok(format!("{sizes}, so a request with one of the added tokens beyond them is refused"))
}

fn program(model: &Model, layers: Range<usize>, unpadded_vocab: usize, config: &Config) -> Result<Arc<Program>> {
    let mut program = model.program(layers, unpadded_vocab)?;
    for op in program.ops.iter_mut().filter(|_| config.fp8_kv_cache) {
        if let Op::Attention(op) = op {
            op.kv_dtype = CacheDtype::Fp8;
        } else if op.caches().iter().any(|cache| cache.dtype == CacheDtype::Half) {
            return Err(Error::unavailable(
                format!("{} has no FP8 cache", op.name()),
                "leave --kv-cache-dtype at auto",
            ));
        }
    }
    Ok(Arc::new(if config.overrides.is_empty() { program } else { config.overrides.apply(&program) }))
}

/// Adds the draft head that the flags ask for, or else the checkpoint's own if it has one.
fn add_head(
    model: &mut Model,
    checkpoint: &Checkpoint,
    config: &Config,
) -> std::result::Result<Option<Checkpoint>, String> {
    let (speculation, required) = (&config.speculation, config.speculation.requires_head());
    if speculation.draft_model.is_some() && !required {
        return Err("--speculation rules out the one that --draft-model names".into());
    }
    if !model.takes_draft_head() || speculation.head == Some(false) {
        return if required { Err(format!("{} models have none", model.architecture())) } else { Ok(None) };
    }
    let path = speculation.draft_model.as_ref().unwrap_or(&config.model);
    match checkpoint.open_draft_head(path, speculation.draft_model.is_some()).map_err(|error| error.to_string())? {
        Some(head) => model.add_draft_head(&head).map(|()| Some(head)).map_err(|error| error.to_string()),
        None if required => {
            Err(format!("{} holds none: a head's tensors are named mtp.*, or in GGUF blk.N.nextn.*", path.display()))
        }
        None => Ok(None),
    }
}
