//! What a checkpoint holds, and the memory plan that a worker would make for it. No matrix is read, but to time
//! the disk.

mod classes;
mod speed;
mod stages;

use serde::Serialize;
use spillway_ir::{Device, Error, PAGE_TOKENS, Place, Result, UseKind};
use spillway_kernels::{DeviceSpec, device_query, open_watched};

use crate::memory::placement::{Placed, cacheable};
use crate::startup::model::PlanError;
use crate::{Config, HostMemory, ModelSource};
pub use classes::Tensors;
pub use speed::Estimate;
pub use stages::{Stage, stages};

/// Free bytes to plan for instead of this machine's. A `vram` of 0 is no GPU.
#[derive(Debug, Clone, Copy)]
pub struct Machine {
    pub vram: Option<u64>,
    pub ram: Option<u64>,
}

impl Machine {
    /// Also says why a worker on it would be degraded.
    fn device(self, spec: DeviceSpec, config: &Config) -> Result<(Box<dyn Device>, Option<String>)> {
        let spec = match self.vram {
            Some(bytes @ 1..) => return Ok((device_query::hypothetical_gpu(bytes), None)),
            Some(0) => DeviceSpec::Cpu,
            None => spec,
        };
        open_watched(spec, config.memory.moe_cpu_threads, &config.watch).map(|it| (it.device, it.degraded))
    }

    fn host(self) -> HostMemory {
        self.ram.map_or_else(HostMemory::read, |ram| HostMemory { free: Some(ram), ..Default::default() })
    }
}

/// What is timed for the estimate of decode speed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// There is no estimate.
    Nothing,
    /// For files that hold only headers.
    AllButDisk,
    All,
}

#[derive(Debug, Serialize)]
pub struct Inspection {
    pub architecture: String,
    pub layers: usize,
    pub vocabulary: usize,
    pub max_context: usize,
    /// In a layer that has them.
    pub experts: usize,
    pub experts_per_token: usize,
    pub tied_head: bool,
    pub parameters: u64,
    pub bytes: u64,
    pub tensors: Vec<Tensors>,
    pub plan: Outlook,
    /// For the plan that would serve, if the model is not split.
    pub decode: Option<Estimate>,
    /// The CPU's plan, if `--device auto` would turn to it.
    pub fallback: Option<Outlook>,
    pub warnings: Vec<String>,
}

/// The plan for one device.
#[derive(Debug, Clone, Serialize)]
pub struct Outlook {
    pub device: String,
    pub name: String,
    pub free_device_memory: Option<u64>,
    pub free_host_memory: Option<u64>,
    pub fits: bool,
    /// Why not, and what would help.
    pub refusal: Option<String>,
    #[serde(flatten)]
    pub sizes: Option<Sizes>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Sizes {
    /// `None` on a CPU, or with no experts that it applies to.
    pub strategy: Option<&'static str>,
    pub max_model_len: usize,
    pub kv_tokens: usize,
    pub max_running: usize,
    pub cached_experts: usize,
    pub expert_bytes: ExpertPlaces,
    pub device_bytes: u64,
    pub host_bytes: u64,
    /// Read from the checkpoint while serving.
    pub disk_bytes: u64,
    pub memory_plan: Vec<Line>,
    pub warnings: Vec<String>,
}

/// Bytes of routed experts, each counted in the fastest place that has it.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct ExpertPlaces {
    pub vram: u64,
    pub ram: u64,
    pub disk: u64,
}

impl ExpertPlaces {
    fn of(Placed { plan, program, .. }: &Placed) -> Self {
        let total = program.moes().map(|moe| (moe.experts.len() * moe.experts[0].packed_layout().1) as u64).sum();
        let bytes = |place| {
            let lines = plan.footprint.0.iter().filter(|line| line.place == place);
            let lines = lines.filter(|line| matches!(line.kind, UseKind::Experts | UseKind::ResidentExperts));
            lines.map(|line| line.bytes).sum::<u64>()
        };
        let vram = bytes(Place::Device).min(total);
        let disk = bytes(Place::Disk).min(total - vram);
        Self { vram, ram: total - vram - disk, disk }
    }

