//! The token shift: each row's predecessor, for an MTP draft head.

use spillway_ir::{self as model, Precision, Result};

use super::{GpuOp, Launcher, Lowering};
use crate::compile::abi::TokenShiftArgs;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};
use crate::runtime::step::Step;

pub struct TokenShift(Kernel, TokenShiftArgs);

impl TokenShift {
    pub fn new(b: &mut Builder, op: &model::TokenShift, state_offset: u64) -> Self {
        let args = TokenShiftArgs {
            input: b.buffer(op.input),
            out: b.buffer(op.out),
            state_offset,
            width: op.width as u32,
            is_bf16: (op.precision == Precision::Bf16).into(),
            ..TokenShiftArgs::default()
        };
        Self(b.kernel(Spec::new("state/token_shift.cu")), args)
    }

    pub fn launch(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        let args = TokenShiftArgs { rows: step.row_table, sequences: step.sequence_table, ..self.1 };
        queue.launch(self.0, LaunchConfig::new([step.tokens, (args.width as usize).div_ceil(256), 1], 256, 0), &args)
    }
}

impl GpuOp for model::TokenShift {
    fn lower(&self, to: &mut Lowering) -> Launcher {
        let op = TokenShift::new(to.b, self, to.shared_state);
        Box::new(move |queue, step, _| op.launch(queue, step))
    }
}
