//! The oracle that every kernel is held against: each op as its definition reads, with sums in f64.
//!
//! It rounds no activation and is far too slow to serve.

mod dense;
mod hyper_connection;
mod indexer;
mod logits;
mod mixers;

use std::collections::VecDeque;
use std::sync::Arc;

use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, Candidate, Choices, Device, DeviceInfo, Error, Footprint, Op, PORTABLE, Place,
    Program, Progress, Result, SampledToken, Use, ensure,
};

pub(crate) use dense::project;
pub(crate) use indexer::rank;
pub(crate) use logits::Logits;

/// A [`Device`] that interprets programs.
pub struct Reference;

impl Device for Reference {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: "reference".into(), family: "reference", name: "reference interpreter".into(), memory: None }
    }

    fn candidates(&self, _: &Op) -> Vec<Candidate> {
        vec![Candidate { variant: PORTABLE, unsuited: None }]
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        let activations = program.buffers.iter().map(|buffer| buffer.width * config.max_num_batched_tokens).sum();
        let caches = program.ops.iter().map(|op| mixers::cache_len(op, config)).sum();
        let line = |name, values: usize| Use { name, place: Place::Host, bytes: 4 * values as u64 };
        Footprint(vec![line("activations", activations), line("caches", caches)])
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
            caches: program.ops.iter().map(|op| vec![0.0; mixers::cache_len(op, config)]).collect(),
            shift_state: vec![0.0; program.token_shift_width() * config.state_slots],
            token_slots: vec![0; config.sequences],
            answers: VecDeque::new(),
            config: *config,
            program,
        }))
    }
}

struct Interpreter {
    program: Arc<Program>,
    config: BackendConfig,
    buffers: Vec<Vec<f32>>,
    /// For each op, its KV pages or its state slots.
    caches: Vec<Vec<f32>>,
    shift_state: Vec<f32>,
    token_slots: Vec<u32>,
    answers: VecDeque<Vec<SampledToken>>,
}

impl Interpreter {
    /// Runs one op and returns the sample requests that it answers.
    fn run(&mut self, index: usize, batch: &Batch) -> Result<Vec<SampledToken>> {
        let Self { program, buffers, caches, shift_state, token_slots, .. } = self;
        if !program.role(index).runs(batch.drafting) {
            return Ok(Vec::new());
        }
        let rows = |buf: Buf| -> Vec<&[f32]> {
            buffers[buf.0].chunks(program.buffers[buf.0].width).take(batch.tokens.len()).collect()
        };
        let ids = Vec::from_iter(batch.tokens.iter().map(|token| token.id(token_slots)));
        // What an op writes besides its output.
        let mut second = None;
        let (out, add, results) = match &program.ops[index] {
            Op::Embed(op) => (op.out, None, ids.iter().map(|&id| dense::embed(op, id)).collect()),
            Op::Norm(op) => {
                (op.out, None, rows(op.input).iter().map(|row| dense::rms_norm(row, &op.weight, op.eps)).collect())
            }
            Op::Linear(op) => (op.out, op.add, dense::linear(op, &rows(op.input))),
            Op::Ffn(op) => (op.out, Some(op.scale), dense::mlp(&op.mlp, &rows(op.input))),
            Op::Moe(op) => (op.out, Some(op.scale), dense::moe(op, &rows(op.input))),
            Op::Attention(op) => (op.out, None, mixers::attention(op, batch, &rows(op.input), &mut caches[index])),
            Op::GatedDelta(op) => (op.out, None, mixers::gated_delta(op, batch, &rows(op.input), &mut caches[index])),
            Op::TokenShift(op) => (
                op.out,
                None,
                mixers::token_shift(op, batch, &rows(op.input), shift_state, program.token_shift_width()),
            ),
            Op::HyperPost(op) => {
                second = Some((op.input, vec![vec![0.0; op.width]; ids.len()]));
                (
                    op.out,
                    op.gates.map(|_| 1.0),
                    hyper_connection::hyper_post(op, &rows(op.input), op.gates.map(rows).as_deref()),
                )
            }
            Op::HyperPre(op) => {
                let (mixed, gates) = hyper_connection::hyper_pre(op, &rows(op.input));
                second = op.gates.as_ref().map(|&(_, buf)| (buf, gates));
                (op.out, None, mixed)
            }
            Op::HyperLinear(op) => (op.out, Some(1.0), hyper_connection::hyper_linear(op, &rows(op.input))),
            Op::Ngram(op) => (op.out, None, hyper_connection::ngram(op, batch, &ids, &mut caches[index])?),
            Op::NgramGate(op) => (
                op.out,
                Some(1.0),
                hyper_connection::ngram_gate(op, batch, &rows(op.input), &rows(op.out), &mut caches[index]),
            ),
            Op::Sample(op) => {
                let (rows, positions) = (rows(op.input), batch.positions().collect::<Vec<_>>());
                let inputs: Vec<_> =
                    batch.sample_requests.iter().map(|sample_request| rows[sample_request.row]).collect();
                let answers = batch.sample_requests.iter().zip(Logits::of(op, &inputs)).enumerate().map(
                    |(index, (sample_request, logits))| {
                        let sampled =
                            logits.answer(sample_request, batch.processing(index), positions[sample_request.row]);
                        if let Some(token_slot) = sample_request.token_slot {
                            token_slots[token_slot as usize] = sampled.token;
                        }
                        sampled
                    },
                );
                return Ok(answers.collect());
            }
        };
        for (out, result) in buffers[out.0].iter_mut().zip(results.concat()) {
            *out = add.map_or(result, |scale| *out + scale * result);
        }
        if let Some((buf, results)) = second {
            buffers[buf.0].iter_mut().zip(results.concat()).for_each(|(out, result)| *out = result);
        }
        Ok(Vec::new())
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
        batch.check(&self.program, &self.config)?;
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