    pub fn total(&self) -> u64 {
        self.vram + self.ram + self.disk
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Line {
    pub name: String,
    pub place: String,
    pub bytes: u64,
    pub detail: String,
}

/// Fails if the flags are absurd, or a device that they name cannot be opened.
pub fn inspect(source: &ModelSource, config: &Config, machine: Machine, timing: Timing) -> Result<Inspection> {
    config.memory.check().map_err(Error::Invalid)?;
    let ((device, degraded), host) = (machine.device(config.device, config)?, machine.host());
    let planned = source.plan(&*device, &config.memory, host);
    let estimate = |device: &dyn Device, planned: &std::result::Result<Placed, PlanError>| {
        let placed = planned.as_ref().ok().filter(|_| timing != Timing::Nothing)?;
        Some(speed::estimate(
            device,
            placed,
            &ExpertPlaces::of(placed),
            config.speculation.draft_tokens,
            timing == Timing::All,
        ))
    };
    let mut decode = estimate(&*device, &planned);
    let gives_way = planned.as_ref().is_err_and(|refusal| !refusal.of_flags);
    let fallback = (gives_way && config.device == DeviceSpec::Auto && device.info().memory.is_some()).then(|| {
        let cpu = open_watched(DeviceSpec::Cpu, config.memory.moe_cpu_threads, &config.watch)?.device;
        let planned = source.plan(&*cpu, &config.memory, host);
        decode = estimate(&*cpu, &planned);
        Ok(Outlook::new(&*cpu, host, planned))
    });

    let (model, program) = (&source.model, &source.program);
    let (tensors, moe) = (classes::tensors(program), program.moes().next());
    Ok(Inspection {
        architecture: model.architecture().into(),
        layers: model.layers(),
        vocabulary: model.vocabulary(),
        max_context: model.max_context(),
        experts: moe.map_or(0, |moe| moe.experts.len()),
        experts_per_token: moe.map_or(0, |moe| moe.router.top_k),
        tied_head: classes::is_tied(program),
        parameters: tensors.iter().map(|line| line.parameters).sum(),
        bytes: tensors.iter().map(|line| line.bytes).sum(),
        tensors,
        plan: Outlook::new(&*device, host, planned),
        decode,
        fallback: fallback.transpose()?,
        warnings: degraded.into_iter().chain(source.precision_warning.clone()).collect(),
    })
}

impl Outlook {
    fn new(device: &dyn Device, host: HostMemory, plan: std::result::Result<Placed, PlanError>) -> Self {
        let info = device.info();
        let sizes = plan.as_ref().ok().map(|placed @ Placed { plan, program, .. }| {
            let lines = plan.lines(&info.id, program, false).into_iter();
            let lines = lines.map(|it| Line { name: it.name, place: it.place, bytes: it.bytes, detail: it.detail });
            Sizes {
                strategy: (info.memory.is_some() && cacheable(program).next().is_some())
                    .then(|| plan.backend_config.experts.strategy.name()),
                max_model_len: plan.context,
                kv_tokens: plan.backend_config.pages * PAGE_TOKENS,
                max_running: plan.backend_config.sequences,
                cached_experts: plan.backend_config.experts.cache_slots,
                expert_bytes: ExpertPlaces::of(placed),
                device_bytes: plan.footprint.total(Place::Device),
                host_bytes: plan.footprint.total(Place::Host),
                disk_bytes: plan.footprint.total(Place::Disk),
                memory_plan: lines.collect(),
                warnings: plan.warnings.clone(),
            }
        });
        Self {
            device: info.id,
            name: info.name,
            free_device_memory: info.memory,
            free_host_memory: host.free,
            fits: plan.is_ok(),
            refusal: plan.err().map(|refusal| refusal.error.to_string()),
            sizes,
        }
    }
}
