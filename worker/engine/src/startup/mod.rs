//! From a configuration to a loaded model: read the checkpoint, open a device, plan, select kernels, load, warm up.

pub mod model;
pub mod retry;
pub mod roofline;
pub mod sanity_check;
pub mod tiers;
mod vision;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use spillway_ir::{
    Backend, Batch, Choices, Device, Error, Op, Program, Result, SampleRequest, Sampling, Sequence, Token,
};
use spillway_kernels::Opened;
use spillway_models::Model;
use spillway_proto::ModelMetadata;
use spillway_shm::Origin;

use self::model::{ModelSource, PlanError};
use self::retry::{Failure, Retry};
use self::roofline::{bandwidths, reads};
use crate::engine::{Limits, NOT_FINITE_REMEDY};
use crate::kv_cache::PrefixTiers;
use crate::logits::GrammarCompiler;
use crate::memory::host::HostMemory;
use crate::memory::placement::Placed;
use crate::memory::{DEFAULT_MEMORY_RATIO, Plan};
use crate::spec_decode::DraftConfig;
use crate::status::Status;
use crate::weights::{MappedFiles, WeightFiles};
use crate::{Config, MemoryConfig};

/// How often a start reads a checkpoint that was written a moment before.
const MAX_READS: usize = 3;

type Loaded = std::result::Result<(Setup, Box<dyn Backend>), Failure>;

/// All that it takes to load the model, the first time or after a failure.
pub struct Setup {
    pub device: Box<dyn Device>,
    pub program: Arc<Program>,
    pub choices: Choices,
    pub limits: Limits,
    /// Bytes of host memory for evicted prefixes.
    pub prefix_cache_ram: u64,
    pub compiler: GrammarCompiler,
    /// Why the worker is degraded for as long as it runs.
    pub degraded: Vec<String>,
    /// The memory plan, if its weights in host memory are shared with other workers.
    pub shared_plan: Option<Plan>,
    pub files: Arc<WeightFiles>,
    pub mapped: MappedFiles,
    /// Names the tensors that are below their precision floor, until the model has passed its sanity check.
    pub precision_warning: Option<String>,
}

/// An open device and a checkpoint, of which nothing is loaded yet.
pub struct OpenedModel {
    pub opened: Opened,
    pub source: ModelSource,
    pub metadata: ModelMetadata,
    pub files: Arc<WeightFiles>,
}

/// A worker's part of the free memory, where other stages of its group have yet to take theirs.
#[derive(Clone, Copy)]
pub struct MemoryShares {
    pub device: f64,
    pub host: f64,
}

impl MemoryShares {
    /// What to plan with.
    pub fn of(self, device: &dyn Device, mut flags: MemoryConfig, mut host: HostMemory) -> (MemoryConfig, HostMemory) {
        [host.free, host.commit_left] =
            [host.free, host.commit_left].map(|bytes| bytes.map(|bytes| (bytes as f64 * self.host) as u64));
        if self.device < 1.0 && device.info().memory.is_some() {
            flags.memory_ratio = Some(flags.memory_ratio.unwrap_or(DEFAULT_MEMORY_RATIO) * self.device);
        }
        (flags, host)
    }
}

pub fn start(config: &Config, status: &Status) -> Loaded {
    let (mut setup, mut backend) =
        OpenedModel::new(config, status)?.load(config, status, MemoryShares { device: 1.0, host: 1.0 })?;
    if let Some(precision_warning) = setup.precision_warning.take() {
        sanity_check::run(&mut *backend, &setup.limits, &precision_warning, &setup.files, status)?;
    }
    Ok((setup, backend))
}

/// Reads the checkpoint at a time when nothing has just written it, so that any later write shows in its timestamps.
fn read(config: &Config) -> Result<(ModelSource, ModelMetadata, Arc<WeightFiles>)> {
    let mut reads = 1;
    loop {
        let began = SystemTime::now();
        let (source, metadata) = ModelSource::read(config).map_err(|error| match error {
            Error::Unavailable { .. } => error,
            _ => Error::unavailable(
                error.to_string(),
                "point --model at a complete checkpoint of a supported architecture",
            ),
        })?;
        let files = WeightFiles::open(&source.contents)?;
        let Some((path, wait)) = files.unsettled(began) else { return Ok((source, metadata, files)) };
        if reads == MAX_READS {
            let reason = format!("{}: the file is still being written", path.display());
            return Err(Error::unavailable(reason, "wait for its copy or download to end"));
        }
        std::thread::sleep(wait);
        reads += 1;
    }
}

