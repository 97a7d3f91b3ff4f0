//! A GPU as a [`Device`].

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use spillway_ir::{
    Backend, BackendConfig, Bandwidths, Candidate, Choices, Device, DeviceInfo, Error, Footprint, Fusion, Op, Program,
    Progress, Result, ensure,
};

use crate::compile::aot;
use crate::compile::kernel_cache::KernelCache;
use crate::compile::source;
use crate::driver::bandwidth;
use crate::driver::{Driver, Target};
use crate::ops;
use crate::runtime::arena::Arena;
use crate::runtime::execution_plan::ExecutionPlan;
use crate::runtime::load;

/// A grid's second and third sides are 16-bit, and `gemm_portable.cu` takes 8 tokens in a row of blocks.
const MAX_BATCHED_TOKENS: usize = 8 * 65_535;
const MAX_SEQUENCES: usize = 65_535;

pub struct GpuDevice {
    driver: Arc<dyn Driver>,
    kernel_cache: Mutex<KernelCache>,
}

impl GpuDevice {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, kernel_cache: Mutex::default() }
    }
}

impl Device for GpuDevice {
    fn info(&self) -> DeviceInfo {
        let target = self.driver.target();
        DeviceInfo {
            id: format!("{}:{}", target.family, target.index),
            family: target.family,
            name: target.name.clone(),
            memory: Some(target.free_memory + target.context_memory),
            is_unified: target.is_unified,
        }
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        ops::candidates(self.driver.target(), op)
    }

    fn fusions(&self, ops: &[Op], choices: &Choices) -> Vec<Fusion> {
        ops::fusions(ops, choices).into_iter().map(|fused| fused.fusion).collect()
    }

    fn compiled_forms(&self, program: &Program, config: &BackendConfig, choices: &Choices) -> BTreeSet<String> {
        aot::kernels(self.driver.target(), program, config, choices).iter().map(ToString::to_string).collect()
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        let target = self.driver.target();
        ExecutionPlan::new(target, program, config, &Choices::default(), Arena::default())
            .footprint(target, program, config)
    }

    fn bandwidths(&self) -> Option<Bandwidths> {
        bandwidth::measure(&self.driver).ok()
    }

    fn identity(&self) -> Option<String> {
        let Target { name, multiprocessors, compiler, .. } = self.driver.target();
        let (driver, tools) = (self.driver.version()?, compiler.lines().next().unwrap_or_default());
        let kernels = source::digest([compiler.as_str()]) ^ source::version();
        Some(format!("{name}, {multiprocessors} multiprocessors, driver {driver}, {tools}, kernels {kernels:016x}"))
    }

    fn is_lost(&self) -> bool {
        self.driver.synchronize().is_err()
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Backend>> {
        program.check()?;
        let fits = config.max_num_batched_tokens <= MAX_BATCHED_TOKENS && config.sequences <= MAX_SEQUENCES;
        ensure!(fits, "a GPU step takes at most {MAX_BATCHED_TOKENS} tokens of {MAX_SEQUENCES} sequences");
        if let Some(reason) = program.ops.iter().find_map(|op| ops::gpu_op(op).unsupported()) {
            return Err(Error::unavailable(reason, "use --device cpu"));
        }
        for op in &program.ops {
            let variant = choices.variant(op);
            let suits = self.candidates(op).iter().any(|c| c.variant == variant && c.unsuited.is_none());
            ensure!(suits, "the {variant} kernel cannot run this {}", op.key().op);
        }
        let mut kernel_cache = self.kernel_cache.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Box::new(load::load(&self.driver, &mut kernel_cache, program, config, choices, progress)?))
    }
}
