//! The FlashAttention kernels for prefill, and their launch shapes.

use spillway_ir::{CacheDtype, PAGE_TOKENS};

use super::Variant;
use super::attention::for_cache;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;
use crate::runtime::queue::Kernel;

/// `flash_attention.cu`, whose blocks have this many warps.
pub fn flash_spec(head_dim: usize, warps: usize, split: bool, group: usize) -> Spec {
    let spec = Spec::new("attention/flash_attention.cu").define("DIM", head_dim).define("GROUP", group);
    spec.define("SPLIT", split).define("WARPS", warps)
}

/// Its shared memory with this many rows of queries.
pub fn flash_shared(rows: usize, head_dim: usize) -> usize {
    (rows + 2 * PAGE_TOKENS) * padded_head_bytes(head_dim)
}

fn padded_head_bytes(head_dim: usize) -> usize {
    2 * head_dim + 16
}

#[derive(Clone, Copy)]
pub struct FlashPrefill {
    /// Over all pages, and over a share of them.
    pub kernels: [Kernel; 2],
    /// Rows of queries in a block.
    pub rows: usize,
    pub threads: usize,
    pub shared: usize,
}

impl FlashPrefill {
    /// `None` for a variant that takes a prompt's rows one by one.
    pub fn new(b: &mut Builder, variant: Variant, head_dim: usize, dtype: CacheDtype) -> Option<Self> {
        let sized = |file| Spec::new(file).define("DIM", head_dim);
        let (spec, rows, threads, shared) = match variant {
            // It has six tiles of 64 heads, and aligns them. Its producer only copies, and so cannot widen FP8.
            Variant::Warpgroup if head_dim.is_multiple_of(64) && dtype == CacheDtype::Half => {
                (sized("attention/flash_attention_wgmma.cu"), 128, 384, 6 * 64 * 2 * head_dim + 1024)
            }
            Variant::Warpgroup | Variant::Tensor => {
                let rows = if flash_shared(128, head_dim) <= b.target.shared_memory { 128 } else { 64 };
                (flash_spec(head_dim, rows / 16, false, 0), rows, 2 * rows, flash_shared(rows, head_dim))
            }
            Variant::TensorF16 => {
                let spec = sized("attention/flash_attention_f16.cu").with_fragments(b.target);
                (spec, 64, 128, (64 + PAGE_TOKENS / 2) * padded_head_bytes(head_dim))
            }
            _ => return None,
        };
        let kernels = [false, true].map(|partial| b.kernel(for_cache(spec.clone().define("PARTIAL", partial), dtype)));
        Some(Self { kernels, rows, threads, shared })
    }
}
