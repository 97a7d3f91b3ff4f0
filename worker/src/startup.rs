//! From a configuration to a loaded model: read the checkpoint, open a device, plan, select kernels, load, warm up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use spillway_backend::{Backend, Batch, Choices, Device, Error, Op, Pick, Program, Result, Sampling, Sequence, Token};
use spillway_kernels::Opened;
use spillway_models::Model;
use spillway_proto::ModelCard;

use crate::engine::{Compiler, Drafting, Limits, NOT_FINITE_REMEDY};
use crate::plan::homes::Placed;
use crate::plan::host::HostMemory;
use crate::plan::{DEFAULT_MEMORY_RATIO, Plan};
use crate::reads::{bandwidths, reads};
use crate::source::{Refusal, Source};
use crate::status::Status;
use crate::{Config, MemoryConfig};

/// All that it takes to load the model, the first time or after a failure.
pub struct Setup {
    pub device: Box<dyn Device>,
    pub program: Arc<Program>,
    pub choices: Choices,
    pub limits: Limits,
    pub compiler: Compiler,
    /// Why the worker is degraded for as long as it runs.
    pub degraded: Vec<String>,
    pub shares_weights: bool,
}

/// An open device and a checkpoint, of which nothing is loaded yet.
pub struct Opening {
    pub opened: Opened,
    pub source: Source,
    pub card: ModelCard,
}

/// A worker's part of the free memory, where other stages of its group have yet to take theirs.
#[derive(Clone, Copy)]
pub struct Shares {
    pub device: f64,
    pub host: f64,
}

impl Shares {
    /// What to plan with.
    pub fn of(self, device: &dyn Device, mut flags: MemoryConfig, mut host: HostMemory) -> (MemoryConfig, HostMemory) {
        host.free = host.free.map(|free| (free as f64 * self.host) as u64);
        if self.device < 1.0 && device.info().memory.is_some() {
            flags.memory_ratio = Some(flags.memory_ratio.unwrap_or(DEFAULT_MEMORY_RATIO) * self.device);
        }
        (flags, host)
    }
}

pub fn start(config: &Config, status: &Status) -> Result<(Setup, Box<dyn Backend>)> {
    Opening::new(config, status)?.load(config, status, Shares { device: 1.0, host: 1.0 })
}

impl Opening {
    pub fn new(config: &Config, status: &Status) -> Result<Self> {
        status.loading("opening the device", 0, 0);
        let opened = spillway_kernels::open_watched(config.device, config.memory.moe_cpu_threads, &config.watch)?;
        status.loading("reading the checkpoint", 0, 0);
        let (source, card) = Source::read(config).map_err(|error| match error {
            Error::Unavailable { .. } => error,
            _ => Error::unavailable(
                error.to_string(),
                "point --model at a complete checkpoint of a supported architecture",
            ),
        })?;
        source.expect_filled()?;
        if config.takes_requests() {
            status.set_card(&card);
        }
        Ok(Self { opened, source, card })
    }

    pub fn load(self, config: &Config, status: &Status, shares: Shares) -> Result<(Setup, Box<dyn Backend>)> {
        let Self { mut opened, mut source, card } = self;
        let drawable = source.drawable;
        let compiler = Compiler::start(card.tokenizer_json, drawable)
            .map_err(|error| Error::Failed(format!("cannot start the thread that compiles grammars: {error}")))?;
        loop {
            status.edit(|status| (status.device, status.kernels) = (opened.device.info().id, Vec::new()));
            let (flags, host) = shares.of(&*opened.device, config.memory, HostMemory::read());
            let attempt = match source.plan(&*opened.device, &flags, host) {
                Err(Refusal { error, .. }) if source.drop_head(&error) => continue,
                // The GPU would do but for the flags. Serving on the CPU instead would hide that they were refused.
                Err(Refusal { error, of_flags: true }) => return Err(error),
                Err(Refusal { error, .. }) => Err(error),
                Ok(Placed { mut plan, program, .. }) => {
                    plan.warnings.extend(source.coarse.clone());
                    prepare(&*opened.device, &program, &plan, config, status).map(|ready| (plan, program, ready))
                }
            };
            match attempt {
                Ok((Plan { layout, prefill_tokens, context, .. }, program, (choices, fallbacks, backend))) => {
                    let limits = Limits {
                        layout,
                        prefill_tokens,
                        context,
                        vocabulary: source.model.vocabulary(),
                        drawable,
                        recurrent: program.ops.iter().any(Op::is_recurrent),
                        reuses_prefixes: !config.memory.no_prefix_cache,
                        drafting: Drafting {
                            lookup: config.speculation.lookup.unwrap_or(true),
                            head: program.has_draft_head(),
                            depth: config.speculation.draft_tokens,
                        },
                        stages: 1,
                    };
                    let degraded = opened.degraded.into_iter().chain(fallbacks).collect();
                    return Ok((
                        Setup {
                            device: opened.device,
                            program,
                            choices,
                            limits,
                            compiler,
                            degraded,
                            shares_weights: config.shares_weights,
                        },
                        backend,
                    ));
                }
                Err(Error::Unpinnable(why)) if source.stop_pinning(&why) => {}
                Err(Error::Unpinnable(why)) => {
                    return Err(Error::unavailable(
                        why,
                        "pin less with --override-tensor, or let this process lock more memory",
                    ));
                }
                Err(error) => {
                    status.warn(opened.degraded.as_slice());
                    opened = opened.fall_back(error)?;
                }
            }
        }
    }
}

