//! The launch shapes of AMD's GEMV and GEMM.

use crate::compile::source::Spec;
use crate::driver::amd::{Architecture, Cores};
use crate::runtime::builder::{Builder, Placed};
use crate::runtime::queue::Kernel;

/// In a block of either kernel.
pub const THREADS: usize = 256;
/// Beyond this, ordinary arithmetic takes longer than a block of 128 tokens on matrix cores.
pub const MAX_GEMV_TOKENS: usize = 32;
/// The tokens that `gemv_amd.cu` takes at a time.
const TOKENS: [usize; 3] = [1, 4, 8];
/// Enough threads to keep a card's memory busy.
const BUSY_THREADS: usize = 32_768;

fn generation(b: &Builder) -> Option<Cores> {
    b.target.amd.as_ref().and_then(Architecture::cores)
}

fn with_fp8(b: &Builder, spec: Spec) -> Spec {
    spec.define("NATIVE_FP8", generation(b) == Some(Cores::Rdna4))
}

/// The GEMM kernel, if the card has matrix cores.
pub fn cores(b: &mut Builder, spec: impl Fn(&'static str) -> Spec) -> Option<Kernel> {
    Some(b.kernel(with_fp8(b, spec("gemm/gemm_amd.cu")).define("CORES", generation(b)? as usize)))
}

/// The GEMV kernels.
#[derive(Clone, Copy)]
pub struct Wave {
    kernels: [Kernel; 3],
    /// Rows of weights in a block.
    pub rows: usize,
}

impl Wave {
    pub fn new(b: &mut Builder, matrix: Placed, gated: bool, spec: impl Fn(&'static str) -> Spec) -> Self {
        let spec = with_fp8(b, spec("gemm/gemv_amd.cu"));
        // Block formats are decoded as they are loaded, which leaves no registers for a second run.
        let (run, max_depth) = if spec.is_block_quant() { (32, 1) } else { (16 / matrix.format.block_bytes(), 4) };
        let (runs, teams) = (matrix.cols / run, if gated { matrix.rows } else { matrix.rows.div_ceil(2) });
        // Eight lanes read whole cache lines. More than a warp share a row only if there are few rows.
        let usual = runs.div_ceil(max_depth).next_power_of_two().clamp(8, 32);
        let lanes = (BUSY_THREADS / teams.max(1)).min(runs).next_power_of_two().clamp(usual, THREADS);
        let kernels = TOKENS.map(|tokens| {
            let depth = runs.div_ceil(lanes).clamp(1, max_depth).min(TOKENS[2] / tokens);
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
