//! A device that tells a [`Watchdog`] of every call, and refuses the kernels that its history bans.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use spillway_ir::{
    Backend, BackendConfig, Bandwidths, Batch, Buf, CacheBlock, CachePool, Candidate, Choices, Device, DeviceInfo,
    Error, FUSED, Footprint, Fusion, KernelTime, Op, Program, Progress, Result, SampledToken, Stats, Tile,
};

use super::Watchdog;
use super::history::{Stage, Work};
use super::inject::Flaw;
use crate::DeviceSpec;
use crate::selection::{by_fusion, by_kernel, kernel_name};

/// A step of a whole model gets the watchdog's timeout for each of this many tokens.
const CPU_TOKENS: usize = 32;
const GPU_TOKENS: usize = 4096;

#[derive(Clone)]
pub struct Watched {
    inner: Arc<Mutex<Box<dyn Device>>>,
    spec: DeviceSpec,
    watchdog: Watchdog,
}

impl Watched {
    pub fn new(inner: Box<dyn Device>, spec: DeviceSpec, watchdog: Watchdog) -> Self {
        Self { inner: Arc::new(Mutex::new(inner)), spec, watchdog }
    }

    fn inner(&self) -> MutexGuard<'_, Box<dyn Device>> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes on what a call returned, unless it failed and took the device with it.
    fn checked<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error @ (Error::Failed(_) | Error::Unavailable { .. })) = &result
            && self.is_lost()
        {
            self.watchdog.lose(&error.to_string());
        }
        result
    }
}

#[deny(clippy::missing_trait_methods)]
impl Device for Watched {
    fn info(&self) -> DeviceInfo {
        self.inner().info()
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        self.inner().candidates(op)
    }

    fn fusions(&self, ops: &[Op], choices: &Choices) -> Vec<Fusion> {
        self.inner().fusions(ops, choices)
    }

    fn compiled_forms(&self, program: &Program, config: &BackendConfig, choices: &Choices) -> BTreeSet<String> {
        self.inner().compiled_forms(program, config, choices)
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        self.inner().footprint(program, config)
    }

    fn bandwidths(&self) -> Option<Bandwidths> {
        self.watchdog.query(self.spec, || Ok(self.inner().bandwidths())).ok()?
    }

    fn identity(&self) -> Option<String> {
        self.inner().identity()
    }

    fn is_lost(&self) -> bool {
        self.inner().is_lost()
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        p: Progress,
    ) -> Result<Box<dyn Backend>> {
        let (info, shared) = (self.info(), &self.watchdog.0);
        let name = |op: &Op| kernel_name(info.family, &op.key(), choices.variant(op));
        let fusions = by_fusion(self, &program, choices).into_keys().filter(|key| choices.fuses(key));
        let fusions = Vec::from_iter(fusions.map(|key| kernel_name(info.family, &key, FUSED)));
        let kernels = Vec::from_iter(by_kernel(&program).into_values().map(|ops| name(ops[0])).chain(fusions.clone()));
        let banned = |kernel: &String| self.watchdog.history().banned(&info.id, kernel).map(String::from);
        if let Some(reason) = kernels.iter().find_map(banned) {
            return Err(Error::Failed(reason));
        }
        let is_probe =
            program.ops.len() <= 2 || self.fusions(&program.ops, choices).iter().any(|it| it.ops == program.ops.len());
        let at = |stage| Arc::new(Work { device: info.id.clone(), stage });
        let (loading, timeouts, work, tokens_per_timeout) = if is_probe && let Some(first) = program.ops.first() {
            let work = at(Stage::SelfTest(fusions.into_iter().next().unwrap_or_else(|| name(first))));
            (work.clone(), Some(1), work, usize::MAX)
        } else {
            // A model's weights take as long as their disk does.
            let waits_for_host = program.ops.iter().any(|op| op.needs_cpu() && op.table().is_none())
                || program.moes().any(|moe| moe.placement().is_some_and(spillway_ir::Placement::reads_file));
            let tokens = if info.memory.is_some() && !waits_for_host { GPU_TOKENS } else { CPU_TOKENS };
            (at(Stage::Loading), None, at(Stage::Serving(kernels)), tokens)
        };
        let _call = self.watchdog.begin(&loading, timeouts, false);
        let loaded = self.inner().load(program, config, choices, p);
        Ok(Box::new(WatchedBackend {
            inner: Some(self.checked(loaded)?),
            device: self.clone(),
            flaw: shared.injections.iter().find_map(|injection| injection.flaw(&work.stage)),
            work,
            tokens_per_timeout,
            tokens: [0; 2],
            steps: 0,
        }))
    }
}

struct WatchedBackend {
    /// `None` only while this is dropped.
    inner: Option<Box<dyn Backend>>,
    device: Watched,
    work: Arc<Work>,
    tokens_per_timeout: usize,
    /// Those of the last two steps, as a call may have to wait for either.
    tokens: [usize; 2],
    steps: usize,
    /// An injected flaw, and the steps that pass before it shows.
    flaw: Option<(Flaw, usize)>,
}

impl WatchedBackend {
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Backend) -> Result<T>) -> Result<T> {
        let timeouts = self.tokens[0].max(self.tokens[1]).div_ceil(self.tokens_per_timeout).max(1);
        let _call = self.device.watchdog.begin(&self.work, Some(timeouts as u32), true);
        let inner = self.inner.as_deref_mut().ok_or_else(|| Error::Invalid("the program is unloaded".into()))?;
        self.device.checked(call(inner))
    }

    fn flaw(&self) -> Option<Flaw> {
        self.flaw.filter(|&(_, sound_steps)| self.steps > sound_steps).map(|(flaw, _)| flaw)
    }

    fn spoil<'a>(&self, values: impl Iterator<Item = &'a mut f32>) {
        if let Some(flaw) = self.flaw() {
            values.for_each(|value| flaw.spoil(value));
        }
    }
}

