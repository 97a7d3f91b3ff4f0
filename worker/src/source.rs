//! A checkpoint that has passed every check which needs no weights.

use std::sync::Arc;

use spillway_backend::{Device, Error, Program, Result};
use spillway_checkpoint::Checkpoint;
use spillway_models::Model;
use spillway_proto::{ModelCard, SamplingDefaults};

use crate::plan::host::HostMemory;
use crate::plan::{Facts, Plan, plan};
use crate::{Config, MemoryConfig};

pub struct Source {
    pub(crate) model: Model,
    pub(crate) program: Arc<Program>,
}

/// Why there is no plan.
pub(crate) struct Refusal {
    pub error: Error,
    /// There would be one without the flags.
    pub of_flags: bool,
}

impl Source {
    /// Reads the configuration's model.
    pub fn read(config: &Config) -> Result<(Self, ModelCard)> {
        let refused = |error: spillway_checkpoint::Error| Error::Invalid(error.to_string());
        let checkpoint = Checkpoint::open(&config.model).map_err(refused)?;
        let model = Model::from_checkpoint(&checkpoint).map_err(refused)?;
        let card = checkpoint.card().map_err(refused)?;
        let program = Arc::new(model.program(0..model.layers(), card.vocabulary)?);
        let card = ModelCard {
            name: config.served_model_name.clone(),
            tokenizer_json: card.tokenizer,
            chat_template: card.chat_template,
            special_tokens: card.special_tokens.into_iter().collect(),
            stop_token_ids: card.stop_ids,
            defaults: Some(SamplingDefaults { temperature: card.temperature, top_k: card.top_k, top_p: card.top_p }),
            vocab_size: model.vocabulary() as u32,
        };
        Ok((Self { model, program }, card))
    }

    pub fn architecture(&self) -> &str {
        self.model.architecture()
    }

    pub(crate) fn plan(
        &self,
        device: &dyn Device,
        flags: &MemoryConfig,
        host: HostMemory,
    ) -> std::result::Result<Plan, Refusal> {
        let facts = Facts {
            footprint: &|layout| device.footprint(&self.program, layout),
            device_memory: device.info().memory,
            host_memory: host.free,
            host_limit: host.cgroup_limit,
            max_context: self.model.max_context(),
            experts: self.program.expert_count(),
            expert_bytes: self.program.moes().map(|moe| moe.experts[0].bytes() as u64).max().unwrap_or(0),
        };
        plan(flags, &facts).map_err(|error| Refusal { error, of_flags: plan(&Default::default(), &facts).is_ok() })
    }
}
