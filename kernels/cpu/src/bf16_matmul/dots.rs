//! AVX-512 BF16: four rows by one or two tokens, with the sums in registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use spillway_ir::FP8_BLOCK;

use super::{LANES, decode, scales};
use crate::matmul::{Matmul, address};
use crate::simd::CACHE_LINE;

/// Rows that are multiplied together. Each comes from its own quarter of the rows, which is read as one stream.
const ROWS: usize = 4;
/// With more, f32 matmuls are faster.
pub const TOKENS: usize = 2;
/// How far ahead each stream is fetched.
const PREFETCH_BYTES: usize = 1024;

/// Lays the tokens end to end.
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn pack(matmul: &Matmul<'_>, packed: &mut [__m512i]) {
    let cols = matmul.matrix.cols;
    for (token, packed) in matmul.tokens.clone().zip(packed.chunks_mut(cols / LANES)) {
        for (values, out) in matmul.inputs.token(token, cols).as_chunks().0.iter().zip(packed.as_chunks_mut().0) {
            *out = decode::activations(values);
        }
    }
}

/// # Safety
///
/// As for [`Matmul::run`], and the rows must be within an FP8 matrix of whole blocks of columns.
/// `packed` must come from [`pack`] on the same tokens.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")]
pub unsafe fn multiply(matmul: &Matmul<'_>, packed: &[__m512i]) {
    assert!(matmul.rows.len().is_multiple_of(ROWS));
    // SAFETY: passed on to the caller.
    unsafe {
        match matmul.tokens.len() {
            1 => pass::<1>(matmul, packed),
            TOKENS => pass::<TOKENS>(matmul, packed),
            _ => unreachable!("too many tokens for dot products"),
        }
    }
}

/// # Safety
///
/// As for [`multiply`], with `T` tokens.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")]
unsafe fn pass<const T: usize>(matmul: &Matmul<'_>, packed: &[__m512i]) {
    let Matmul { matrix, rows, tokens, out, next, .. } = matmul;
    let (cols, spacing, scales) = (matrix.cols, rows.len() / ROWS, scales(matmul));
    let (start, stream) = (address(matrix, rows.start), spacing * cols);
    let distance = PREFETCH_BYTES.min(stream);
    for place in 0..spacing {
        let weights = matrix.data[(rows.start + place) * cols..].as_ptr();
        let mut totals = [[_mm512_setzero_ps(); ROWS]; T];
        for (block, &scale) in scales.iter().enumerate() {
            let ahead = place * cols + block * FP8_BLOCK + distance;
            let ahead = if ahead < stream { start + ahead } else { next + (ahead - stream) };
            let mut sums = [[_mm512_setzero_ps(); ROWS]; T];
            for line in [0, CACHE_LINE] {
                let col = block * FP8_BLOCK + line;
                for row in 0..ROWS {
                    _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(ahead + row * stream + line));
                    // SAFETY: the columns lie within the row and within each token.
                    unsafe {
                        let weights = decode::weights(weights.add(row * stream + col));
                        for (token, sums) in sums.iter_mut().enumerate() {
                            let inputs = packed.as_ptr().add((token * cols + col) / LANES);
                            sums[row] = dot(dot(sums[row], weights[0], *inputs), weights[1], *inputs.add(1));
                        }
                    }
                }
            }
            for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *total = _mm512_fmadd_ps(sum, _mm512_set1_ps(scale), *total);
            }
        }
        for (token, totals) in totals.into_iter().enumerate() {
            // SAFETY: the caller has this part of the output to itself.
            let out = unsafe { out.part(tokens.start + token, rows.clone()) };
            for (row, sum) in lane_sums(totals).into_iter().enumerate() {
                out[place + row * spacing] = sum;
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn dot(sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: both types are 64 plain bytes.
    let [a, b]: [__m512bh; 2] = unsafe { transmute([a, b]) };
    _mm512_dpbf16_ps(sums, a, b)
}

#[inline]
#[target_feature(enable = "avx512f,avx512dq")]
fn lane_sums([a, b, c, d]: [__m512; ROWS]) -> [f32; ROWS] {
    let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
    let all = _mm512_add_ps(_mm512_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm512_shuffle_ps::<0b11_10_11_10>(ab, cd));
    let half = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
    bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
}