#[deny(clippy::missing_trait_methods)]
impl Backend for WatchedBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.steps += 1;
        self.tokens[self.steps % 2] = batch.tokens.len();
        let (flaw, spec) = (self.flaw(), self.device.spec);
        let launched = self.call(|inner| {
            flaw.map_or(Ok(()), |flaw| flaw.strike(spec))?;
            inner.launch(batch)
        });
        // A CPU has no context to ruin, so its loss is made up.
        if let (Err(error), Some(Flaw::Poison), DeviceSpec::Cpu) = (&launched, flaw, spec) {
            self.device.watchdog.lose(&error.to_string());
        }
        launched
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        let mut answers = self.call(|inner| inner.collect())?;
        self.spoil(answers.iter_mut().map(|answer| &mut answer.logprob));
        Ok(answers)
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.call(|inner| inner.write(buf, values))
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        let mut values = self.call(|inner| inner.read(buf, rows))?;
        self.spoil(values.iter_mut());
        Ok(values)
    }

    fn encode(&mut self, tile: &mut Tile) -> Result<()> {
        let steps = std::mem::replace(&mut self.tokens, [tile.span.len; 2]);
        let encoded = self.call(|inner| inner.encode(tile));
        self.tokens = steps;
        encoded
    }

    fn runs_ahead(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| inner.runs_ahead())
    }

    fn stats(&self) -> Stats {
        self.inner.as_ref().map(|inner| inner.stats()).unwrap_or_default()
    }

    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        self.call(|inner| inner.set_elastic_pages(count))
    }

    fn block_bytes(&mut self, pool: CachePool) -> Result<usize> {
        self.call(|inner| inner.block_bytes(pool))
    }

    fn save_blocks(&mut self, blocks: &[CacheBlock]) -> Result<()> {
        self.call(|inner| inner.save_blocks(blocks))
    }

    fn take_saved(&mut self, wait: bool) -> Result<Vec<Vec<u8>>> {
        self.call(|inner| inner.take_saved(wait))
    }

    fn restore_blocks(&mut self, blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        self.call(|inner| inner.restore_blocks(blocks))
    }

    fn take_residency(&mut self) -> Option<Vec<Vec<bool>>> {
        self.inner.as_mut()?.take_residency()
    }

    fn set_profiling(&mut self, on: bool) {
        if let Some(inner) = &mut self.inner {
            inner.set_profiling(on);
        }
    }

    fn kernel_times(&self) -> Vec<KernelTime> {
        self.inner.iter().flat_map(|inner| inner.kernel_times()).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.inner.iter().flat_map(|inner| inner.warnings()).collect()
    }
}

impl Drop for WatchedBackend {
    /// Unloading waits for the device. A fault that shows only now must not be laid on the next program.
    fn drop(&mut self) {
        let _call = self.device.watchdog.begin(&self.work, Some(1), false);
        self.inner = None;
        if self.device.is_lost() {
            self.device.watchdog.lose("found on unloading");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::time::Duration;

    use super::*;
    use crate::probe::RESIDENT;
    use crate::watchdog::History;
    use crate::{Reference, Selection, device_query, select};

    /// The reference, with a `fast` variant whose first load fails and takes the device with it.
    #[derive(Default)]
    struct Brittle(AtomicBool);

    impl Device for Brittle {
        fn info(&self) -> DeviceInfo {
            Reference.info()
        }

        fn candidates(&self, op: &Op) -> Vec<Candidate> {
            [vec![Candidate { variant: "fast", unsuited: None }], Reference.candidates(op)].concat()
        }

        fn footprint(&self, _: &Program, _: &BackendConfig) -> Footprint {
            Footprint::default()
        }

        fn is_lost(&self) -> bool {
            self.0.load(Relaxed)
        }

        fn load(&self, program: Arc<Program>, l: &BackendConfig, c: &Choices, p: Progress) -> Result<Box<dyn Backend>> {
            self.0.fetch_or(c.variant(&program.ops[0]) == "fast", Relaxed);
            if self.is_lost() { Err(Error::Failed("illegal address".into())) } else { Reference.load(program, l, c, p) }
        }
    }

    fn select_norm(watchdog: Watchdog) -> Selection {
        let mut program = device_query::sample_program();
        program.ops.retain(|op| matches!(op, Op::Norm(_)));
        let experts = RESIDENT;
        let config = BackendConfig {
            max_num_batched_tokens: 1,
            elastic_tokens: 0,
            sequences: 1,
            state_slots: 1,
            pages: 1,
            elastic_pages: 0,
            deterministic: false,
            experts,
            cpu_threads: None,
        };
        select(&Watched::new(Box::<Brittle>::default(), DeviceSpec::Cpu, watchdog), &program, &config, &[]).unwrap()
    }

    #[test]
    fn the_kernel_that_loses_the_device_is_blamed_and_those_after_it_are_not() {
        let watchdog = |history| Watchdog::new(history, Duration::MAX, Vec::new());
        let first = watchdog(History::default());
        let failing = first.clone();
        // This thread waits for a restart that never comes.
        std::thread::spawn(move || select_norm(failing));
        let pause = || std::thread::sleep(Duration::from_millis(1));
        let (_, history) = std::iter::repeat_with(pause).find_map(|()| first.poll(Duration::ZERO, None)).unwrap();

        let kernel = select_norm(watchdog(history)).kernels.remove(0);
        assert_eq!(kernel.chosen.unwrap(), "reference.norm.f32.portable");
        assert_eq!(
            kernel.rejected[0].reason.to_string(),
            "failed: it ruined the device's context (illegal address) in its self-test"
        );
    }
}
