//! K-quants. Blocks of 256 columns, where an f16 multiplies a small integer scale for every 16 or 32 of them.

use std::array::from_fn;

use super::codebooks::IQ4;
use super::{Group, columns, f16_at, field, planes};

/// `(scale: u4, minimum: u4) × 16, codes: [u2; 256], scale: f16, minimum: f16`
pub fn q2_k(block: &[u8], group: usize) -> Group {
    let parts = |at, nibble| -> [f32; 2] {
        from_fn(|half| f16_at(block, at) * f32::from(field(block, 2 * group + half, 4, nibble)))
    };
    let (scales, minimums, codes) = (parts(80, 0), parts(82, 1), planes(block, 16, 2, 32, group));
    columns(|col| scales[col / 16] * f32::from(codes[col]) - minimums[col / 16])
}

/// `high: [u1; 256], low: [u2; 256], scales_low: [u4; 16], scales_high: [u2; 16], scale: f16`
pub fn q3_k(block: &[u8], group: usize) -> Group {
    let scale =
        |at: usize| f32::from(field(block, 104 + at % 4, 2, at / 4) << 4 | field(block, 96 + at % 8, 4, at / 8)) - 32.0;
    let (high, low) = (planes(block, 0, 1, 32, group), planes(block, 32, 2, 32, group));
    let scales: [f32; 2] = from_fn(|half| f16_at(block, 108) * scale(2 * group + half));
    columns(|col| scales[col / 16] * (f32::from(high[col] << 2 | low[col]) - 4.0))
}

/// A group's scale and minimum, from `scale: f16, minimum: f16` and 12 bytes that hold 6 bits of each for every group.
fn scale_and_minimum(block: &[u8], group: usize) -> [f32; 2] {
    from_fn(|which| {
        let byte = block[4 + 4 * which + group % 4];
        let code = if group < 4 { byte & 63 } else { byte >> 6 << 4 | field(block, 8 + group, 4, which) };
        f16_at(block, 2 * which) * f32::from(code)
    })
}

/// 16 bytes of scales and minimums, then `codes: [u4; 256]`.
pub fn q4_k(block: &[u8], group: usize) -> Group {
    let [scale, minimum] = scale_and_minimum(block, group);
    let codes = planes(block, 16, 4, 32, group);
    columns(|col| scale * f32::from(codes[col]) - minimum)
}

/// 16 bytes of scales and minimums, then `high: [u1; 256], low: [u4; 256]`.
pub fn q5_k(block: &[u8], group: usize) -> Group {
    let [scale, minimum] = scale_and_minimum(block, group);
    let (high, low) = (planes(block, 16, 1, 32, group), planes(block, 48, 4, 32, group));
    columns(|col| scale * f32::from(high[col] << 4 | low[col]) - minimum)
}

/// `low: [u4; 256], high: [u2; 256], scales: [i8; 16], scale: f16`
pub fn q6_k(block: &[u8], group: usize) -> Group {
    let (high, low) = (planes(block, 128, 2, 32, group), planes(block, 0, 4, 64, group));
    let scales: [f32; 2] = from_fn(|half| f16_at(block, 208) * f32::from(block[192 + 2 * group + half] as i8));
    columns(|col| scales[col / 16] * (f32::from(high[col] << 4 | low[col]) - 32.0))
}

/// `scale: f16, scales_high: [u2; 8], scales_low: [u4; 8], codes: [u4; 256]`
pub fn iq4_xs(block: &[u8], group: usize) -> Group {
    let scale = f16_at(block, 0) * (f32::from(field(block, 2, 2, group) << 4 | field(block, 4, 4, group)) - 32.0);
    let codes = planes(block, 8, 4, 16, group);
    columns(|col| scale * f32::from(IQ4[usize::from(codes[col])]))
}
