//! The RMS norm, the sum of the experts' results, and the two in one kernel.

use spillway_ir::{self as model, Result};

use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{Combine, NormArgs};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::MAX_DECODE;

pub struct Norm {
    kernel: Kernel,
    args: NormArgs,
    vector: usize,
    deterministic: bool,
}

impl Norm {
    pub fn new(b: &mut Builder, fast: bool, op: &model::Norm) -> Self {
        Self::build(b, fast, None, b.buffer(op.input), op.weight.len(), Some(op))
    }

    /// Adds the experts' results to the residual, and then takes its norm if there is one.
    pub fn build(
        b: &mut Builder,
        fast: bool,
        combine: Option<Combine>,
        residual: Ptr<f32>,
        width: usize,
        norm: Option<&model::Norm>,
    ) -> Self {
        let vector: usize = if fast && width.is_multiple_of(4) { 4 } else { 1 };
        let mut args =
            NormArgs { combine: combine.unwrap_or_default(), residual, width: width as u32, ..NormArgs::default() };
        if let Some(norm) = norm {
            (args.weight, args.out, args.eps) = (b.vector(&norm.weight), b.buffer(norm.out), norm.eps);
        }
        let spec = Spec::new("norm/rms_norm.cu").define("VECTOR", vector).define("COMBINE", combine.is_some());
        Self { kernel: b.kernel(spec), args, vector, deterministic: b.config.deterministic }
    }

    pub fn launch(&self, queue: &mut Queue, tokens: usize) -> Result<()> {
        // Few tokens want every load in flight at once; many want more blocks resident.
        let max = if tokens <= MAX_DECODE || self.deterministic { 512 } else { 128 };
        let threads = (self.args.width as usize / self.vector).next_multiple_of(32).clamp(64, max);
        queue.launch(self.kernel, LaunchConfig::new([tokens, 1, 1], threads, 0), &self.args)
    }
}

impl GpuOp for model::Norm {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Norm::new(to.b, to.variant.is_fast(), self);
        Box::new(move |queue, step, _| op.launch(queue, step.tokens))
    }
}
