//! The embedding lookup.

use spillway_backend::{self as model, Result};

use crate::abi::EmbedArgs;
use crate::arena::Region;
use crate::builder::Builder;
use crate::queue::{Kernel, Queue, Shape};
use crate::source::Spec;
use crate::step::Step;

pub struct Embed {
    kernel: Kernel,
    args: EmbedArgs,
    threads: usize,
}

impl Embed {
    pub fn new(b: &mut Builder, op: &model::Embed) -> Self {
        let table = b.shared(&op.table, Region::HostEmbedding);
        let args = EmbedArgs {
            lanes: b.lanes,
            table: table.data,
            scales: table.scales,
            out: b.buffer(op.out),
            width: table.cols as u32,
            scale: op.scale,
            ..EmbedArgs::default()
        };
        let spec = Spec::new("embed.cu").formats([table.format; 2]);
        let threads = if spec.is_grouped() { (table.cols / 32).min(256) } else { table.cols.min(1024) };
        Self { kernel: b.kernel(spec), args, threads: threads.next_multiple_of(32) }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        queue.launch(
            self.kernel,
            Shape([step.tokens, 1, 1], self.threads, 0),
            &EmbedArgs { rows: step.row_table, ..self.args },
        )
    }
}
