//! Ops that the CPU runs for a GPU, one at a time.

use spillway_ir::{
    BackendConfig, Batch, Buf, CacheBlock, Choices, Device, Footprint, Program, Progress, Result, SampledToken,
};

use crate::backend::CpuBackend;
use crate::{BlockParts, CpuDevice, ExpertRunner};

/// Some ops of a checked program, over buffers of the same numbers.
pub struct OpRunner(CpuBackend);

impl OpRunner {
    pub fn footprint(ops: &Program, config: &BackendConfig) -> Footprint {
        CpuDevice::open(None).map(|cpu| cpu.footprint(ops, config)).unwrap_or_default()
    }

    /// `choices` are the GPU's.
    pub fn load(ops: &Program, config: &BackendConfig, choices: &Choices, progress: Progress<'_>) -> Result<Self> {
        let variant = ExpertRunner::new(Some(1), choices.host_variant())?.instruction_set();
        let choices = Choices(ops.ops.iter().map(|op| (op.key(), variant)).collect());
        CpuBackend::load(ops, config, &choices, CpuDevice::open(None)?.threads(config), progress).map(Self)
    }

    pub fn buffer(&mut self, buf: Buf) -> &mut [f32] {
        self.0.buffer(buf)
    }

    /// What these ops keep of a page or a state slot.
    pub fn block(&mut self, block: CacheBlock) -> Result<BlockParts<'_>> {
        self.0.block(block)
    }

    /// `batch` has been checked against the whole program, and has no last-token slots among its tokens.
    pub fn run(&mut self, op: usize, batch: &Batch) -> Result<Vec<SampledToken>> {
        Ok(self.0.run(batch, Some(op))?.answers)
    }
}
