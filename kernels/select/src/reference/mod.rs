//! The oracle that every kernel is held against: each op as its definition reads, with sums in f64.
//!
//! It rounds no activation and is far too slow to serve.

mod attention;
mod dense;
mod gated_delta;
mod hyper_connection;
mod indexer;
mod latent;
mod logits;
mod mamba2;
mod recurrence;
mod token_shift;
mod vision;

use std::collections::VecDeque;
use std::sync::Arc;

use spillway_ir::{
    Access, Backend, BackendConfig, Batch, Buf, Candidate, Choices, Device, DeviceInfo, Error, Footprint, Op, Operand,
    PORTABLE, Place, Program, Progress, Result, SampledToken, Sequence, State, Use, UseKind, dispatch, ensure,
};

pub(crate) use attention::{as_cached, keys_and_values};
use dense::Rows;
pub(crate) use dense::{ranked_experts, router_logits};
pub(crate) use indexer::rank;
pub(crate) use latent::{Matches, index_matches, ranked_tokens};
pub(crate) use logits::Logits;

/// An op as its definition reads.
trait ReferenceOp {
    /// For each operand that it writes or accumulates into, in their order, what it writes or adds.
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>>;
}

/// What an op's reference works on.
struct Call<'a> {
    program: &'a Program,
    config: &'a BackendConfig,
    batch: &'a Batch,
    buffers: &'a [Vec<f32>],
    token_slots: &'a [u32],
    /// Room for the caches and the state that the op declares.
    kept: &'a mut [f32],
    answers: &'a mut Vec<SampledToken>,
}

impl<'a> Call<'a> {
    fn rows(&self, buf: Buf) -> Vec<&'a [f32]> {
        self.buffers[buf.0].chunks(self.program.buffers[buf.0].width).take(self.batch.tokens.len()).collect()
    }

    fn token_ids(&self) -> Vec<u32> {
        self.batch.tokens.iter().map(|token| token.id(self.token_slots)).collect()
    }
}

/// Each sequence with its own rows.
fn runs<'a>(batch: &'a Batch, mut rows: &'a [&'a [f32]]) -> impl Iterator<Item = (&'a Sequence, &'a [&'a [f32]])> {
    batch.sequences.iter().map(move |sequence| {
        let own;
        (own, rows) = rows.split_at(sequence.rows);
        (sequence, own)
    })
}

/// How many values an op keeps between steps.
fn kept_len(op: &Op, config: &BackendConfig) -> usize {
    let pages: usize = op.caches().iter().map(|cache| config.group_pages(cache.window) * cache.page_len()).sum();
    pages + config.state_slots * op.state().map_or(0, State::own_len)
}

/// A [`Device`] that interprets programs.
pub struct Reference;

impl Device for Reference {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            id: "reference".into(),
            family: "reference",
            name: "reference interpreter".into(),
            memory: None,
            is_unified: false,
        }
    }

    fn candidates(&self, _: &Op) -> Vec<Candidate> {
        vec![Candidate { variant: PORTABLE, unsuited: None }]
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        let activations = program.buffers.iter().map(|buffer| buffer.width * config.max_num_batched_tokens).sum();
        let caches = program.ops.iter().map(|op| kept_len(op, config)).sum();
        let line = |kind, values: usize| Use { kind, place: Place::Host, bytes: 4 * values as u64 };
        Footprint(vec![line(UseKind::Activations, activations), line(UseKind::KvCache, caches)])
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        _: &Choices,
        _: Progress<'_>,
    ) -> Result<Box<dyn Backend>> {
        program.check()?;
        Ok(Box::new(Interpreter {
            buffers: program
                .buffers
                .iter()
                .map(|buffer| vec![0.0; buffer.width * config.max_num_batched_tokens])
                .collect(),
            kept: program.ops.iter().map(|op| vec![0.0; kept_len(op, config)]).collect(),
            shared_state: vec![0.0; program.shared_state_len() * config.state_slots],
            token_slots: vec![0; config.sequences],
            answers: VecDeque::new(),
            config: *config,
            windows: program.windows(),
            program,
        }))
    }
}

struct Interpreter {
    program: Arc<Program>,
    config: BackendConfig,
    windows: Vec<usize>,
    buffers: Vec<Vec<f32>>,
    /// For each op, its KV pages or its state slots.
    kept: Vec<Vec<f32>>,
    shared_state: Vec<f32>,
    token_slots: Vec<u32>,
    answers: VecDeque<Vec<SampledToken>>,
}

impl Interpreter {
    /// Runs one op and returns the sample requests that it answers.
    fn run(&mut self, index: usize, batch: &Batch) -> Result<Vec<SampledToken>> {
        let Self { program, config, buffers, token_slots, .. } = self;
        if !program.role(index).runs(batch.drafting) {
            return Ok(Vec::new());
        }
        let (op, mut answers) = (&program.ops[index], Vec::new());
        let is_shared = matches!(op.state(), Some(State::Shared(_)));
        let kept = if is_shared { &mut self.shared_state } else { &mut self.kept[index] };
        let call = Call { program, config, batch, buffers, token_slots, kept, answers: &mut answers };
        let mut results = dispatch!(op, |op| op.reference(call))?.into_iter();
        for Operand { buf, access, buffer } in op.operands().into_iter().filter(|operand| operand.access.writes()) {
            let out = &mut buffers[buf.0][..batch.tokens.len() * buffer.width];
            if access != Access::Accumulate {
                out.fill(0.0);
            }
            if access != Access::Drain {
                let values = results.next().expect("an op has a result for each output").concat();
                out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
            }
        }
        for (sample_request, answer) in batch.sample_requests.iter().zip(&answers) {
            if let Some(token_slot) = sample_request.token_slot {
                token_slots[token_slot as usize] = answer.token;
            }
        }
        Ok(answers)
    }

    fn leading(&mut self, buf: Buf, len: impl FnOnce(usize) -> usize) -> Result<&mut [f32]> {
        ensure!(self.answers.is_empty(), "a step is in flight");
        let values =
            self.program.buffers.get(buf.0).and_then(|buffer| self.buffers[buf.0].get_mut(..len(buffer.width)));
        values.ok_or_else(|| Error::Invalid(format!("buffer {} is absent or too short", buf.0)))
    }
}

impl Backend for Interpreter {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.program, &self.config, &self.windows)?;
        ensure!(self.answers.len() < 2, "two steps are already in flight");
        let answers = (0..self.program.ops.len()).map(|index| self.run(index, batch)).collect::<Result<Vec<_>>>()?;
        self.answers.push_back(answers.concat());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.answers.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.leading(buf, |_| values.len()).map(|leading| leading.copy_from_slice(values))
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        self.leading(buf, |width| rows * width).map(|leading| leading.to_vec())
    }
}
