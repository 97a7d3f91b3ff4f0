//! The embedding lookup.

use spillway_backend::{self as model, Result};

use crate::abi::EmbedArgs;
use crate::builder::Builder;
use crate::queue::{Kernel, Queue, Shape};
use crate::source::Spec;
use crate::step::Step;

pub struct Embed {
    kernel: Kernel,
    args: EmbedArgs,
}

impl Embed {
    pub fn new(b: &mut Builder, op: &model::Embed, on_host: bool) -> Self {
        let table = if on_host { b.matrix_on_host(&op.table) } else { b.matrix(&op.table) };
        b.table = Some((op.table.clone(), table));
        let args = EmbedArgs {
            lanes: b.lanes,
            table: table.data,
            scales: table.scales,
            out: b.buffer(op.out),
            width: table.cols as u32,
            scale: op.scale,
            ..EmbedArgs::default()
        };
        Self { kernel: b.kernel(Spec::new("embed.cu").format(table.format)), args }
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let threads = (self.args.width as usize).next_multiple_of(32).min(1024);
        queue.launch(
            self.kernel,
            Shape([step.tokens, 1, 1], threads, 0),
            &EmbedArgs { rows: step.row_table, ..self.args },
        )
    }
}
