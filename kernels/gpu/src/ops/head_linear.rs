//! The matmul with a matrix for each head, as a grouped GEMM.

use spillway_ir::{HeadLinear, Precision};

use super::gemm::{self, GEMM_TILE_TOKENS, Gemm, Output};
use super::{GpuOp, Launcher, Lowering, Variant};
use crate::compile::abi::{HeadListArgs, Pdl};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::builder::Placed;
use crate::runtime::queue::LaunchConfig;

/// Up to here a GEMV reads each head's weights once.
const MAX_GEMV_TOKENS: usize = 32;
const LIST_WARPS: usize = 16;

impl GpuOp for HeadLinear {
    fn variants(&self, target: &Target) -> &'static [Variant] {
        Variant::for_gemms(target)
    }

    fn unsuited(&self) -> Option<String> {
        let rows = self.head_rows();
        let odd = (!rows.is_multiple_of(16)).then(|| format!("needs heads of a multiple of 16 rows, not {rows}"));
        gemm::unsuited([&self.weights]).or(odd)
    }

    fn lower(&self, to: &mut Lowering) -> Launcher {
        let (b, heads, rows, cols) = (&mut *to.b, self.heads, self.head_rows(), self.weights.cols);
        let (placed, is_f32) = (b.matrix(&self.weights), self.precision == Precision::F32);
        let is_copied = is_f32 || self.stride > cols;
        let args = HeadListArgs {
            input: b.buffer(self.input),
            copy: if is_copied { b.scratch_rows(heads * cols) } else { Ptr::default() },
            weights: placed.data,
            scales: placed.scales,
            list: b.scratch(heads * b.config.fixed_tokens().div_ceil(GEMM_TILE_TOKENS)),
            pairs: b.scratch_rows(heads),
            head_bytes: (self.weights.data.len() / heads) as u64,
            head_scales: (self.weights.scales.len() / heads) as u32,
            heads: heads as u32,
            stride: self.stride as u32,
            cols: cols as u32,
            is_f32: is_f32.into(),
            item_tokens: 0,
        };
        let (input, out) =
            (if is_copied { args.copy } else { args.input.cast() }, Output::bf16(b.buffer(self.out), rows));
        let gemm = Gemm::new(b, to.variant.engine(), Placed { rows, ..placed }, None, input, out);
        let list = b.kernel(Spec::new("gemm/head_work_list.cu"));
        Box::new(move |queue, step, _| {
            let grid = [step.tokens, if is_copied { heads.div_ceil(LIST_WARPS) } else { 1 }, 1];
            let args = HeadListArgs { item_tokens: gemm.item_tokens() as u32, ..args };
            queue.launch(list, LaunchConfig::new(grid, 32 * LIST_WARPS, 0), &args)?;
            if step.tokens <= MAX_GEMV_TOKENS {
                return gemm.grouped_gemv(queue, args.list, heads, step.tokens, Pdl::WaitFirst);
            }
            gemm.grouped_gemm(queue, args.list, heads * step.tokens.div_ceil(gemm.item_tokens()))
        })
    }
}
