//! The FlashAttention kernel for heads of over 256 dimensions, and its launch shapes.

use spillway_ir::{CacheDtype, PAGE_TOKENS};

use super::Variant;
use super::attention::for_cache;
use super::flash_prefill::FlashPrefill;
use crate::compile::source::Spec;
use crate::runtime::builder::Builder;

/// The widest head whose results one warp can hold.
pub const MAX_NARROW_DIM: usize = 256;
/// The warps of a block, and how many of them share 16 rows. Decode has only those rows.
const DECODE: [usize; 2] = [4, 4];
const PREFILL: [usize; 2] = [8, 2];

pub fn takes(head_dim: usize) -> bool {
    head_dim > MAX_NARROW_DIM && head_dim <= 2 * MAX_NARROW_DIM && head_dim.is_multiple_of(64)
}

/// The kernel, and its shared memory: half a page of keys and of values, and each warp's scores.
fn shaped(head_dim: usize, [warps, slices]: [usize; 2], split: bool, partial: bool) -> (Spec, usize) {
    let spec = Spec::new("attention/flash_attention_wide.cu").define("DIM", head_dim / slices);
    let spec = spec.define("SLICES", slices).define("WARPS", warps).define("SPLIT", split).define("PARTIAL", partial);
    (spec, PAGE_TOKENS * (2 * head_dim + 16) + warps * 16 * (PAGE_TOKENS / 2) * size_of::<f32>())
}

pub fn decode(head_dim: usize) -> (Spec, usize) {
    shaped(head_dim, DECODE, true, false)
}

/// `None` for a variant without bf16 tensor cores, which takes a prompt's rows one by one.
pub fn prefill(b: &mut Builder, variant: Variant, head_dim: usize, dtype: CacheDtype) -> Option<FlashPrefill> {
    matches!(variant, Variant::Warpgroup | Variant::Tensor).then(|| {
        let [(whole, shared), (partial, _)] = [false, true].map(|partial| shaped(head_dim, PREFILL, false, partial));
        let [warps, slices] = PREFILL;
        FlashPrefill {
            kernels: [whole, partial].map(|spec| b.kernel(for_cache(spec, dtype))),
            rows: 16 * warps / slices,
            threads: 32 * warps,
            shared,
        }
    })
}
