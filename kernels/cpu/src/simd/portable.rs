//! Vectors as arrays, for any processor.

use std::array::from_fn;

use half::f16;

use super::Simd;

/// The parameters let tests run the shapes of instruction sets that the machine lacks.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize = 4, const TOKENS: usize = 2>;

static E4M3: [f32; 256] = {
    let mut table = [f32::NAN; 256];
    let mut code = 0;
    while code < 0x7f {
        table[code] = f16::from_bits((code as u16) << 7).to_f32_const();
        table[code | 0x80] = -table[code];
        code += 1;
    }
    table
};

impl<const LANES: usize, const TOKENS: usize> Simd for Portable<LANES, TOKENS> {
    const LANES: usize = LANES;
    const TOKENS: usize = TOKENS;
    type Vector = [f32; LANES];

    #[inline(never)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    // Inlined, it leads the compiler to vectorize the caller's loop across the four vectors instead of along them.
    #[inline(never)]
    fn sums(self, vectors: [Self::Vector; 4]) -> [f32; 4] {
        vectors.map(|vector| vector.iter().sum())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::Vector) {
        // SAFETY: the caller provides the room.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller provides the elements.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_i16(self, from: *const i16) -> Self::Vector {
        // SAFETY: the caller provides the elements.
        unsafe { from.cast::<[i16; LANES]>().read_unaligned() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector {
        // SAFETY: the caller provides the elements.
        unsafe { from.cast::<[f16; LANES]>().read_unaligned() }.map(f16::to_f32_const)
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector {
        // SAFETY: the caller provides the elements.
        unsafe { from.cast::<[u16; LANES]>().read_unaligned() }.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> [Self::Vector; 2] {
        // SAFETY: the caller provides the bytes.
        let [low, high] = unsafe { &*from.cast::<[[u8; LANES]; 2]>() };
        [from_fn(|lane| E4M3[usize::from(low[lane])]), from_fn(|lane| E4M3[usize::from(high[lane])])]
    }
}
