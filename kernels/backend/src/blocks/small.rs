//! Blocks of 32 or 64 columns, with one level of scales.

use std::array::from_fn;

use half::f16;

use super::codebooks::{E2M1_DOUBLED, IQ4};
use super::{Group, f16_at, field, plane};

/// `scale: f16, codes: [u4; 32]`
pub fn q4_0(block: &[u8], _: usize) -> Group {
    let scale = f16_at(block, 0);
    from_fn(|col| scale * (f32::from(plane(block, 2, 4, 16, col)) - 8.0))
}

/// `scale: f16, offset: f16, codes: [u4; 32]`
pub fn q4_1(block: &[u8], _: usize) -> Group {
    let (scale, offset) = (f16_at(block, 0), f16_at(block, 2));
    from_fn(|col| scale * f32::from(plane(block, 4, 4, 16, col)) + offset)
}

/// `high: [u1; 32], low: [u4; 32]`
fn five_bits(block: &[u8], at: usize, col: usize) -> f32 {
    f32::from(field(block, at, 1, col) << 4 | plane(block, at + 4, 4, 16, col))
}

/// `scale: f16`, then five bits a column.
pub fn q5_0(block: &[u8], _: usize) -> Group {
    let scale = f16_at(block, 0);
    from_fn(|col| scale * (five_bits(block, 2, col) - 16.0))
}

/// `scale: f16, offset: f16`, then five bits a column.
pub fn q5_1(block: &[u8], _: usize) -> Group {
    let (scale, offset) = (f16_at(block, 0), f16_at(block, 2));
    from_fn(|col| scale * five_bits(block, 4, col) + offset)
}

/// `scale: f16, codes: [i8; 32]`
pub fn q8_0(block: &[u8], _: usize) -> Group {
    let scale = f16_at(block, 0);
    from_fn(|col| scale * f32::from(block[2 + col] as i8))
}

/// `scale: f16, codes: [u4; 32]`
pub fn iq4_nl(block: &[u8], _: usize) -> Group {
    let scale = f16_at(block, 0);
    from_fn(|col| scale * f32::from(IQ4[usize::from(plane(block, 2, 4, 16, col))]))
}

/// `scale: E8M0, codes: [E2M1; 32]`
pub fn mxfp4(block: &[u8], _: usize) -> Group {
    let exponent = u32::from(block[0]);
    let half_scale = f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 });
    from_fn(|col| half_scale * f32::from(E2M1_DOUBLED[usize::from(plane(block, 1, 4, 16, col))]))
}

/// `scales: [E4M3; 4], codes: [[E2M1; 16]; 4]`. As in GGUF, a scale has no sign, and the code for NaN means zero.
pub fn nvfp4(block: &[u8], group: usize) -> Group {
    let half_scales: [f32; 2] = from_fn(|half| match block[2 * group + half] {
        0x7f => 0.0,
        code => f16::from_bits(u16::from(code & 0x7f) << 7).to_f32() * 128.0,
    });
    let code = |col| usize::from(plane(block, 4 + 16 * group, 4, 8, col));
    from_fn(|col| half_scales[col / 16] * f32::from(E2M1_DOUBLED[code(col)]))
}
