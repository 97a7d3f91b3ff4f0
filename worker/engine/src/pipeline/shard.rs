//! A stage's own layers, loaded.

use std::ops::Range;
use std::time::Duration;

use spillway_ir::{Backend, Batch, Op, Result, ensure};
use spillway_models::Model;
use spillway_proto::stage_message::Kind;
use spillway_proto::{StageLimits, Step};

use super::codec;
use super::ring::MAX_HIDDEN_VALUES;
use crate::engine::Limits;
use crate::startup::Setup;

/// How long a stage spins while it waits for the others. That covers a decode step on GPUs. On the CPU, waking
/// is a trifle beside a step, and the core is better left to a stage that computes.
const SPIN_ON_GPU: Duration = Duration::from_millis(20);
const SPIN_ON_CPU: Duration = Duration::from_micros(200);

/// The back end comes first, as it must go before its device.
pub struct Shard {
    pub backend: Box<dyn Backend>,
    pub setup: Setup,
    pub layers: Range<usize>,
    /// For [`Ring::receive`](super::ring::Ring::receive).
    pub spin: Duration,
    elastic_pages: usize,
    /// Those parts of the begun step's image rows that later stages need.
    image_rows: Vec<Vec<f32>>,
}

impl Shard {
    pub fn new(setup: Setup, backend: Box<dyn Backend>, layers: Range<usize>) -> Self {
        let spin = if setup.device.info().memory.is_some() { SPIN_ON_GPU } else { SPIN_ON_CPU };
        Self { backend, setup, layers, spin, elastic_pages: 0, image_rows: Vec::new() }
    }

    /// Of a row of hidden states.
    pub fn width(&self) -> usize {
        self.setup.program.buffers[Model::HIDDEN.0].width
    }

    fn is_last(&self) -> bool {
        self.setup.program.sampler().is_some()
    }

    pub fn limits(&self) -> StageLimits {
        let Limits { backend_config, prefill_tokens, context, recurrent, drafting, .. } = self.setup.limits;
        StageLimits {
            max_num_batched_tokens: backend_config.max_num_batched_tokens.min(MAX_HIDDEN_VALUES / self.width()) as u32,
            prefill_tokens: prefill_tokens as u32,
            sequences: backend_config.sequences as u32,
            state_slots: backend_config.state_slots as u32,
            pages: backend_config.pages as u32,
            fixed_pages: backend_config.fixed_pages() as u32,
            context: context as u32,
            recurrent,
            windows: self.setup.limits.windows.iter().map(|&window| window as u64).collect(),
            has_draft_head: drafting.head,
        }
    }

    /// Does this stage's share of a step to its end, and returns what the next stage gets.
    pub fn run(&mut self, step: Step, hidden: Vec<f32>) -> Result<(Kind, Vec<f32>)> {
        if step.drafting && !self.is_last() {
            return Ok((Kind::Step(step), hidden));
        }
        self.begin(&step, &hidden)?;
        self.end(step)
    }

    /// The first half of [`Self::run`], which a GPU goes on with by itself. `hidden` ends with any image rows.
    pub fn begin(&mut self, step: &Step, mut hidden: &[f32]) -> Result<()> {
        let elastic_pages = (step.backed_pages as usize).saturating_sub(self.setup.limits.backend_config.fixed_pages());
        if elastic_pages != self.elastic_pages {
            self.backend.set_elastic_pages(elastic_pages)?;
            self.elastic_pages = elastic_pages;
        }
        let parts = step.image_values.iter().rev().map(|&count| {
            let first = hidden.len().saturating_sub(count as usize);
            hidden.split_off(first..).unwrap_or_default().to_vec()
        });
        let mut batch = Batch { image_rows: parts.collect(), ..codec::batch(step, self.is_last()) };
        batch.image_rows.reverse();
        let rows = step.tokens.len();
        if self.layers.start > 0 && !step.drafting {
            ensure!(hidden.len() == rows * self.width(), "{} values are not a step's {rows} rows", hidden.len());
            self.backend.write(Model::HIDDEN, hidden)?;
        }
        self.backend.launch(&batch)?;
        self.image_rows = batch.image_rows;
        for (part, values) in self.image_rows.iter_mut().enumerate() {
            if self.setup.program.ops.iter().any(|op| matches!(op, Op::ImageEmbed(op) if op.part == part)) {
                *values = Vec::new();
            }
        }
        Ok(())
    }

    /// Waits for the step that was begun.
    pub fn end(&mut self, step: Step) -> Result<(Kind, Vec<f32>)> {
        let (rows, answers) = (step.tokens.len(), self.backend.collect()?);
        self.setup.mapped.verify_step()?;
        Ok(match self.is_last() {
            true => (Kind::StepOutput(codec::output(answers)), Vec::new()),
            false => {
                let image_values = self.image_rows.iter().map(|part| part.len() as u64).collect();
                let mut hidden = self.backend.read(Model::HIDDEN, rows)?;
                self.image_rows.drain(..).for_each(|part| hidden.extend(part));
                (Kind::Step(Step { image_values, ..step }), hidden)
            }
        })
    }
}
