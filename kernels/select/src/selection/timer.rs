//! Times a kernel by the device's own clock, in the kinds of step that serving is made of.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use spillway_ir::{
    Backend, BackendConfig, Batch, Choices, Device, Error, Noise, Op, PAGE_TOKENS, Program, Result, SampleRequest,
    Sampling, Sequence, Token,
};

use crate::probe::{Ports, RESIDENT};

const CHUNK: usize = 512;
const MAX_SEQUENCES: usize = 8;
/// Two chunks of a prompt, which every request continues on a page of its own.
pub const CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: CHUNK,
    elastic_tokens: 0,
    sequences: MAX_SEQUENCES,
    state_slots: MAX_SEQUENCES,
    pages: 2 * CHUNK / PAGE_TOKENS + MAX_SEQUENCES,
    elastic_pages: 0,
    deterministic: false,
    experts: RESIDENT,
    cpu_threads: Some(1),
};
/// A chunk is shortened to about this many multiplications, so that a slow kernel does not seem to hang.
const MAX_WORK: usize = 1 << 34;
/// A step is repeated at least and at most so often, and no more once it has had this many nanoseconds.
const ROUNDS: (usize, usize) = (3, 15);
const ENOUGH: u64 = 20_000_000;

/// The kinds of step, each with how often it comes in a usual request.
pub const STEPS: [(&str, u64); 3] = [("one token", 256), ("8 streams", 32), ("a prompt", 2)];

/// One kind of step, in nanoseconds.
#[derive(Debug, Clone, Default)]
pub struct Timing {
    pub best: u64,
    pub median: u64,
    /// What it launched.
    pub kernels: Vec<String>,
}

pub type Timings = [Timing; STEPS.len()];

/// What is timed in place of a model's op, or of those that a fusion spans.
pub fn program(run: &[Op]) -> Result<Arc<Program>> {
    let mut ops = run.to_vec();
    ops.iter_mut().try_for_each(|op| op.shrink_for_timing())?;
    Ok(Arc::new(Program::isolate(ops)))
}

pub fn time(device: &dyn Device, program: &Arc<Program>, choices: &Choices) -> Result<Timings> {
    let run = || {
        let backend = &mut *device.load(program.clone(), &CONFIG, choices, &|_, _| ())?;
        // A prime length makes every row different, so that tokens spread over experts.
        let noise = Noise::new(4).vector(65_537, 0.0, 1.0);
        for input in Ports::of(program).inputs {
            let values = noise.iter().copied().cycle().take(CHUNK * program.buffers[input.0].width);
            backend.write(input, &Vec::from_iter(values))?;
        }
        backend.set_profiling(true);
        let [context, prompt, one, several] = batches(program);
        step(backend, &context)?;
        let prompt = timing(backend, &prompt)?;
        Ok([timing(backend, &one)?, timing(backend, &several)?, prompt])
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(Error::Failed("it panicked".into())))
}

/// Two chunks of a prompt, and then a decode step of one request and of several. Each can be run again and again.
pub fn batches(program: &Program) -> [Batch; 4] {
    let weights: usize = program.ops.iter().flat_map(Op::dense_matrices).map(|matrix| matrix.rows * matrix.cols).sum();
    let chunk = (MAX_WORK / weights.max(1)).clamp(CHUNK / 4, CHUNK).next_multiple_of(PAGE_TOKENS);
    let shared = (2 * chunk / PAGE_TOKENS) as u32;
    let batch = |requests: usize, position, rows: usize| {
        let sequences = (0..requests as u32).map(|request| {
            let pages = (0..shared).chain([shared + request]).collect();
            Sequence { rows, position, pages, state_from: request, state_to: request, ..Sequence::default() }
        });
        let sample_request =
            |row| SampleRequest { row, sampling: Sampling::GREEDY, forced: None, token_slot: None, top_logprobs: 0 };
        let sample_requests =
            (1..=requests).filter(|_| program.sampler().is_some()).map(|request| sample_request(request * rows - 1));
        let tokens = vec![Token::Id(0); requests * rows];
        Batch { tokens, sequences: sequences.collect(), sample_requests: sample_requests.collect(), ..Batch::default() }
    };
    [batch(1, 0, chunk), batch(1, chunk, chunk), batch(1, 2 * chunk, 1), batch(MAX_SEQUENCES, 2 * chunk, 1)]
}

fn step(backend: &mut dyn Backend, batch: &Batch) -> Result<u64> {
    backend.launch(batch)?;
    backend.collect()?;
    Ok(backend.kernel_times().iter().map(|kernel| kernel.nanoseconds).sum())
}

fn timing(backend: &mut dyn Backend, batch: &Batch) -> Result<Timing> {
    let mut times = Vec::new();
    while times.len() < ROUNDS.0 || times.len() < ROUNDS.1 && times.iter().sum::<u64>() < ENOUGH {
        times.push(step(backend, batch)?);
    }
    times.sort_unstable();
    let kernels = backend.kernel_times().into_iter().map(|kernel| kernel.name).collect();
    Ok(Timing { best: times[0], median: times[times.len() / 2], kernels })
}
