//! Each row's predecessor, for a draft head.

use spillway_backend::{self as model, Precision, Program, Result};

use crate::abi::CarryArgs;
use crate::builder::Builder;
use crate::queue::{Kernel, Queue, Shape};
use crate::source::Spec;
use crate::step::Step;

pub struct Carry(Kernel, CarryArgs);

impl Carry {
    pub fn new(b: &mut Builder, program: &Program, op: &model::Carry, state_offset: u64) -> Self {
        let args = CarryArgs {
            input: b.buffer(op.input),
            out: b.buffer(op.out),
            state_offset,
            width: op.width as u32,
            narrow: (program.buffers[op.input.0].precision == Precision::Operand).into(),
            ..CarryArgs::default()
        };
        Self(b.kernel(Spec::new("carry.cu")), args)
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let args = CarryArgs { rows: step.row_table, sequences: step.sequence_table, ..self.1 };
        queue.launch(self.0, Shape([step.tokens, (args.width as usize).div_ceil(256), 1], 256, 0), &args)
    }
}
