//! The token shift: each row's predecessor, for an MTP draft head.

use spillway_ir::{self as model, Precision, Program, Result};

use crate::compile::abi::TokenShiftArgs;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, Queue, Shape};
use crate::runtime::step::Step;

pub struct TokenShift(Kernel, TokenShiftArgs);

impl TokenShift {
    pub fn new(b: &mut Builder, program: &Program, op: &model::TokenShift, state_offset: u64) -> Self {
        let args = TokenShiftArgs {
            input: b.buffer(op.input),
            out: b.buffer(op.out),
            state_offset,
            width: op.width as u32,
            is_bf16: (program.buffers[op.input.0].precision == Precision::Bf16).into(),
            ..TokenShiftArgs::default()
        };
        Self(b.kernel(Spec::new("state/token_shift.cu")), args)
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let args = TokenShiftArgs { rows: step.row_table, sequences: step.sequence_table, ..self.1 };
        queue.launch(self.0, Shape([step.tokens, (args.width as usize).div_ceil(256), 1], 256, 0), &args)
    }
}