impl OpenedModel {
    pub fn new(config: &Config, status: &Status) -> Result<Self> {
        status.loading("opening the device", 0, 0);
        config.watch.readmit_devices();
        config.prefix_cache_dir.iter().try_for_each(PrefixTiers::check_folder)?;
        let opened = spillway_kernels::open_watched(config.device, config.memory.moe_cpu_threads, &config.watch)?;
        status.loading("reading the checkpoint", 0, 0);
        let (source, metadata, files) = read(config)?;
        source.expect_filled()?;
        Ok(Self { opened, source, metadata, files })
    }

    pub fn load(self, config: &Config, status: &Status, shares: MemoryShares) -> Loaded {
        let Self { mut opened, mut source, mut metadata, files } = self;
        if config.shares_weights {
            source.shared_as = Some(files.digest_with_head(status)?.into());
        }
        let unpadded_vocab = source.unpadded_vocab;
        let compiler = GrammarCompiler::start(metadata.tokenizer_json.clone(), unpadded_vocab)
            .map_err(|error| Error::Failed(format!("cannot start the thread that compiles grammars: {error}")))?;
        loop {
            status.edit(|status| (status.device, status.kernels) = (opened.device.info().id, Vec::new()));
            let (flags, host) = shares.of(&*opened.device, config.memory, HostMemory::read());
            let attempt = match source.plan(&*opened.device, &flags, host) {
                Err(PlanError { error, .. }) if source.drop_head(&error) => continue,
                Err(PlanError { error, .. }) if source.drop_tower(&error, config) => continue,
                // The GPU would do but for the flags. Serving on the CPU instead would hide that they were refused.
                Err(PlanError { error, of_flags: true }) => return Err(error.into()),
                Err(PlanError { error, .. }) => Err(error.into()),
                Ok(Placed { mut plan, program, .. }) => {
                    plan.warnings.extend(source.precision_warning.clone());
                    prepare(&*opened.device, &program, &plan, &files, config, status)
                        .map(|ready| (plan, program, ready))
                }
            };
            // Whatever changed bytes have caused is not the device's fault.
            files.verify().map_err(|error| Failure::reload(error, status))?;
            match attempt {
                Ok((plan, program, Prepared { choices, fallbacks, backend })) => {
                    let Plan { backend_config, prefill_tokens, context, .. } = plan;
                    let limits = Limits {
                        backend_config,
                        prefill_tokens,
                        context,
                        vocabulary: source.model.vocabulary(),
                        unpadded_vocab,
                        recurrent: program.ops.iter().any(Op::is_recurrent),
                        windows: program.windows(),
                        reuses_prefixes: !config.memory.no_prefix_cache,
                        drafting: DraftConfig {
                            lookup: config.speculation.lookup.unwrap_or(true),
                            head: program.has_draft_head(),
                            depth: config.speculation.draft_tokens,
                        },
                        vision: source.vision.clone().filter(|_| program.tower().is_some()),
                        stages: 1,
                    };
                    let degraded = opened.degraded.into_iter().chain(fallbacks).collect();
                    if config.takes_requests() {
                        metadata.weights_digest = files.digest(status)?.to_string();
                        metadata.image_preprocessor.retain(|_| limits.vision.is_some());
                        status.set_metadata(&metadata);
                    }
                    return Ok((
                        Setup {
                            mapped: MappedFiles::of(&program, &files),
                            files,
                            precision_warning: source.trunk_precision_warning,
                            device: opened.device,
                            program,
                            choices,
                            limits,
                            prefix_cache_ram: plan.prefix_cache_ram,
                            compiler,
                            degraded,
                            shared_plan: config.shares_weights.then_some(plan),
                        },
                        backend,
                    ));
                }
                Err(Failure { error: Error::Unpinnable(why), .. }) if source.stop_pinning(&why) => {}
                Err(Failure { error: error @ Error::Unpinnable(_), .. }) if source.drop_tower(&error, config) => {}
                Err(Failure { error: Error::Unpinnable(why), .. }) => {
                    let remedy = "pin less with --override-tensor, or let this process lock more memory";
                    return Err(Error::unavailable(why, remedy).into());
                }
                Err(Failure { error, retry }) => {
                    status.warn(opened.degraded.as_slice());
                    opened = opened.fall_back(error).map_err(|error| Failure { error, retry })?;
                }
            }
        }
    }
}

struct Prepared {
    choices: Choices,
    /// Why the kernels are fallbacks, if they are.
    fallbacks: Option<String>,
    backend: Box<dyn Backend>,
}

