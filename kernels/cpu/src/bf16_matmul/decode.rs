//! Weights and activations as bf16, 64 columns to two vectors.
//!
//! The first vector has the first eight of every 16 columns and the second has the others, which is the order that
//! interleaving bytes leaves weights in.

use std::arch::x86_64::*;
use std::mem::transmute;

/// The low and the high byte of the bf16 for each E4M3 magnitude.
const BYTES: [[u8; 128]; 2] = {
    let (mut bytes, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        let value = match code {
            0..8 => code as f32 / 512.0,
            127 => f32::NAN,
            _ => f32::from_bits((code as u32 + (120 << 3)) << 20),
        };
        [_, _, bytes[0][code], bytes[1][code]] = value.to_le_bytes();
        code += 1;
    }
    bytes
};

/// # Safety
///
/// There must be 64 codes at the pointer.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub unsafe fn weights(codes: *const u8) -> [__m512i; 2] {
    let [low, high]: [[__m512i; 2]; 2] = bytemuck::cast(BYTES);
    // SAFETY: passed on to the caller.
    let codes = unsafe { _mm512_loadu_si512(codes.cast()) };
    let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
    let high = _mm512_permutex2var_epi8(high[0], codes, high[1]);
    let high = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
    [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
}

/// Rounds to the nearest.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn activations(values: &[f32; 64]) -> [__m512i; 2] {
    let [a, b, c, d]: [__m512; 4] = bytemuck::cast(*values);
    // SAFETY: both types are 64 plain bytes.
    let [front, back]: [__m512i; 2] = unsafe { transmute([_mm512_cvtne2ps_pbh(b, a), _mm512_cvtne2ps_pbh(d, c)]) };
    [_mm512_shuffle_i32x4::<0b10_00_10_00>(front, back), _mm512_shuffle_i32x4::<0b11_01_11_01>(front, back)]
}
