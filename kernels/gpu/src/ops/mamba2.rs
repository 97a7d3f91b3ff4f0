//! The Mamba2 mixer: its convolution, the selective scan, and the gated norm.

use spillway_ir::{Mamba2, Operator, State};

use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::MambaArgs;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::queue::LaunchConfig;

/// The dimensions of a head that a block of either scan takes, and the lanes that share one in `mamba_scan.cu`.
const BLOCK_DIMS: usize = 32;
const DIM_LANES: usize = 8;

impl GpuOp for Mamba2 {
    fn variants(&self, _: &Target) -> &'static [Variant] {
        &[Variant::Vector]
    }

    fn unsuited(&self) -> Option<String> {
        let Self { head_dim, state_dim, .. } = *self;
        (head_dim % BLOCK_DIMS != 0 || state_dim % 32 != 0 || state_dim > 256)
            .then(|| format!("needs heads, and a state of up to 256, in steps of 32, not {head_dim} and {state_dim}"))
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let Self { heads, head_dim, groups, state_dim, .. } = *self;
        let (b, channels) = (&mut *to.b, self.channels());
        let args = MambaArgs {
            input: b.buffer(self.input),
            conv: b.vector(&self.conv),
            conv_bias: b.vector(&self.conv_bias),
            decay: b.vector(&self.decay),
            dt_bias: b.vector(&self.dt_bias),
            skip: b.vector(&self.skip),
            norm: b.vector(&self.norm),
            mixed: b.scratch_rows(channels),
            results: b.scratch_rows(self.width()),
            out: b.buffer(self.out),
            state_offset: b.state_part(4 * self.state().map_or(0, State::own_len)),
            heads: heads as u32,
            head_dim: head_dim as u32,
            groups: groups as u32,
            state_dim: state_dim as u32,
            taps: self.taps as u32,
            eps: self.eps,
            ..MambaArgs::default()
        };
        let (scan, threads) = match to.variant.is_fast() {
            true => (Spec::new("ssm/mamba_scan.cu").define("STATE_DIM", state_dim), DIM_LANES * BLOCK_DIMS),
            false => (Spec::new("ssm/mamba_scan_portable.cu"), BLOCK_DIMS),
        };
        let [conv, scan, norm] =
            [Spec::new("ssm/mamba_conv.cu"), scan, Spec::new("ssm/mamba_gated_norm.cu")].map(|spec| b.kernel(spec));
        Box::new(move |queue, step, _| {
            let args = MambaArgs { rows: step.row_table, sequences: step.sequence_table, ..args };
            queue.launch(conv, LaunchConfig::new([step.tokens, channels.div_ceil(256), 1], 256, 0), &args)?;
            let grid = [head_dim.div_ceil(BLOCK_DIMS), heads, step.decode_rows + step.prefills];
            queue.launch(scan, LaunchConfig::new(grid, threads, 0), &args)?;
            queue.launch(norm, LaunchConfig::new([step.tokens, groups, 1], 128, 0), &args)
        })
    }
}
