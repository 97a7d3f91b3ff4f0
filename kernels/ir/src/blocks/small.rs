//! Blocks of 32 or 64 columns, with one level of scales.

use std::array::from_fn;

use half::f16;

use super::codebooks::{E2M1_DOUBLED, IQ4};
use super::{Group, columns, f16_at, planes, u32_at};

/// `scale: f16, codes: [u4; 32]`
pub fn q4_0(block: &[u8], _: usize) -> Group {
    let (scale, codes) = (f16_at(block, 0), planes(block, 2, 4, 16, 0));
    columns(|col| scale * (f32::from(codes[col]) - 8.0))
}

/// `scale: f16, offset: f16, codes: [u4; 32]`
pub fn q4_1(block: &[u8], _: usize) -> Group {
    let (scale, offset, codes) = (f16_at(block, 0), f16_at(block, 2), planes(block, 4, 4, 16, 0));
    columns(|col| scale * f32::from(codes[col]) + offset)
}

/// `high: [u1; 32], low: [u4; 32]`
#[inline(always)]
fn five_bits(block: &[u8], at: usize) -> Group {
    let (high, low) = (u32_at(block, at), planes(block, at + 4, 4, 16, 0));
    columns(|col| f32::from(u8::from(high & 1 << col != 0) << 4 | low[col]))
}

/// `scale: f16`, then five bits a column.
pub fn q5_0(block: &[u8], _: usize) -> Group {
    let (scale, codes) = (f16_at(block, 0), five_bits(block, 2));
    columns(|col| scale * (codes[col] - 16.0))
}

/// `scale: f16, offset: f16`, then five bits a column.
pub fn q5_1(block: &[u8], _: usize) -> Group {
    let (scale, offset, codes) = (f16_at(block, 0), f16_at(block, 2), five_bits(block, 4));
    columns(|col| scale * codes[col] + offset)
}

/// `scale: f16, codes: [i8; 32]`
pub fn q8_0(block: &[u8], _: usize) -> Group {
    let scale = f16_at(block, 0);
    columns(|col| scale * f32::from(block[2 + col] as i8))
}

/// `scale: f16, codes: [u4; 32]`
pub fn iq4_nl(block: &[u8], _: usize) -> Group {
    let (scale, codes) = (f16_at(block, 0), planes(block, 2, 4, 16, 0));
    columns(|col| scale * f32::from(IQ4[usize::from(codes[col])]))
}

/// `scale: E8M0, codes: [E4M3; 32]`
pub fn mxfp8(block: &[u8], _: usize) -> Group {
    let scale = f32::from_bits(if block[0] == 0 { 1 << 22 } else { u32::from(block[0]) << 23 });
    columns(|col| scale * crate::e4m3(block[1 + col]))
}

/// `scale: E8M0, codes: [E2M1; 32]`
pub fn mxfp4(block: &[u8], _: usize) -> Group {
    let (exponent, codes) = (u32::from(block[0]), planes(block, 1, 4, 16, 0));
    let half_scale = f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 });
    columns(|col| half_scale * f32::from(E2M1_DOUBLED[usize::from(codes[col])]))
}

/// `scales: [E4M3; 2 · GROUPS], codes: [[E2M1; 16]; 2 · GROUPS]`. As in GGUF, a scale has no sign, and the code for
/// NaN means zero.
pub fn nvfp4<const GROUPS: usize>(block: &[u8], group: usize) -> Group {
    let half_scales: [f32; 2] = from_fn(|half| match block[2 * group + half] {
        0x7f => 0.0,
        code => f16::from_bits(u16::from(code & 0x7f) << 7).to_f32() * 128.0,
    });
    let codes = planes(block, 2 * GROUPS, 4, 8, group);
    columns(|col| half_scales[col / 16] * f32::from(E2M1_DOUBLED[usize::from(codes[col])]))
}
