//! Takes a device through a worker's start, short of loading the model, and notes all that it finds.

use serde::Serialize;
use spillway_ir::{BackendConfig, Error, ExpertSettings, Result, Strategy};
use spillway_kernels::{DeviceSpec, Tuning, device_query, open_watched, select_with};

use crate::{Config, HostMemory, ModelSource};

/// What is pinned for a trial without `--pin-limit`. It takes a second or two.
const TRIAL_PIN: u64 = 4 << 30;

/// Figures are bytes, or bytes a second.
#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub device: String,
    pub name: Option<String>,
    /// `ok`, `degraded` or `unavailable`, as a worker would be.
    pub status: &'static str,
    pub reason: Option<String>,
    #[serde(serialize_with = "as_map")]
    pub details: device_query::Facts,
    pub free_memory: Option<u64>,
    /// How much a trial pinned. With no refusal, more may be possible.
    pub pinnable_memory: Option<u64>,
    pub pin_refusal: Option<String>,
    pub memory_bandwidth: Option<f64>,
    pub bus_bandwidth: Option<f64>,
    pub kernels: Vec<Kernel>,
}

#[derive(Debug, Serialize)]
pub struct Kernel {
    pub op: &'static str,
    pub format: String,
    pub chosen: Option<String>,
    pub rejected: Vec<Rejected>,
}

#[derive(Debug, Serialize)]
pub struct Rejected {
    pub name: String,
    pub reason: String,
}

/// Serializes facts as an object, in their order.
pub fn as_map<S: serde::Serializer>(
    facts: &device_query::Facts,
    serializer: S,
) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map(facts.iter().map(|(name, value)| (name, value)))
}

/// Examines a device with the configuration's flags, on a model's kernels or else on those of a made-up one.
pub fn examine(spec: DeviceSpec, config: &Config, source: Option<&ModelSource>) -> Findings {
    examine_with(spec, config, source, &Tuning::default())
}

/// The same, with a say in whether remembered timings are trusted.
pub fn examine_with(spec: DeviceSpec, config: &Config, source: Option<&ModelSource>, tuning: &Tuning) -> Findings {
    let mut findings = Findings { device: spec.to_string(), ..Findings::default() };
    (findings.status, findings.reason) = match findings.fill(spec, config, source, tuning) {
        Ok(None) => ("ok", None),
        Ok(degraded) => ("degraded", degraded),
        Err(error) => ("unavailable", Some(error.to_string())),
    };
    findings
}

impl Findings {
    pub fn serves(&self) -> bool {
        self.status != "unavailable"
    }

    /// Returns why a worker would be degraded.
    fn fill(
        &mut self,
        spec: DeviceSpec,
        config: &Config,
        source: Option<&ModelSource>,
        tuning: &Tuning,
    ) -> Result<Option<String>> {
        let (flags, host) = (&config.memory, HostMemory::read());
        flags.check().map_err(Error::Invalid)?;
        let opened = open_watched(spec, flags.moe_cpu_threads, &config.watch)?;
        let (device, info) = (&*opened.device, opened.device.info());
        let spec = info.id.parse().map_err(Error::Invalid)?;
        (self.device, self.name, self.free_memory) = (info.id, Some(info.name), info.memory);
        if let Some(bandwidths) = device.bandwidths() {
            (self.memory_bandwidth, self.bus_bandwidth) = (Some(bandwidths.memory), bandwidths.pcie);
        }
        let pin = flags.pin_limit.unwrap_or(TRIAL_PIN).min(host.free.map_or(TRIAL_PIN, |free| free / 2));
        let (details, pinning) = device_query::details(spec, pin, &config.watch)?;
        self.details = details;
        (self.pinnable_memory, self.pin_refusal) = pinning.map_or((None, None), |(bytes, why)| (Some(bytes), why));

        // The kernels of a model that does not fit can still be tried.
        let plan = source.map(|source| source.plan(device, flags, host).map_err(|refusal| refusal.error)).transpose();
        let backend_config =
            plan.iter().flatten().next().map_or_else(|| placeholder_config(config), |it| it.plan.backend_config);
        let program = plan.iter().flatten().map(|it| &it.program).chain(source.map(|source| &source.program)).next();
        let program = program.cloned().unwrap_or_else(|| device_query::sample_program().into());
        let selection = select_with(device, &program, &backend_config, &config.disable_kernels, tuning)?;
        let kernels = selection.kernels.iter().cloned().map(|kernel| Kernel {
            op: kernel.key.op,
            format: kernel.key.format,
            chosen: kernel.chosen,
            rejected: kernel
                .rejected
                .into_iter()
                .map(|it| Rejected { name: it.name, reason: it.reason.to_string() })
                .collect(),
        });
        self.kernels = kernels.collect();
        plan.and(selection.choices())?;
        Ok(opened.degraded.into_iter().chain(selection.degraded()).reduce(|first, second| format!("{first}; {second}")))
    }
}

/// Selection heeds only where experts are placed, and the threads.
fn placeholder_config(config: &Config) -> BackendConfig {
    let strategy = config.memory.moe_strategy.unwrap_or(Strategy::Hybrid);
    let cache_slots = if crate::memory::caches(strategy) { usize::MAX } else { 0 };
    let experts = ExpertSettings { strategy, cache_slots, pin_limit: config.memory.pin_limit, ram_bytes: 0 };
    let cpu_threads = config.memory.moe_cpu_threads;
    BackendConfig {
        max_num_batched_tokens: 1,
        elastic_tokens: 0,
        sequences: 1,
        state_slots: 1,
        pages: 1,
        elastic_pages: 0,
        deterministic: false,
        experts,
        cpu_threads,
    }
}
