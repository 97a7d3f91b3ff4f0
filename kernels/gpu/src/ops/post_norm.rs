//! The ops that drain a block's result: its norm, and the cast.

use spillway_ir::{Cast, PostNorm};

use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{CastArgs, PostNormArgs};
use crate::compile::shared::Shared;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::queue::LaunchConfig;

/// Launches a block for each row. Its size depends only on the row's width, and so does the order of its sums.
fn by_row(to: &mut Lowering, file: &'static str, width: usize, args: impl Shared + Send + 'static) -> Launcher {
    let vector: usize = if to.variant.is_fast() && width.is_multiple_of(4) { 4 } else { 1 };
    let kernel = to.b.kernel(Spec::new(file).define("VECTOR", vector));
    let threads = (width / vector).next_multiple_of(32).clamp(64, 512);
    Box::new(move |queue, step, _| queue.launch(kernel, LaunchConfig::new([step.tokens, 1, 1], threads, 0), &args))
}

impl GpuOp for PostNorm {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let args = PostNormArgs {
            input: to.b.buffer(self.input),
            weight: to.b.vector(&self.weight),
            out: to.b.buffer(self.out),
            width: self.weight.len() as u32,
            adds: self.add.is_some().into(),
            eps: self.eps,
            scale: self.add.unwrap_or(1.0),
        };
        by_row(to, "norm/post_norm.cu", self.weight.len(), args)
    }
}

impl GpuOp for Cast {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let args = CastArgs { input: to.b.buffer(self.input), out: to.b.buffer(self.out), width: self.width as u32 };
        by_row(to, "norm/cast_bf16.cu", self.width, args)
    }
}
