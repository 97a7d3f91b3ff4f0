//! A loaded program: its memory, and the loop over its ops.

use std::collections::VecDeque;
use std::time::Instant;

use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, Choices, Error, KernelTime, Op, Program, Progress, Result, SampledToken, ensure,
};

use crate::memory::Zeroed;
use crate::ops::delta::DeltaState;
use crate::ops::kv::KvCache;
use crate::ops::ngram::History;
use crate::ops::{self, Step, attention, delta, dense, hyper_connection, moe, ngram, sample, token_shift};
use crate::pool::Pool;
use crate::simd::Isa;
use crate::weights;

pub fn scratch_len(program: &Program, config: &BackendConfig, threads: usize) -> usize {
    program.ops.iter().map(|op| ops::scratch_len(op, config, threads)).max().unwrap_or(0)
}

pub struct CpuBackend {
    program: Program,
    config: BackendConfig,
    pool: Pool,
    /// One for each op.
    kernels: Vec<Isa>,
    buffers: Vec<Zeroed<f32>>,
    scratch: Zeroed<f32>,
    /// One for each op of their kind, in order.
    caches: Vec<KvCache>,
    states: Vec<DeltaState>,
    histories: Vec<History>,
    shift_state: Zeroed<f32>,
    token_slots: Vec<u32>,
    /// Steps run within `launch`, and their answers wait here.
    finished: VecDeque<Finished>,
    /// Each op's kernel.
    names: Vec<String>,
    profiling: bool,
    /// Those of the step last collected.
    nanoseconds: Vec<u64>,
}

pub struct Finished {
    pub answers: Vec<SampledToken>,
    /// One for each op, while profiling.
    nanoseconds: Vec<u64>,
}

impl CpuBackend {
    /// The ops must be those of a checked program.
    pub fn load(
        program: &Program,
        config: &BackendConfig,
        choices: &Choices,
        threads: usize,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let kernels = program.ops.iter().map(|op| Isa::named(choices.variant(op))).collect::<Result<_>>()?;
        let mut pool = Pool::new(threads)?;
        let buffers = program
            .buffers
            .iter()
            .map(|buffer| Zeroed::new(buffer.width.saturating_mul(config.max_num_batched_tokens)));
        let buffers = buffers.collect::<Result<_>>()?;
        let scratch = Zeroed::new(scratch_len(program, config, threads))?;
        let (mut caches, mut states, mut histories) = (Vec::new(), Vec::new(), Vec::new());
        for op in &program.ops {
            match op {
                Op::Attention(op) => caches.push(KvCache::new(op, config.pages)?),
                Op::GatedDelta(op) => states.push(DeltaState::new(op, config.state_slots)?),
                _ => histories.extend(History::new(op, config.state_slots)?),
            }
        }
        let program = weights::load(program, &mut pool, progress)?;
        let name = |op: &Op| {
            let key = op.key();
            format!("cpu.{}.{}.{}", key.op, key.format, choices.variant(op))
        };
        Ok(Self {
            shift_state: Zeroed::new(program.token_shift_width().saturating_mul(config.state_slots))?,
            names: program.ops.iter().map(name).collect(),
            program,
            config: *config,
            pool,
            kernels,
            buffers,
            scratch,
            caches,
            states,
            histories,
            token_slots: vec![0; config.sequences],
            finished: VecDeque::new(),
            profiling: false,
            nanoseconds: Vec::new(),
        })
    }

    pub fn buffer(&mut self, buf: Buf) -> &mut [f32] {
        &mut self.buffers[buf.0]
    }

