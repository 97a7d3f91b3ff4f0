//! Eight floats: the scales and minimums of some groups, whatever the width of the vectors.

use std::arch::x86_64::*;
use std::ops::{Mul, Sub};

use super::Lanes;
use crate::simd::{Avx2, Simd};

/// Holding one proves that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Eight(__m256, Avx2);

impl Eight {
    #[inline(always)]
    pub fn new(lanes: impl Lanes, vector: __m256) -> Self {
        Self(vector, lanes.avx2())
    }

    #[inline(always)]
    pub fn vector(self) -> __m256 {
        self.0
    }

    #[inline(always)]
    pub fn splat(lanes: impl Lanes, value: f32) -> Self {
        Self::new(lanes, lanes.avx2().splat(value))
    }

    /// Eight times one f16.
    #[inline(always)]
    pub fn splat_f16(lanes: impl Lanes, bits: u16) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe { _mm256_cvtph_ps(_mm_set1_epi16(bits.cast_signed())) })
    }

    /// Four f16s, then zeros.
    #[inline(always)]
    pub fn f16s(lanes: impl Lanes, bits: u64) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe { _mm256_zextps128_ps256(_mm_cvtph_ps(bytemuck::cast([bits, 0]))) })
    }

    /// Four bf16s, then zeros.
    #[inline(always)]
    pub fn bf16s(lanes: impl Lanes, bits: u64) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe {
            _mm256_zextps128_ps256(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), bytemuck::cast([bits, 0]))))
        })
    }

    /// Four f32s with only the bits of `mask`, then zeros.
    #[inline(always)]
    pub fn f32s(lanes: impl Lanes, [a, b, c, d]: [i32; 4], mask: u32) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe {
            let bits = _mm_and_si128(_mm_setr_epi32(a, b, c, d), _mm_set1_epi32(mask.cast_signed()));
            _mm256_zextps128_ps256(_mm_castsi128_ps(bits))
        })
    }

    #[inline(always)]
    pub fn i8s(lanes: impl Lanes, bytes: u64) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytemuck::cast([bytes, 0]))) })
    }

    /// The lowest eight fields of `width` bits.
    #[inline(always)]
    pub fn fields(lanes: impl Lanes, word: u32, width: i32) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe {
            let shifts = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(width));
            let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word.cast_signed()), shifts);
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32((1 << width) - 1)))
        })
    }

    /// E8M0 codes, halved. The two that would be subnormal, and so slow, are zero.
    #[inline(always)]
    pub fn half_e8m0s(lanes: impl Lanes, bytes: u64) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe {
            let exponents = _mm256_cvtepu8_epi32(_mm_subs_epu8(bytemuck::cast([bytes, 0]), _mm_set1_epi8(1)));
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponents))
        })
    }

    /// E4M3 codes without their signs, divided by 256. The code 0x7f is zero.
    #[inline(always)]
    pub fn e4m3s(lanes: impl Lanes, bytes: u64) -> Self {
        // SAFETY: `lanes` proves the features.
        Self::new(lanes, unsafe {
            let (codes, largest) = (bytemuck::cast([bytes, 0]), _mm_set1_epi8(0x7f));
            let codes = _mm_andnot_si128(_mm_cmpeq_epi8(codes, largest), _mm_and_si128(codes, largest));
            _mm256_cvtph_ps(_mm_slli_epi16::<7>(_mm_cvtepu8_epi16(codes)))
        })
    }

    /// `self · factor + rest`
    #[inline(always)]
    pub fn mul_add(self, factor: Self, rest: Self) -> Self {
        Self(self.1.mul_add(self.0, factor.0, rest.0), self.1)
    }

    /// The sum of each one's values.
    #[inline(always)]
    pub fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        a.1.sums([a.0, b.0, c.0, d.0])
    }
}

impl Mul for Eight {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        // SAFETY: `self` proves the features.
        Self(unsafe { _mm256_mul_ps(self.0, other.0) }, self.1)
    }
}

impl Sub for Eight {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        // SAFETY: `self` proves the features.
        Self(unsafe { _mm256_sub_ps(self.0, other.0) }, self.1)
    }
}
