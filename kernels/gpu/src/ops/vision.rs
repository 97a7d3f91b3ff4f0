//! The ops that only models with a vision tower have.

use spillway_ir::{Gelu, ImageEmbed, LayerNorm, PatchPool};

use super::{GpuOp, Launcher, Lowering};
use crate::compile::abi::{AffineArgs, GeluArgs, ImageEmbedArgs};
use crate::compile::shared::Shared;
use crate::compile::source::Spec;
use crate::runtime::arena::Region;
use crate::runtime::queue::LaunchConfig;

const THREADS: usize = 256;

/// Launches this many blocks for each row.
fn by_row(to: &mut Lowering, file: &'static str, blocks: usize, args: impl Shared + Send + 'static) -> Launcher {
    let kernel = to.b.kernel(Spec::new(file));
    Box::new(move |queue, step, _| {
        queue.launch(kernel, LaunchConfig::new([blocks * step.tokens, 1, 1], THREADS, 0), &args)
    })
}

impl GpuOp for ImageEmbed {
    /// The rows are read from pinned host memory, so they take none of the device's. A step of text launches nothing.
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let image_rows = to.b.arena.take(Region::HostBuffers, to.b.config.max_num_batched_tokens * self.width);
        to.b.image_rows.push((self.part, image_rows));
        let (out, width, adds) = (to.b.buffer(self.out), self.width as u32, (self.part > 0).into());
        let args = ImageEmbedArgs { image_rows, out, width, adds, ..ImageEmbedArgs::default() };
        let kernel = to.b.kernel(Spec::new("vision/image_embed.cu"));
        Box::new(move |queue, step, _| {
            if !step.has_image_rows {
                return Ok(());
            }
            let args = ImageEmbedArgs { rows: step.row_table, sequences: step.sequence_table, ..args };
            queue.launch(kernel, LaunchConfig::new([step.tokens, 1, 1], THREADS, 0), &args)
        })
    }
}

impl GpuOp for LayerNorm {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let args = AffineArgs {
            input: to.b.buffer(self.input),
            weight: to.b.vector(&self.weight),
            bias: to.b.vector(&self.bias),
            out: to.b.buffer(self.out),
            width: self.weight.len() as u32,
            eps: self.eps,
            ..AffineArgs::default()
        };
        by_row(to, "vision/layer_norm.cu", self.groups, args)
    }
}

impl GpuOp for PatchPool {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let args = AffineArgs {
            input: to.b.buffer(self.input),
            weight: to.b.vector(&self.weight),
            bias: to.b.vector(&self.bias),
            out: to.b.buffer(self.out),
            width: self.weight.len() as u32,
            patches: self.patches as u32,
            ..AffineArgs::default()
        };
        by_row(to, "vision/patch_pool.cu", 1, args)
    }
}

impl GpuOp for Gelu {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let (input, out) = (to.b.buffer(self.input), to.b.buffer(self.out));
        let args = GeluArgs { input, terms: to.b.constants(&self.terms()), out, width: self.width as u32 };
        by_row(to, "vision/gelu.cu", 1, args)
    }
}
