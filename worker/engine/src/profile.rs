//! Runs requests through the step loop with no scheduler, and times every kernel.

use std::collections::BTreeMap;

use spillway_ir::{Backend, Error, KernelTime, PAGE_TOKENS, Result, ensure};
use spillway_proto::{Admit, Change, FinishReason, Phase, Request, Sampling, change::Kind};

use crate::Config;
use crate::engine::Engine;
use crate::startup::{self, Setup};
use crate::status::Status;

/// A model, loaded as a worker would load it.
pub struct Profiler {
    // Fields are dropped in order, and the device outlives what it has loaded.
    backend: Box<dyn Backend>,
    setup: Setup,
}

/// The mean of a run's prefill steps, or of its decode steps.
#[derive(Debug)]
pub struct MeanStep {
    pub steps: u64,
    pub tokens: f64,
    /// Costliest first.
    pub kernels: Vec<KernelCost>,
}

/// All the launches of one kernel in a [`MeanStep`].
#[derive(Debug)]
pub struct KernelCost {
    pub name: String,
    pub launches: f64,
    pub microseconds: f64,
}

impl Profiler {
    /// Ignores the configuration's scheduler and id.
    pub fn load(config: &Config) -> Result<Self> {
        config.memory.check().map_err(Error::Invalid)?;
        let status = Status::new(String::new(), config.device.to_string());
        let (setup, mut backend) = startup::start(config, &status).map_err(|failure| failure.error)?;
        setup.degraded.iter().for_each(|reason| tracing::warn!("degraded: {reason}"));
        backend.set_profiling(true);
        Ok(Self { backend, setup })
    }

    pub fn device(&self) -> String {
        self.setup.device.info().id
    }

    pub fn context(&self) -> u32 {
        self.setup.limits.context as u32
    }

    pub fn max_running(&self) -> u32 {
        self.setup.limits.backend_config.sequences as u32
    }

    pub fn vocabulary(&self) -> u32 {
        self.setup.limits.vocabulary as u32
    }

    /// Generates `output` tokens for all the prompts at once. Returns the mean prefill step and the mean decode step,
    /// where there were any.
    pub fn run(&mut self, prompts: Vec<Vec<u32>>, output: u32) -> Result<[Option<MeanStep>; 2]> {
        let (limits, device) = (self.setup.limits.clone(), self.device());
        let (most, room) = (limits.backend_config.sequences, limits.backend_config.pages * PAGE_TOKENS);
        ensure!(
            prompts.len() <= most,
            "there are more requests than the {most} that can run at once; raise --max-running-requests"
        );
        let length =
            |prompt: &Vec<u32>| (prompt.len() + output as usize).saturating_sub(1).next_multiple_of(PAGE_TOKENS);
        let needed: usize = prompts.iter().map(length).sum();
        ensure!(needed <= room, "it needs a KV cache of {needed} tokens, but there are {room}; raise --num-tokens");

        let mut engine = Engine::new(&mut *self.backend, limits);
        for (id, prompt) in (1..).zip(prompts) {
            let sampling = Some(Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, seed: id, min_p: 0.0 });
            let request = Some(Request { prompt, sampling, max_tokens: output, ..Default::default() });
            let admit = Admit { request_id: id, attempt: 1, rank: id, request };
            engine.apply(Change { number: id, kind: Some(Kind::Admit(admit)) });
        }
        let mut totals = [Totals::default(), Totals::default()];
        loop {
            let report = engine.step()?;
            let mut endings = report.updates.into_iter().filter_map(|update| update.finish);
            if let Some(finish) = endings.find(|finish| finish.reason() != FinishReason::Length) {
                return Err(Error::Failed(format!("a request ended early: {}", finish.message)));
            }
            let (work, times) = (report.work.unwrap_or_default(), engine.kernel_times());
            ensure!(!times.is_empty(), "{device} cannot time its kernels");
            for (totals, phase) in totals.iter_mut().zip([work.prefill, work.decode]) {
                totals.observe(phase.unwrap_or_default(), &times);
            }
            if engine.is_idle() {
                return Ok(totals.map(Totals::mean));
            }
        }
    }
}

#[derive(Default)]
struct Totals {
    phase: Phase,
    /// Launches and nanoseconds.
    kernels: BTreeMap<String, (u64, u64)>,
}

impl Totals {
    /// Adds the last step's times, if it was of this phase.
    fn observe(&mut self, phase: Phase, times: &[KernelTime]) {
        if std::mem::replace(&mut self.phase, phase).steps < phase.steps {
            for time in times {
                let (launches, nanoseconds) = self.kernels.entry(time.name.clone()).or_default();
                *launches += 1;
                *nanoseconds += time.nanoseconds;
            }
        }
    }

    fn mean(self) -> Option<MeanStep> {
        let Phase { steps, tokens, .. } = self.phase;
        let mean = |total: u64| total as f64 / steps as f64;
        let cost = |(name, (launches, nanoseconds))| KernelCost {
            name,
            launches: mean(launches),
            microseconds: mean(nanoseconds) / 1e3,
        };
        let mut kernels: Vec<_> = self.kernels.into_iter().map(cost).collect();
        kernels.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
        (steps > 0).then(|| MeanStep { steps, tokens: mean(tokens), kernels })
    }
}
