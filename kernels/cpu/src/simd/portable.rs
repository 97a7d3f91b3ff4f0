//! Vectors as arrays, for any processor.

use super::Simd;

/// The parameters let tests run the shapes of instruction sets that the machine lacks.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize = 8, const TOKENS: usize = 2>;

/// The value of an f16 whose magnitudes from `special` on are infinite or NaN. It has no branches, so it vectorizes.
#[inline(always)]
fn widen(bits: u32, special: u32) -> f32 {
    let (sign, magnitude) = ((bits & 0x8000) << 16, (bits & 0x7fff).cast_signed());
    let normal = (magnitude << 13) + (112 << 23);
    let subnormal = (magnitude as f32 / 16_777_216.0).to_bits().cast_signed();
    let value = if magnitude < 0x400 { subnormal } else { normal };
    let exponent = if magnitude < special.cast_signed() { 0 } else { 0xff << 23 };
    f32::from_bits(sign | exponent | value.cast_unsigned())
}

#[inline(always)]
fn widen_e4m3(code: u8) -> f32 {
    widen(u32::from(code & 0x80) << 8 | u32::from(code & 0x7f) << 7, 0x7f << 7)
}

/// As `std::array::from_fn`, but always inlined.
#[inline(always)]
fn lanes<const LANES: usize>(value: impl Fn(usize) -> f32) -> [f32; LANES] {
    let mut values = [0.0; LANES];
    for (lane, out) in values.iter_mut().enumerate() {
        *out = value(lane);
    }
    values
}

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
        lanes(|lane| a[lane] * b[lane] + c[lane])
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
        let halves = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        lanes(|lane| widen(halves[lane].into(), 0x7c00))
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
        [lanes(|lane| widen_e4m3(low[lane])), lanes(|lane| widen_e4m3(high[lane]))]
    }
}