/// Selects kernels and loads.
fn prepare(
    device: &dyn Device,
    program: &Arc<Program>,
    plan: &Plan,
    files: &WeightFiles,
    config: &Config,
    status: &Status,
) -> std::result::Result<Prepared, Failure> {
    let (info, backend_config) = (device.info(), &plan.backend_config);
    if !status.is_retrying() {
        tracing::info!(
            device = info.id,
            name = info.name,
            context = plan.context,
            requests = backend_config.sequences,
            max_num_batched_tokens = backend_config.max_num_batched_tokens,
            strategy = backend_config.experts.strategy.name(),
            cache_slots = backend_config.experts.cache_slots,
            "planned memory"
        );
    }
    let bandwidths = bandwidths(device, backend_config.cpu_threads);
    let warnings = [config.watch.warnings(), plan.warnings.clone()].concat();
    status.edit(|status| {
        (status.reads, status.bandwidths) = (Some(reads(program)), Some(bandwidths));
        status.memory_plan = plan.lines(&info.id, program, config.shares_weights);
        status.capacity = config.stage.is_none().then(|| plan.capacity());
        status.warnings.retain(|warning| warnings.contains(warning));
    });
    status.warn(&warnings);

    status.loading("selecting kernels", 0, 0);
    let started = Instant::now();
    let selection = spillway_kernels::select(device, program, backend_config, &config.disable_kernels)?;
    status.kernels(&selection);
    status.warn(&selection.warnings);
    let choices = selection.choices()?;
    let selecting = started.elapsed();

    let backend =
        load(device, program, backend_config, &choices, files, config.shares_weights.then_some(plan), status)?;
    tracing::info!("selected kernels in {selecting:.1?} and loaded in {:.1?}", started.elapsed() - selecting);
    if config.memory.ram_limit.is_some() {
        files.drop_from_file_cache();
    }
    status.warn(&backend.warnings());
    Ok(Prepared { choices, fallbacks: selection.degraded(), backend })
}

/// Loads the program and proves it with a short prefill and a decode step.
pub fn load(
    device: &dyn Device,
    program: &Arc<Program>,
    backend_config: &spillway_ir::BackendConfig,
    choices: &Choices,
    files: &WeightFiles,
    shared_plan: Option<&Plan>,
    status: &Status,
) -> std::result::Result<Box<dyn Backend>, Failure> {
    // Hashing comes first, so that it leaves the files in the page cache for the load.
    let origin = Origin { digest: files.digest_with_head(status)?.into(), verify: &|| files.verify() };
    status.loading("loading weights", 0, 0);
    let progress = status.progress("loading weights");
    let mut backend = match shared_plan {
        Some(plan) => crate::memory::sharing::load(device, program, plan, choices, origin, status, &progress)?,
        None => device.load(program.clone(), backend_config, choices, &progress)?,
    };

    status.loading("warming up", 0, 0);
    // A stage's program may lack either end. Any hidden states will do in place of the embedding's.
    let (embeds, samples) = (program.embeds(), program.sampler().is_some());
    let prompt = vec![Token::Id(0); backend_config.max_num_batched_tokens.min(8)];
    let next = if samples { Token::Slot(0) } else { Token::Id(0) };
    for (position, tokens) in [(0, prompt.clone()), (prompt.len(), vec![next])] {
        let rows = tokens.len();
        if !embeds {
            backend.write(Model::HIDDEN, &vec![1.0; rows * program.buffers[Model::HIDDEN.0].width])?;
        }
        let sequences = vec![Sequence { rows, position, pages: vec![0], ..Sequence::default() }];
        let sample_request = SampleRequest {
            row: rows - 1,
            sampling: Sampling::GREEDY,
            forced: None,
            token_slot: Some(0),
            top_logprobs: 0,
        };
        backend.launch(&Batch {
            tokens,
            sequences,
            sample_requests: Vec::from_iter(samples.then_some(sample_request)),
            ..Batch::default()
        })?;
        let (what, finite) = match backend.collect()?.first() {
            Some(sampled) => ("logits", sampled.logprob.is_finite()),
            None => ("hidden states", backend.read(Model::HIDDEN, rows)?.iter().all(|value| value.is_finite())),
        };
        if !finite {
            let error = Error::unavailable(format!("the model's {what} are not finite"), NOT_FINITE_REMEDY);
            return Err(Failure { error, retry: Retry::OnceReplaced(files.snapshot()) });
        }
    }
    Ok(backend)
}
