//! Activation quantization. One token's activations as 16-bit integers, in the order that unpacked weights come in.
//!
//! A token takes [`len`] floats: its steps, then a sum for each group or half group, and last its scale.

use std::arch::x86_64::*;

use spillway_ir::GROUP_COLS;

use super::lanes::{Eight, Lanes};
use crate::memory::whole_lines;
use crate::simd::{CACHE_LINE, Simd};

/// Where the sums start. There is room for whole steps of any width.
#[inline(always)]
fn sums_start(cols: usize) -> usize {
    cols.next_multiple_of(4 * GROUP_COLS) / 2
}

/// Sums are read eight at a time, so zeros follow them.
#[inline(always)]
pub fn len(cols: usize) -> usize {
    whole_lines(sums_start(cols) + sums_start(cols) / 8 + 8 + 1)
}

#[derive(Clone, Copy)]
pub struct Token {
    steps: *const f32,
    sums: *const f32,
    /// What one unit of the integers is worth.
    pub scale: f32,
}

impl Token {
    /// From what [`round`] wrote.
    #[inline(always)]
    pub fn new(rounded: &[f32], cols: usize) -> Self {
        assert!(rounded.len() == len(cols) && rounded.as_ptr().addr().is_multiple_of(CACHE_LINE));
        Self { steps: rounded.as_ptr(), sums: rounded[sums_start(cols)..].as_ptr(), scale: rounded[rounded.len() - 1] }
    }

    /// # Safety
    ///
    /// The token must still be there, and have this step.
    #[inline(always)]
    pub unsafe fn step<L: Lanes>(&self, index: usize) -> &[L::Ints; 4] {
        // SAFETY: passed on to the caller. Tokens are aligned.
        unsafe { &*self.steps.cast::<[L::Ints; 4]>().add(index) }
    }

    /// # Safety
    ///
    /// The token must still be there, and have the sum `first`.
    #[inline(always)]
    pub unsafe fn sums(&self, lanes: impl Lanes, first: usize) -> Eight {
        // SAFETY: passed on to the caller. Seven more values follow any sum.
        Eight::new(lanes, unsafe { lanes.avx2().load(self.sums.add(first)) })
    }
}

/// Writes a token of at least one step and of whole groups. If it ends within a step, the last one overlaps the one
/// before, and has zeros where it does. A value that is not finite makes the scale NaN.
#[inline(always)]
pub fn round<L: Lanes>(lanes: L, values: &[f32], halved: bool, out: &mut [f32]) {
    let mut largest = 0;
    for value in values {
        largest = value.abs().to_bits().max(largest);
    }
    let largest = f32::from_bits(largest);
    let scale = if largest.is_finite() { largest.max(1e-30) / f32::from(i16::MAX) } else { f32::NAN };
    let (steps, sums) = out.split_at_mut(sums_start(values.len()));
    let (steps, groups) = (steps.as_chunks_mut::<4>().0, values.as_chunks::<GROUP_COLS>().0);
    sums.fill(0.0);
    sums[sums.len() - 1] = scale;
    let factor = lanes.avx2().splat(scale.recip());
    for step in 0..groups.len().div_ceil(L::GROUPS) {
        let first = (step * L::GROUPS).min(groups.len() - L::GROUPS);
        for lane in 0..L::GROUPS {
            let group = if first + lane < step * L::GROUPS { &[0.0; GROUP_COLS] } else { &groups[first + lane] };
            // SAFETY: `lanes` proves the features.
            let (vectors, [front, back]) = unsafe { round_group(group, factor, halved) };
            for (index, vector) in vectors.into_iter().enumerate() {
                steps[(4 * step + index) * L::GROUPS + lane] = vector;
            }
            let slot = step * L::GROUPS + lane;
            match halved {
                true => (sums[2 * slot], sums[2 * slot + 1]) = (front as f32, back as f32),
                false => sums[slot] = (front + back) as f32,
            }
        }
    }
}

/// A group's four vectors, and two sums that are those of its halves if `halved`.
#[inline]
#[target_feature(enable = "avx2")]
fn round_group(values: &[f32; GROUP_COLS], factor: __m256, halved: bool) -> ([[f32; 4]; 4], [i32; 2]) {
    let [a, b, c, d]: [__m256; 4] = bytemuck::cast(*values);
    // The even columns of two runs of eight, then the odd ones.
    let split = |front, back| {
        let (front, back) = (_mm256_mul_ps(front, factor), _mm256_mul_ps(back, factor));
        let even = _mm256_cvtps_epi32(_mm256_shuffle_ps::<0b10_00_10_00>(front, back));
        let odd = _mm256_cvtps_epi32(_mm256_shuffle_ps::<0b11_01_11_01>(front, back));
        _mm256_permutevar8x32_epi32(_mm256_packs_epi32(even, odd), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
    };
    let vectors = if halved { [split(a, c), split(b, d)] } else { [split(a, b), split(c, d)] };
    let ones = _mm256_set1_epi16(1);
    let sums = _mm256_add_epi32(_mm256_madd_epi16(vectors[0], ones), _mm256_madd_epi16(vectors[1], ones));
    let sums: [i32; 4] =
        bytemuck::cast(_mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums)));
    (bytemuck::cast(vectors), [sums[0] + sums[1], sums[2] + sums[3]])
}
