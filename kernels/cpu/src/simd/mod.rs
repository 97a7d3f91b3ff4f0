//! The few vector operations that kernels are written over, and the choice of instruction set.
//!
//! Code is compiled for an instruction set by being inlined into [`Simd::enable`], so everything that a kernel calls is
//! `#[inline(always)]`. Plain loops in there are vectorized by the compiler.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use portable::Portable;
use spillway_ir::PORTABLE;

/// What [`Simd::load_e4m3`] divides by.
pub const E4M3_DIVISOR: f32 = 256.0;
pub const CACHE_LINE: usize = 64;

/// An instruction set. Holding a value proves that the processor has it.
///
/// # Safety
///
/// The unsafe methods need `LANES` elements at the pointer, unless they say otherwise. None needs alignment.
pub trait Simd: Copy {
    /// A divisor of 16.
    const LANES: usize;
    /// How many tokens' sums for four matrix rows fit the registers; at most 5.
    const TOKENS: usize;
    type Vector: Copy;

    /// Runs `work` compiled for this instruction set.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    fn splat(self, value: f32) -> Self::Vector;
    /// `a · b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The same vector, finished before any later work starts. Where sums fill the registers, the compiler would
    /// otherwise start loads early and move sums to the stack for them.
    #[inline(always)]
    fn in_order(self, vector: Self::Vector) -> Self::Vector {
        vector
    }
    /// The sum of each vector's lanes.
    fn sums(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    unsafe fn store(self, to: *mut f32, vector: Self::Vector);
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    unsafe fn load_i16(self, from: *const i16) -> Self::Vector;
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;
    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector;
    /// Two vectors of E4M3 codes, divided by [`E4M3_DIVISOR`]. Reads `2 · LANES` bytes.
    unsafe fn load_e4m3(self, from: *const u8) -> [Self::Vector; 2];
}

/// An instruction set chosen at run time.
#[derive(Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

impl Isa {
    pub const PORTABLE: Self = Self::Portable(Portable);

    /// Every variant that was compiled in, fastest first, or why this processor cannot run it.
    pub fn all() -> Vec<(&'static str, Result<Self, &'static str>)> {
        vec![
            #[cfg(target_arch = "x86_64")]
            ("avx512", Avx512::detect().map(Self::Avx512).ok_or("the CPU lacks AVX-512 F, BW, DQ or VL")),
            #[cfg(target_arch = "x86_64")]
            ("avx2", Avx2::detect().map(Self::Avx2).ok_or("the CPU lacks AVX2, FMA or F16C")),
            (PORTABLE, Ok(Self::PORTABLE)),
        ]
    }

    /// The variants that this processor runs, fastest first.
    pub fn available() -> impl Iterator<Item = (&'static str, Self)> {
        Self::all().into_iter().filter_map(|(name, isa)| Some((name, isa.ok()?)))
    }

    pub fn named(variant: &str) -> spillway_ir::Result<Self> {
        let found = Self::all().into_iter().find(|(name, _)| *name == variant);
        found.map_or(Err("there is no such variant"), |(_, isa)| isa).map_err(|reason| {
            spillway_ir::Error::unavailable(format!("cannot run {variant} kernels: {reason}"), "choose others")
        })
    }
}

/// Evaluates an expression compiled for an [`Isa`], with its [`Simd`] value bound to the name given.
macro_rules! vectorized {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512(simd) => $crate::simd::vectorized!(@ simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2(simd) => $crate::simd::vectorized!(@ simd, $simd, $body),
            $crate::simd::Isa::Portable(simd) => $crate::simd::vectorized!(@ simd, $simd, $body),
        }
    };
    (@ $value:ident, $simd:pat_param, $body:expr) => {{
        let $simd = $value;
        $crate::simd::Simd::enable($value, #[inline(always)] || $body)
    }};
}
pub(crate) use vectorized;

/// Asks for a line to be brought into the second-level cache. Any address will do.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
