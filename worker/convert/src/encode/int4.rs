//! INT4 into Q4_0 and Q4_1. Quantizing its values anew would move them to another grid, so its codes are kept.

use half::f16;
use spillway_ir::{Format, GROUP_COLS, Int4Group};

/// Replaces those of the blocks in `out` that can hold the codes of the same columns of `blocks`.
pub fn keep_codes(from: Format, blocks: &[u8], to: Format, out: &mut [u8]) {
    if !from.is_int4() || !matches!(to, Format::Q4_0 | Format::Q4_1) {
        return;
    }
    let groups = |block| (0..from.block_cols() / GROUP_COLS).map(move |group| Int4Group::read(from, block, group));
    for (group, out) in blocks.chunks(from.block_bytes()).flat_map(groups).zip(out.chunks_mut(to.block_bytes())) {
        let Int4Group { scale, zero, codes } = group;
        let floats = [scale, -f32::from(zero) * scale].map(f16::from_f32);
        if (to == Format::Q4_1 || zero == Int4Group::MIDDLE) && floats.iter().all(|float| float.is_finite()) {
            let (front, back) = out.split_at_mut(out.len() - codes.len());
            front.as_chunks_mut().0.iter_mut().zip(floats).for_each(|(out, float)| *out = float.to_le_bytes());
            back.copy_from_slice(&codes);
        }
    }
}