/// Selects kernels and loads. Also returns why the kernels are fallbacks, if they are.
fn prepare(
    device: &dyn Device,
    program: &Arc<Program>,
    plan: &Plan,
    config: &Config,
    status: &Status,
) -> Result<(Choices, Option<String>, Box<dyn Backend>)> {
    let (info, layout) = (device.info(), &plan.layout);
    tracing::info!(
        device = info.id,
        name = info.name,
        context = plan.context,
        requests = layout.sequences,
        step_tokens = layout.step_tokens,
        strategy = layout.experts.strategy.name(),
        cache_slots = layout.experts.cache_slots,
        "planned memory"
    );
    let bandwidths = bandwidths(device, layout.cpu_threads);
    let warnings = [config.watch.warnings(), plan.warnings.clone()].concat();
    status.edit(|status| {
        (status.reads, status.bandwidths) = (Some(reads(program)), Some(bandwidths));
        status.memory_plan = plan.lines(&info.id, program);
        crate::sharing::mark(&mut status.memory_plan, info.memory.is_some(), config.shares_weights);
        status.capacity = config.stage.is_none().then(|| plan.capacity());
        status.warnings.retain(|warning| warnings.contains(warning));
    });
    status.warn(&warnings);

    status.loading("selecting kernels", 0, 0);
    let started = Instant::now();
    let selection = spillway_kernels::select(device, program, layout, &config.disable_kernels)?;
    status.kernels(&selection);
    status.warn(&selection.warnings);
    let choices = selection.choices()?;
    let selecting = started.elapsed();

    let backend = load(device, program, layout, &choices, config.shares_weights, status)?;
    tracing::info!("selected kernels in {selecting:.1?} and loaded in {:.1?}", started.elapsed() - selecting);
    status.warn(&backend.warnings());
    Ok((choices, selection.degraded(), backend))
}

/// Loads the program and proves it with a short prefill and a decode step.
pub fn load(
    device: &dyn Device,
    program: &Arc<Program>,
    layout: &spillway_backend::Layout,
    choices: &Choices,
    shares_weights: bool,
    status: &Status,
) -> Result<Box<dyn Backend>> {
    status.loading("loading weights", 0, 0);
    let shown = AtomicU64::new(0);
    let progress = |done: u64, total: u64| {
        let percent = done * 100 / total.max(1);
        if shown.fetch_max(percent, Ordering::Relaxed) < percent {
            status.loading("loading weights", done, total);
        }
    };
    let mut backend = match shares_weights {
        true => crate::sharing::load(device, program, (layout, choices), status, &progress)?,
        false => device.load(program.clone(), layout, choices, &progress)?,
    };

    status.loading("warming up", 0, 0);
    // A stage's program may lack either end. Any hidden states will do in place of the embedding's.
    let (embeds, draws) = (program.embeds(), program.sampler().is_some());
    let prompt = vec![Token::Id(0); layout.step_tokens.min(8)];
    let next = if draws { Token::Lane(0) } else { Token::Id(0) };
    for (position, tokens) in [(0, prompt.clone()), (prompt.len(), vec![next])] {
        let rows = tokens.len();
        if !embeds {
            backend.write(Model::HIDDEN, &vec![1.0; rows * program.buffers[Model::HIDDEN.0].width])?;
        }
        let sequences = vec![Sequence { rows, position, pages: vec![0], state_from: 0, state_to: 0 }];
        let pick = Pick { row: rows - 1, sampling: Sampling::GREEDY, forced: None, lane: Some(0), top_logprobs: 0 };
        backend.launch(&Batch {
            tokens,
            sequences,
            picks: Vec::from_iter(draws.then_some(pick)),
            ..Batch::default()
        })?;
        let (what, finite) = match backend.collect()?.first() {
            Some(picked) => ("logits", picked.logprob.is_finite()),
            None => ("hidden states", backend.read(Model::HIDDEN, rows)?.iter().all(|value| value.is_finite())),
        };
        if !finite {
            return Err(Error::unavailable(format!("the model's {what} are not finite"), NOT_FINITE_REMEDY));
        }
    }
    Ok(backend)
}
