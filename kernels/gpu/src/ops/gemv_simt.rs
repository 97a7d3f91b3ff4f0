//! The launch shapes of the GEMV without matrix cores (SIMT), which AMD cards and NVIDIA's before Ampere run.

use crate::compile::source::Spec;
use crate::driver::Target;
use crate::driver::amd::{Architecture, Cores};
use crate::runtime::builder::{Builder, Placed};
use crate::runtime::queue::Kernel;

pub const THREADS: usize = 256;
/// Beyond this, it takes longer than a block of `gemm_staged.cu`.
pub const MAX_TOKENS: usize = 32;
/// The tokens that `gemv_simt.cu` takes at a time.
const TOKENS: [usize; 3] = [1, 4, 8];
/// Enough threads to keep a card's memory busy.
const BUSY_THREADS: usize = 32_768;

/// Tells `weight_runs.cuh` whether the card converts FP8 itself.
pub fn with_fp8(target: &Target, spec: Spec) -> Spec {
    spec.define("NATIVE_FP8", target.amd.as_ref().and_then(Architecture::cores) == Some(Cores::Rdna4))
}

#[derive(Clone, Copy)]
pub struct SimtGemv {
    kernels: [Kernel; 3],
    /// Rows of weights in a block.
    pub rows: usize,
}

impl SimtGemv {
    pub fn new(b: &mut Builder, matrix: Placed, gated: bool, spec: impl Fn(&'static str) -> Spec) -> Self {
        let spec = with_fp8(b.target, spec("gemm/gemv_simt.cu"));
        // Block formats are decoded as they are loaded, which leaves no registers for a second run.
        let (run, max_depth) = if spec.is_block_quant() { (32, 1) } else { (16 / matrix.format.block_bytes(), 4) };
        let (runs, teams) = (matrix.cols / run, if gated { matrix.rows } else { matrix.rows.div_ceil(2) });
        // Eight lanes read whole cache lines.
        let (lanes, depth) = if b.target.amd.is_some() {
            // More than a warp share a row only if there are few rows.
            let usual = runs.div_ceil(max_depth).next_power_of_two().clamp(8, 32);
            let lanes = (BUSY_THREADS / teams.max(1)).min(runs).next_power_of_two().clamp(usual, THREADS);
            (lanes, runs.div_ceil(lanes).clamp(1, max_depth))
        } else {
            // A release embeds NVIDIA's kernels for every shape, so they have only two.
            (if runs < 32 * max_depth { 8 } else { 32 }, max_depth)
        };
        let kernels = TOKENS.map(|tokens| {
            let depth = depth.min(TOKENS[2] / tokens);
            b.kernel(spec.clone().define("LANES", lanes).define("DEPTH", depth).define("TOKENS", tokens))
        });
        Self { kernels, rows: 2 * THREADS / lanes }
    }

    /// The kernel for a number of tokens, and how many it takes at a time.
    pub fn kernel(&self, tokens: usize) -> (Kernel, usize) {
        let index = TOKENS.iter().position(|&max| tokens <= max).unwrap_or(TOKENS.len() - 1);
        (self.kernels[index], TOKENS[index])
    }
}
