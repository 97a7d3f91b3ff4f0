//! Plain floating-point weights.

use super::{Decoder, STEP};
use crate::simd::Simd;

pub struct F32;

impl Decoder for F32 {
    const STEP_BYTES: usize = 4 * STEP;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: the pair lies within the step, which the caller provides.
        unsafe { [simd.load(row.cast::<f32>().add(col)), simd.load(row.cast::<f32>().add(col + S::LANES))] }
    }
}

pub struct F16;

impl Decoder for F16 {
    const STEP_BYTES: usize = 2 * STEP;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: the pair lies within the step, which the caller provides.
        unsafe { [simd.load_f16(row.cast::<u16>().add(col)), simd.load_f16(row.cast::<u16>().add(col + S::LANES))] }
    }
}

pub struct Bf16;

impl Decoder for Bf16 {
    const STEP_BYTES: usize = 2 * STEP;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: the pair lies within the step, which the caller provides.
        unsafe { [simd.load_bf16(row.cast::<u16>().add(col)), simd.load_bf16(row.cast::<u16>().add(col + S::LANES))] }
    }
}