    /// Runs a checked batch through the ops of its step, or through `only` one.
    pub fn run(&mut self, batch: &Batch, only: Option<usize>) -> Result<Finished> {
        let (mut caches, mut states) = (self.caches.iter_mut(), self.states.iter_mut());
        let mut histories = self.histories.iter_mut();
        let mut history = || histories.next().expect("each n-gram op has a history");
        let mut rows = Rows { program: &self.program, buffers: &mut self.buffers, count: batch.tokens.len() };
        let (mut answers, mut nanoseconds) = (Vec::new(), Vec::new());
        let mut clock = self.profiling.then(Instant::now);
        for (index, (op, &isa)) in self.program.ops.iter().zip(&self.kernels).enumerate() {
            let step = Step { pool: &mut self.pool, isa, batch, scratch: &mut self.scratch };
            let runs = only.map_or(self.program.role(index).runs(batch.drafting), |only| only == index);
            match op {
                Op::Attention(_) if !runs => _ = caches.next(),
                Op::GatedDelta(_) if !runs => _ = states.next(),
                Op::Ngram(_) | Op::NgramGate(_) if !runs => _ = history(),
                _ if !runs => {}
                Op::Embed(op) => dense::embed(op, step, &self.token_slots, rows.of(op.out))?,
                Op::Norm(op) => rows.map(op.input, op.out, |input, out| dense::norm(op, step, input, out)),
                Op::Linear(op) => rows.map(op.input, op.out, |input, out| dense::linear(op, step, input, out)),
                Op::Ffn(op) => rows.map(op.input, op.out, |input, out| dense::ffn(op, step, input, out)),
                Op::Moe(op) => rows.map(op.input, op.out, |input, out| moe::moe(op, step, input, out))?,
                Op::Attention(op) => {
                    let cache = caches.next().expect("each attention op has a cache");
                    rows.map(op.input, op.out, |input, out| attention::attention(op, step, cache, input, out));
                }
                Op::GatedDelta(op) => {
                    let state = states.next().expect("each gated-delta op has a state");
                    rows.map(op.input, op.out, |input, out| delta::gated_delta(op, step, state, input, out));
                }
                Op::TokenShift(op) => {
                    let (slots, stride) = (&mut self.shift_state, self.program.token_shift_width());
                    rows.map(op.input, op.out, |input, out| {
                        token_shift::token_shift(op, batch, slots, stride, input, out)
                    });
                }
                Op::HyperPost(op) => {
                    let gates = op.gates.map(|gates| rows.of(gates).to_vec());
                    rows.map(op.input, op.out, |input, out| {
                        hyper_connection::hyper_post(op, step, input, gates.as_deref(), out)
                    });
                    rows.of(op.input).fill(0.0);
                }
                Op::HyperPre(op) => {
                    let gates =
                        rows.map(op.input, op.out, |input, out| hyper_connection::hyper_pre(op, step, input, out));
                    if let Some((_, buf)) = op.gates {
                        rows.of(buf).copy_from_slice(&gates);
                    }
                }
                Op::HyperLinear(op) => {
                    rows.map(op.input, op.out, |input, out| hyper_connection::hyper_linear(op, step, input, out))
                }
                Op::Ngram(op) => ngram::ngram(op, step, history(), &self.token_slots, rows.of(op.out))?,
                Op::NgramGate(op) => {
                    rows.map(op.input, op.out, |input, out| ngram::ngram_gate(op, step, history(), input, out));
                }
                Op::Sample(op) => answers = sample::sample(op, step, rows.of(op.input)),
            }
            if let Some(clock) = &mut clock {
                let start = std::mem::replace(clock, Instant::now());
                nanoseconds.push((*clock - start).as_nanos() as u64);
            }
        }
        for (sample_request, answer) in batch.sample_requests.iter().zip(&answers) {
            if let Some(token_slot) = sample_request.token_slot {
                self.token_slots[token_slot as usize] = answer.token;
            }
        }
        Ok(Finished { answers, nanoseconds })
    }

    /// A buffer's width and values, while no step is in flight.
    fn idle_buffer(&mut self, buf: Buf) -> Result<(usize, &mut [f32])> {
        ensure!(self.finished.is_empty(), "buffers are out of reach while a step is in flight");
        ensure!(buf.0 < self.buffers.len(), "there is no buffer {}", buf.0);
        Ok((self.program.buffers[buf.0].width, &mut self.buffers[buf.0]))
    }
}

/// The rows of the buffers that a batch uses.
struct Rows<'a> {
    program: &'a Program,
    buffers: &'a mut [Zeroed<f32>],
    count: usize,
}

impl Rows<'_> {
    fn len(&self, buf: Buf) -> usize {
        self.count * self.program.buffers[buf.0].width
    }

    fn of(&mut self, buf: Buf) -> &mut [f32] {
        let len = self.len(buf);
        &mut self.buffers[buf.0][..len]
    }

    fn map<T>(&mut self, input: Buf, out: Buf, kernel: impl FnOnce(&[f32], &mut [f32]) -> T) -> T {
        let (input_len, out_len) = (self.len(input), self.len(out));
        let [input, out] = self.buffers.get_disjoint_mut([input.0, out.0]).expect("an op's buffers differ");
        kernel(&input[..input_len], &mut out[..out_len])
    }
}

impl Backend for CpuBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.finished.len() < 2, "two steps are already in flight");
        batch.check(&self.program, &self.config)?;
        let step = self.run(batch, None)?;
        self.finished.push_back(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        let step = self.finished.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))?;
        self.nanoseconds = step.nanoseconds;
        Ok(step.answers)
    }

    fn set_profiling(&mut self, on: bool) {
        self.profiling = on;
        self.nanoseconds.clear();
    }

    fn kernel_times(&self) -> Vec<KernelTime> {
        let times = self.names.iter().zip(&self.nanoseconds);
        times.map(|(name, &nanoseconds)| KernelTime { name: name.clone(), nanoseconds }).collect()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        let (width, buffer) = self.idle_buffer(buf)?;
        let fits = values.len() <= buffer.len() && values.len().is_multiple_of(width);
        ensure!(fits, "{} values are not whole rows within buffer {}", values.len(), buf.0);
        buffer[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        ensure!(
            rows <= self.config.max_num_batched_tokens,
            "a buffer has {} rows, not {rows}",
            self.config.max_num_batched_tokens
        );
        let (width, buffer) = self.idle_buffer(buf)?;
        Ok(buffer[..rows * width].to_vec())
    }
}
