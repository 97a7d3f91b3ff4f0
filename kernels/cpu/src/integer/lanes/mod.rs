//! Integer vectors, in which each 128-bit lane works on its own group of 32 columns.

mod avx2;
mod eight;
#[cfg(test)]
mod twice;
mod vnni;

pub use avx2::AvxVnni;
pub use eight::Eight;
#[cfg(test)]
pub use twice::Twice;
pub use vnni::Vnni;

use crate::simd::Avx2;

/// An instruction set. Holding a value proves that the processor has it.
///
/// Closures take the index of a lane. They are meant to be constant, so that they cost nothing.
pub trait Lanes: Copy {
    /// Lanes in a vector: 2 or 4.
    const GROUPS: usize;
    type Ints: Copy;
    /// Four to a lane.
    type Floats: Copy;

    /// Runs `work` compiled for this instruction set.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    fn avx2(self) -> Avx2;

    /// In each lane, the 16 bytes from `at(lane)` on.
    fn gather(self, bytes: &[u8], at: impl Fn(usize) -> usize) -> Self::Ints;
    /// In each byte, `(byte >> shift(lane)) & mask`. The mask must stay within the byte's own bits.
    fn field(self, bytes: Self::Ints, shift: impl Fn(usize) -> usize, mask: u8) -> Self::Ints;
    /// In each byte, `low | high << shift`, which must fit.
    fn join(self, low: Self::Ints, high: Self::Ints, shift: i32) -> Self::Ints;
    /// In each byte, 1 if it has any bit of its mask, or else 0.
    fn has_bits(self, bytes: Self::Ints, masks: Self::Ints) -> Self::Ints;
    fn subtract(self, bytes: Self::Ints, values: Self::Ints) -> Self::Ints;
    /// In each byte, the entry of its lane's table. Indices are below 16.
    fn lookup(self, tables: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// In each lane, the first 8 bytes of both vectors, and then the last 8 of both.
    fn interleave(self, vectors: [Self::Ints; 2]) -> [Self::Ints; 2];
    /// The even bytes and the odd bytes, as 16-bit integers.
    fn widen(self, bytes: Self::Ints, signed: bool) -> [Self::Ints; 2];
    /// Puts one value for each of eight groups where [`Self::spread`] is quickest to find it: see [`Self::place`].
    #[inline(always)]
    fn arrange(self, values: Eight) -> Eight {
        values
    }
    #[inline(always)]
    fn place(group: usize) -> usize {
        group
    }
    /// In the first and the last two floats of each lane, the two values that `indices(lane)` names.
    fn spread(self, values: Eight, indices: impl Fn(usize) -> [usize; 2]) -> Self::Floats;
    fn zero(self) -> Self::Floats;
    /// `total + scales · Σ a · b`, where each float takes the products of the 16-bit integers at its place.
    fn add_products(
        self,
        total: Self::Floats,
        scales: Self::Floats,
        a: [Self::Ints; 4],
        b: &[Self::Ints; 4],
    ) -> Self::Floats;
    /// Eight values with the same sum.
    fn fold(self, floats: Self::Floats) -> Eight;

    /// The same bytes in each lane.
    #[inline(always)]
    fn repeat(self, bytes: [i8; 16]) -> Self::Ints {
        self.gather(bytemuck::cast_slice(&bytes), |_| 0)
    }
}
