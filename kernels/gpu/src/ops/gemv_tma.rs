//! The launch of Hopper's persistent GEMV, `gemv_tma.cu`.

use spillway_ir::{Format, Result};

use crate::compile::abi::{GEMV_MAX_CONSUMERS, GEMV_MAX_STAGES, GemmArgs, TmaGemvArgs};
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::{Kernel, LaunchConfig, Queue};

/// The most tokens of a work item. A dense matmul has an item for each such run.
pub const ITEM_TOKENS: usize = 8;
/// The columns of a consumer warp, and the bytes of its sums.
const SPAN: usize = 256;
const SUMS_BYTES: usize = 512;
/// The warps that a multiprocessor has registers for, and the shared memory that their stages aim at. The rest of that
/// lets the next kernel start early.
const RESIDENT_WARPS: usize = 20;
const RESIDENT_BYTES: usize = 150 << 10;
/// More than a block's static shared memory.
const STATIC_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub struct TmaGemv {
    kernel: Kernel,
    warps: usize,
    max_blocks: usize,
    /// With the most stages that a block has room for.
    args: TmaGemvArgs,
}

/// The distance of rows in shared memory. Rows that are read by words and would start in the same bank are padded.
fn pitch(format: Format, cols: usize) -> usize {
    let bytes = format.row_bytes(cols);
    if bytes.is_multiple_of(128) && !format.block_bytes().is_multiple_of(16) { bytes + 16 } else { bytes }
}

impl TmaGemv {
    /// `None` if the rows are too long for it, or are not of block formats, on which `gemv.cu` is as fast.
    pub fn new(b: &mut Builder, formats: [Format; 2], cols: usize, spec: Spec) -> Option<Self> {
        let [upper_pitch, lower_pitch] = formats.map(|format| pitch(format, cols));
        let consumers = cols.div_ceil(SPAN);
        let (warps, stage_bytes) = (consumers + 2, 8 * (upper_pitch + lower_pitch) + consumers * SUMS_BYTES);
        let fits = consumers <= GEMV_MAX_CONSUMERS && 2 * stage_bytes + STATIC_BYTES <= b.target.shared_memory;
        if !fits || formats.iter().any(|format| format.block_cols() == 1) {
            return None;
        }
        let resident = (RESIDENT_WARPS / warps).min(RESIDENT_BYTES / (2 * stage_bytes)).max(1);
        let stages = (RESIDENT_BYTES / (resident * stage_bytes)).clamp(2, GEMV_MAX_STAGES);
        let args = TmaGemvArgs {
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
            upper_pitch: upper_pitch as u32,
            lower_pitch: lower_pitch as u32,
            ..TmaGemvArgs::default()
        };
        Some(Self { kernel: b.kernel(spec), warps, max_blocks: resident * b.target.multiprocessors, args })
    }

    /// `tiles` are the most that there can be, in all work items.
    pub fn launch(&self, queue: &mut Queue, gemm: GemmArgs, tiles: usize) -> Result<()> {
        let blocks = tiles.min(self.max_blocks);
        let stages = self.args.stages.min(tiles.div_ceil(blocks) as u32);
        let config = LaunchConfig::new([blocks, 1, 1], 32 * self.warps, (stages * self.args.stage_bytes) as usize);
        queue.launch(self.kernel, config, &TmaGemvArgs { gemm, stages, ..self.args })
    }
}
