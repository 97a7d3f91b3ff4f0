//! The tiled GEMM kernels, for many tokens, and their launch shapes.

use spillway_ir::{Format, Result};

use super::gemm::{Engine, GEMM_TILE_TOKENS};
use super::gemv_simt::with_fp8;
use crate::compile::abi::GemmArgs;
use crate::compile::source::Spec;
use crate::driver::amd::{Architecture, Cores};
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// Shared memory that is left for a kernel's small fixed tables, and for aligning its stages.
const SPARE_SHARED: usize = 4096;
/// The widths of a dense GEMM's items, for each of which `gemm_wgmma.cu` has a WGMMA.
const WGMMA_WIDTHS: [usize; 4] = [256, 192, 128, 64];
/// What a step of that kernel costs beside its tokens, counted in tokens.
const WGMMA_OVERHEAD: usize = 48;
/// With smaller steps than this, which the self-test has, a dense GEMM keeps its widest items and so reaches every width.
const MIN_NARROWED_TOKENS: usize = 512;

#[derive(Clone, Copy)]
pub struct TiledGemm {
    kernel: Kernel,
    /// Rows of weights in a tile, and the most tokens.
    pub rows: usize,
    pub tokens: usize,
    threads: usize,
    shared: usize,
    /// The number of blocks, if they are persistent.
    pub persistent_blocks: Option<usize>,
    /// Whether a dense GEMM may cut its tokens into narrower items.
    narrows: bool,
    /// Whether it rounds no weights that the GEMV keeps exact.
    pub is_as_exact: bool,
    /// Whether it can read a list's length on the device, and keeps up with memory on items of few tokens.
    pub takes_any_list: bool,
}

impl TiledGemm {
    pub fn new(b: &mut Builder, engine: Engine, format: Format, spec: impl Fn(&'static str) -> Spec) -> Option<Self> {
        match engine {
            Engine::Portable => None,
            Engine::Tensor => Some(Self::mma(b, format, spec("gemm/gemm_mma.cu"))),
            Engine::Warpgroup => Some(Self::wgmma(b, format, spec("gemm/gemm_wgmma.cu"))),
            Engine::Simt | Engine::Cores => Some(Self::staged(b, engine, format, spec("gemm/gemm_staged.cu"))),
        }
    }

    fn of(kernel: Kernel, rows: usize, threads: usize, shared: usize) -> Self {
        let tokens = GEMM_TILE_TOKENS;
        Self {
            kernel,
            rows,
            tokens,
            threads,
            shared,
            persistent_blocks: None,
            narrows: false,
            is_as_exact: true,
            takes_any_list: false,
        }
    }

    /// The largest tile and the most stages that fit.
    fn mma(b: &mut Builder, format: Format, spec: Spec) -> Self {
        let (limit, row_bytes) = (b.target.shared_memory - SPARE_SHARED / 2, staged_row_bytes(format, &spec));
        let stage = |rows: usize| rows * row_bytes + GEMM_TILE_TOKENS * 128;
        let rows = if 2 * stage(256) <= limit { 256 } else { 128 };
        let stages = (limit / stage(rows)).clamp(2, 4);
        let kernel = b.kernel(spec.define("BANDS", rows / 64).define("STAGES", stages));
        Self::of(kernel, rows, rows, stages * stage(rows))
    }

    fn wgmma(b: &mut Builder, format: Format, spec: Spec) -> Self {
        let (rows, tokens) = (128, WGMMA_WIDTHS[0]);
        let (weights, inputs) = (rows * (staged_row_bytes(format, &spec) + 16), tokens * 128);
        let stages = (b.target.shared_memory - SPARE_SHARED) / (weights + inputs);
        // Block formats are read through L1, which gets what shared memory leaves.
        let shared = stages * inputs + if spec.is_block_quant() { weights } else { stages * weights };
        Self {
            tokens,
            persistent_blocks: Some(b.target.multiprocessors),
            takes_any_list: !spec.is_block_quant(),
            narrows: b.config.max_num_batched_tokens >= MIN_NARROWED_TOKENS,
            ..Self::of(b.kernel(spec.define("STAGES", stages)), rows, 384, shared + 1024)
        }
    }

    fn staged(b: &mut Builder, engine: Engine, format: Format, spec: Spec) -> Self {
        // As `gemm_staged.cu` numbers them.
        let cores: usize = match (engine, b.target.amd.as_ref().map(Architecture::cores)) {
            (Engine::Cores, Some(Some(Cores::Rdna3))) => 0,
            (Engine::Cores, Some(Some(Cores::Rdna4))) => 1,
            (Engine::Cores, Some(Some(Cores::Cdna))) => 2,
            (Engine::Cores, None) => 4,
            _ => 3,
        };
        let spec = with_fp8(b.target, spec).define("CORES", cores);
        let spec = if engine == Engine::Cores { spec.with_fragments(b.target) } else { spec };
        Self { is_as_exact: format == Format::Bf16, ..Self::of(b.kernel(spec), 128, 256, 0) }
    }

    /// Whether its blocks are persistent, and one work item has tiles for half of them.
    pub fn fills_device(&self, row_blocks: usize) -> bool {
        self.persistent_blocks.is_some_and(|blocks| 2 * row_blocks >= blocks)
    }

    /// The tokens of a dense GEMM's work items. Narrow ones cost more for each token, but can fill the device.
    pub fn dense_item_tokens(&self, row_blocks: usize, tokens: usize) -> usize {
        let Some(blocks) = self.persistent_blocks.filter(|_| self.narrows) else { return self.tokens };
        let time = |&width: &usize| (row_blocks * tokens.div_ceil(width)).div_ceil(blocks) * (width + WGMMA_OVERHEAD);
        WGMMA_WIDTHS.into_iter().min_by_key(time).unwrap_or(self.tokens)
    }

    pub fn launch(&self, queue: &mut Queue, row_blocks: usize, args: &GemmArgs) -> Result<()> {
        let items = args.items as usize;
        let grid = match self.persistent_blocks {
            Some(blocks) => [blocks.min(row_blocks * items), 1, 1],
            None => [row_blocks, items, 1],
        };
        queue.launch(self.kernel, LaunchConfig::new(grid, self.threads, self.shared), args)
    }
}

/// What 64 columns of a row take in shared memory.
fn staged_row_bytes(format: Format, spec: &Spec) -> usize {
    if spec.is_block_quant() { 128 } else { format.row_bytes(64) }
}
