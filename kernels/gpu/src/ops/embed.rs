//! The embedding lookup.

use spillway_ir::{self as model, Result};

use super::{GpuOp, Launcher, Lowering};
use crate::compile::abi::EmbedArgs;
use crate::compile::source::Spec;
use crate::runtime::arena::Region;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

pub struct Embed {
    kernel: Kernel,
    args: EmbedArgs,
    threads: usize,
}

impl Embed {
    pub fn new(b: &mut Builder, op: &model::Embed) -> Self {
        let table = b.shared(&op.table, Region::HostEmbedding);
        let args = EmbedArgs {
            token_slots: b.token_slots,
            table: table.data,
            scales: table.scales,
            out: b.buffer(op.out),
            width: table.cols as u32,
            scale: op.scale,
            ..EmbedArgs::default()
        };
        let spec = Spec::new("embedding/embedding.cu").formats([table.format; 2]);
        let threads = if spec.is_block_quant() { (table.cols / 32).min(256) } else { table.cols.min(1024) };
        Self { kernel: b.kernel(spec), args, threads: threads.next_multiple_of(32) }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        queue.launch(
            self.kernel,
            LaunchConfig::new([step.tokens, 1, 1], self.threads, 0),
            &EmbedArgs { rows: step.row_table, ..self.args },
        )
    }
}

impl GpuOp for model::Embed {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = Embed::new(to.b, self);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}
