//! Four lanes as two AVX2 vectors, which lets tests run the shapes of AVX-512 on a machine that lacks it.

use std::arch::x86_64::{__m256, __m256i};
use std::array::from_fn;

use super::{Eight, Lanes};
use crate::simd::Avx2;

#[derive(Clone, Copy)]
pub struct Twice(pub Avx2);

type Ints = [__m256i; 2];
type Floats = [__m256; 2];

fn transposed([[a, b], [c, d]]: [Ints; 2]) -> [Ints; 2] {
    [[a, c], [b, d]]
}

impl Lanes for Twice {
    const GROUPS: usize = 4;
    type Ints = Ints;
    type Floats = Floats;

    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        self.0.enable(work)
    }

    fn avx2(self) -> Avx2 {
        self.0
    }

    fn gather(self, bytes: &[u8], at: impl Fn(usize) -> usize) -> Ints {
        from_fn(|half| self.0.gather(bytes, |lane| at(2 * half + lane)))
    }

    fn field(self, bytes: Ints, shift: impl Fn(usize) -> usize, mask: u8) -> Ints {
        from_fn(|half| self.0.field(bytes[half], |lane| shift(2 * half + lane), mask))
    }

    fn join(self, low: Ints, high: Ints, shift: i32) -> Ints {
        from_fn(|half| self.0.join(low[half], high[half], shift))
    }

    fn has_bits(self, bytes: Ints, masks: Ints) -> Ints {
        from_fn(|half| self.0.has_bits(bytes[half], masks[half]))
    }

    fn subtract(self, bytes: Ints, values: Ints) -> Ints {
        from_fn(|half| self.0.subtract(bytes[half], values[half]))
    }

    fn lookup(self, tables: Ints, indices: Ints) -> Ints {
        from_fn(|half| self.0.lookup(tables[half], indices[half]))
    }

    fn interleave(self, vectors: [Ints; 2]) -> [Ints; 2] {
        transposed(transposed(vectors).map(|vectors| self.0.interleave(vectors)))
    }

    fn widen(self, bytes: Ints, signed: bool) -> [Ints; 2] {
        transposed(bytes.map(|bytes| self.0.widen(bytes, signed)))
    }

    fn spread(self, values: Eight, indices: impl Fn(usize) -> [usize; 2]) -> Floats {
        from_fn(|half| self.0.spread(values, |lane| indices(2 * half + lane)))
    }

    fn zero(self) -> Floats {
        [self.0.zero(); 2]
    }

    fn add_products(self, total: Floats, scales: Floats, a: [Ints; 4], b: &[Ints; 4]) -> Floats {
        from_fn(|half| self.0.add_products(total[half], scales[half], a.map(|a| a[half]), &b.map(|b| b[half])))
    }

    fn fold(self, [low, high]: Floats) -> Eight {
        self.0.fold(low).mul_add(Eight::splat(self, 1.0), self.0.fold(high))
    }
}
