//! Two lanes: AVX2, with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::{Eight, Lanes};
use crate::simd::{Avx2, Simd};

/// What those two differ in.
pub trait TwoLanes: Copy {
    fn simd(self) -> Avx2;
    fn with_features<T>(self, work: impl FnOnce() -> T) -> T;
    /// Adds to each sum the two products of the 16-bit integers at its place.
    fn add_pairs(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i;
}

impl TwoLanes for Avx2 {
    #[inline(always)]
    fn simd(self) -> Avx2 {
        self
    }

    #[inline(always)]
    fn with_features<T>(self, work: impl FnOnce() -> T) -> T {
        Simd::enable(self, work)
    }

    #[inline(always)]
    fn add_pairs(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
    }
}

/// Intel's desktop processors since Alder Lake have it, and no AVX-512.
#[derive(Clone, Copy)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect(avx2: Avx2) -> Option<Self> {
        is_x86_feature_detected!("avxvnni").then_some(Self(avx2))
    }
}

impl TwoLanes for AvxVnni {
    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn with_features<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn add_pairs(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        /// The compiler would split the intrinsic into two instructions, to shorten a chain that is no limit here.
        #[inline]
        #[target_feature(enable = "avx2,avxvnni")]
        fn dot(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
            // SAFETY: the instruction is among this function's features, and touches only its operands.
            unsafe {
                std::arch::asm!(
                    "{{vex}} vpdpwssd {}, {}, {}",
                    inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves the features.
        unsafe { dot(sums, a, b) }
    }
}

impl<W: TwoLanes> Lanes for W {
    const GROUPS: usize = 2;
    type Ints = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        self.with_features(work)
    }

    #[inline(always)]
    fn avx2(self) -> Avx2 {
        self.simd()
    }

    #[inline(always)]
    fn gather(self, bytes: &[u8], at: impl Fn(usize) -> usize) -> __m256i {
        let (low, high) = (&bytes[at(0)..][..16], &bytes[at(1)..][..16]);
        // SAFETY: `self` proves the features, and both slices have 16 bytes.
        unsafe { _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()) }
    }

    #[inline(always)]
    fn field(self, bytes: __m256i, shift: impl Fn(usize) -> usize, mask: u8) -> __m256i {
        let shifts = bytemuck::cast([[shift(0) as u32; 4], [shift(1) as u32; 4]]);
        // SAFETY: `self` proves the features.
        unsafe { _mm256_and_si256(_mm256_srlv_epi32(bytes, shifts), _mm256_set1_epi8(mask.cast_signed())) }
    }

    #[inline(always)]
    fn join(self, low: __m256i, high: __m256i, shift: i32) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_or_si256(low, _mm256_sllv_epi32(high, _mm256_set1_epi32(shift))) }
    }

    #[inline(always)]
    fn has_bits(self, bytes: __m256i, masks: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_min_epu8(_mm256_and_si256(bytes, masks), _mm256_set1_epi8(1)) }
    }

    #[inline(always)]
    fn subtract(self, bytes: __m256i, values: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_sub_epi8(bytes, values) }
    }

    #[inline(always)]
    fn lookup(self, tables: __m256i, indices: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_shuffle_epi8(tables, indices) }
    }

    #[inline(always)]
    fn interleave(self, [a, b]: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)] }
    }

    #[inline(always)]
    fn widen(self, bytes: __m256i, signed: bool) -> [__m256i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            match signed {
                true => [_mm256_maddubs_epi16(_mm256_set1_epi16(1), bytes), _mm256_srai_epi16::<8>(bytes)],
                false => [_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(bytes)],
            }
        }
    }

    /// Each value goes to its group's lane, since moves between lanes are slow.
    #[inline(always)]
    fn arrange(self, values: Eight) -> Eight {
        // SAFETY: `self` proves the features.
        let arranged = unsafe { _mm256_permutevar8x32_ps(values.vector(), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)) };
        // This keeps the compiler from merging the move into those that follow.
        Eight::new(self, self.simd().in_order(arranged))
    }

    #[inline(always)]
    fn place(group: usize) -> usize {
        group % 2 * 4 + group / 2
    }

    #[inline(always)]
    fn spread(self, values: Eight, indices: impl Fn(usize) -> [usize; 2]) -> __m256 {
        let lane = |lane| indices(lane).map(|index| [index as u32; 2]);
        // SAFETY: `self` proves the features.
        unsafe { _mm256_permutevar8x32_ps(values.vector(), bytemuck::cast([lane(0), lane(1)])) }
    }

    #[inline(always)]
    fn zero(self) -> __m256 {
        self.simd().splat(0.0)
    }

    #[inline(always)]
    fn add_products(self, total: __m256, scales: __m256, a: [__m256i; 4], b: &[__m256i; 4]) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut sums = _mm256_madd_epi16(a[0], b[0]);
            for index in 1..4 {
                sums = self.add_pairs(sums, a[index], b[index]);
            }
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), scales, total)
        }
    }

    #[inline(always)]
    fn fold(self, floats: __m256) -> Eight {
        Eight::new(self, floats)
    }
}
