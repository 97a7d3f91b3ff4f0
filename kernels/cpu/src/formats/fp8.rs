//! E4M3 codes with one scale for each 128 × 128 block, for each row, or for each 32 columns.

use spillway_ir::{FP8_BLOCK, MatrixView};

use super::{Decoder, STEP};
use crate::simd::{E4M3_DIVISOR, Simd};

/// Added to a float's bits, it multiplies by [`E4M3_DIVISOR`].
const DIVISOR_BITS: u32 = E4M3_DIVISOR.to_bits() - 1f32.to_bits();

pub struct Fp8Block;

impl Decoder for Fp8Block {
    const STEP_BYTES: usize = STEP;
    const SCALED_STEPS: Option<usize> = Some(FP8_BLOCK / STEP);
    const DECODES_PAIRS: bool = true;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: the pair of vectors lies within the step, which the caller provides.
        unsafe { simd.load_e4m3(row.add(col)) }
    }

    #[inline(always)]
    fn scale(matrix: &MatrixView<'_>, row: usize, step: usize) -> f32 {
        matrix.scales[row / FP8_BLOCK * matrix.cols.div_ceil(FP8_BLOCK) + step * STEP / FP8_BLOCK] * E4M3_DIVISOR
    }
}

/// The codes alone: the rows' scales are applied to finished outputs.
pub struct Fp8Row;

impl Decoder for Fp8Row {
    const STEP_BYTES: usize = STEP;
    const DECODES_PAIRS: bool = true;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: passed on to the caller.
        unsafe { Fp8Block::pair(simd, row, col) }
    }
}

pub struct Mxfp8;

impl Decoder for Mxfp8 {
    const STEP_BYTES: usize = 1 + STEP;
    const DECODES_PAIRS: bool = true;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: a block is a step, which the caller provides.
        let (exponent, [low, high]) = unsafe {
            let block = row.add(col / STEP * Self::STEP_BYTES);
            (u32::from(*block), simd.load_e4m3(block.add(1 + col % STEP)))
        };
        let (scale, zero) = (simd.splat(f32::from_bits((exponent << 23) + DIVISOR_BITS)), simd.splat(0.0));
        [simd.mul_add(low, scale, zero), simd.mul_add(high, scale, zero)]
    }
}
