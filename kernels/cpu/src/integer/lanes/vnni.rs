//! Four lanes: AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::{Eight, Lanes};
use crate::simd::{Avx2, Avx512};

#[derive(Clone, Copy)]
pub struct Vnni(Avx512);

impl Vnni {
    pub fn detect(avx512: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self(avx512))
    }
}

/// `_mm512_dpwssd_epi32`, which the compiler would split into two instructions to shorten a chain that is no limit
/// here.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_pairs(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is among this function's features, and touches only its operands.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Lanes for Vnni {
    const GROUPS: usize = 4;
    type Ints = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn avx2(self) -> Avx2 {
        self.0.avx2()
    }

    #[inline(always)]
    fn gather(self, bytes: &[u8], at: impl Fn(usize) -> usize) -> __m512i {
        let (low, high) = (self.avx2().gather(bytes, &at), self.avx2().gather(bytes, |lane| at(lane + 2)));
        // SAFETY: `self` proves the features.
        unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
    }

    #[inline(always)]
    fn field(self, bytes: __m512i, shift: impl Fn(usize) -> usize, mask: u8) -> __m512i {
        let lane = |lane| [shift(lane) as u32; 4];
        let shifts = bytemuck::cast([lane(0), lane(1), lane(2), lane(3)]);
        // SAFETY: `self` proves the features.
        unsafe { _mm512_and_si512(_mm512_srlv_epi32(bytes, shifts), _mm512_set1_epi8(mask.cast_signed())) }
    }

    #[inline(always)]
    fn join(self, low: __m512i, high: __m512i, shift: i32) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_or_si512(low, _mm512_sllv_epi32(high, _mm512_set1_epi32(shift))) }
    }

    #[inline(always)]
    fn has_bits(self, bytes: __m512i, masks: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_min_epu8(_mm512_and_si512(bytes, masks), _mm512_set1_epi8(1)) }
    }

    #[inline(always)]
    fn subtract(self, bytes: __m512i, values: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_sub_epi8(bytes, values) }
    }

    #[inline(always)]
    fn lookup(self, tables: __m512i, indices: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_shuffle_epi8(tables, indices) }
    }

    #[inline(always)]
    fn interleave(self, [a, b]: [__m512i; 2]) -> [__m512i; 2] {
        // SAFETY: `self` proves the features.
        unsafe { [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)] }
    }

    #[inline(always)]
    fn widen(self, bytes: __m512i, signed: bool) -> [__m512i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            match signed {
                true => [_mm512_maddubs_epi16(_mm512_set1_epi16(1), bytes), _mm512_srai_epi16::<8>(bytes)],
                false => [_mm512_and_si512(bytes, _mm512_set1_epi16(0xff)), _mm512_srli_epi16::<8>(bytes)],
            }
        }
    }

    #[inline(always)]
    fn spread(self, values: Eight, indices: impl Fn(usize) -> [usize; 2]) -> __m512 {
        let lane = |lane| indices(lane).map(|index| [index as u32; 2]);
        let indices = bytemuck::cast([lane(0), lane(1), lane(2), lane(3)]);
        // SAFETY: `self` proves the features.
        unsafe { _mm512_permutexvar_ps(indices, _mm512_castps256_ps512(values.vector())) }
    }

    #[inline(always)]
    fn zero(self) -> __m512 {
        bytemuck::Zeroable::zeroed()
    }

    #[inline(always)]
    fn add_products(self, total: __m512, scales: __m512, a: [__m512i; 4], b: &[__m512i; 4]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut sums = _mm512_madd_epi16(a[0], b[0]);
            for index in 1..4 {
                sums = add_pairs(sums, a[index], b[index]);
            }
            _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), scales, total)
        }
    }

    #[inline(always)]
    fn fold(self, floats: __m512) -> Eight {
        Eight::new(self.avx2(), self.0.fold(floats))
    }
}
