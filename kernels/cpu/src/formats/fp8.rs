//! E4M3 codes with one scale for each 128 × 128 block, or for each row.

use spillway_ir::{FP8_BLOCK, MatrixView};

use super::{Decoder, STEP};
use crate::simd::{E4M3_DIVISOR, Simd};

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
