//! How each block format becomes integer codes and float scales. A new format is an [`Unpacker`] and a name in
//! [`with_unpacker`].
//!
//! A *step* is one group of 32 columns for each lane. A *unit* is the fewest whole blocks that make whole steps.

mod int4;
mod k;
mod small;

pub use int4::{Int4G32, Int4G128, Int4Sym};
pub use k::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};
pub use small::{Iq4Nl, Mxfp4, Nvfp4, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use spillway_ir::{Format, GROUP_COLS};

use super::lanes::{Eight, Lanes};
use crate::simd::{CACHE_LINE, prefetch};

/// A weight is `FACTOR · (scale · code − minimum)`.
pub trait Unpacker {
    const FORMAT: Format;
    const BLOCK_BYTES: usize = Self::FORMAT.block_bytes();
    const BLOCK_GROUPS: usize = Self::FORMAT.block_cols() / GROUP_COLS;
    const SIGNED: bool = true;
    /// Whether each half of a group has its own scale and minimum.
    const HALVED: bool = false;
    /// How many times eight minimums a unit has.
    const MINIMUMS: usize = 0;
    const FACTOR: f32 = 1.0;

    /// A unit's scales from `8 · part` on.
    fn scales<L: Lanes>(lanes: L, unit: &[u8], part: usize) -> Eight;

    /// A unit's minimums from `8 · part` on, and zeros past its end.
    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, _unit: &[u8], _part: usize) -> Eight {
        Eight::splat(lanes, 0.0)
    }

    /// A byte for each column of the groups from `first` on: columns 0–15, then 16–31. If [`Self::HALVED`], columns
    /// 0–7 and 16–23, then 8–15 and 24–31.
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2];
}

/// Evaluates an expression with a format's [`Unpacker`] bound to the type name given, or is `None`.
macro_rules! with_unpacker {
    ($format:expr, |$unpacker:ident| $body:expr) => {
        $crate::integer::unpack::with_unpacker!(@ $format, $unpacker, $body,
            Int4G128, Int4G32, Int4Sym, Nvfp4, Mxfp4, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
            Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs)
    };
    (@ $format:expr, $unpacker:ident, $body:expr, $($name:ident),+) => {
        match $format {
            $(spillway_ir::Format::$name => {
                type $unpacker = $crate::integer::unpack::$name;
                Some($body)
            })+
            _ => None,
        }
    };
}
pub(super) use with_unpacker;

/// One step of a row, as 16-bit integers.
#[derive(Clone, Copy)]
pub struct Step<L: Lanes> {
    pub codes: [L::Ints; 4],
    pub scales: L::Floats,
}

/// Takes a row's steps and minimums. Each comes with its place in the row.
pub trait Sink<L: Lanes> {
    /// # Safety
    ///
    /// The place must be within a row of the length that the sink was made for.
    unsafe fn step(&mut self, index: usize, step: Step<L>);

    /// # Safety
    ///
    /// As for [`Self::step`].
    unsafe fn minimums(&mut self, index: usize, minimums: Eight);
}

#[inline(always)]
pub fn unit_groups<L: Lanes, U: Unpacker>() -> usize {
    L::GROUPS.max(U::BLOCK_GROUPS)
}

/// Unpacks a row, and prefetches as many bytes from `ahead` on. If the row ends within a unit, the last one overlaps
/// the one before.
///
/// # Safety
///
/// The row must hold a unit at least, and be of the length that the sink was made for.
#[inline(always)]
pub unsafe fn walk<L: Lanes, U: Unpacker>(lanes: L, row: &[u8], ahead: usize, sink: &mut impl Sink<L>) {
    let groups = unit_groups::<L, U>();
    let (bytes, steps) = (groups / U::BLOCK_GROUPS * U::BLOCK_BYTES, groups / L::GROUPS);
    for index in 0..row.len().div_ceil(bytes) {
        let start = if bytes == U::BLOCK_BYTES { index * bytes } else { (index * bytes).min(row.len() - bytes) };
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch(ahead + start + line * CACHE_LINE);
        }
        // SAFETY: a row is whole blocks, so the unit and all its places are within it.
        unsafe {
            let unit = row.get_unchecked(start..start + bytes);
            for part in 0..U::MINIMUMS {
                sink.minimums(index * U::MINIMUMS + part, U::minimums(lanes, unit, part));
            }
            let first = U::scales(lanes, unit, 0);
            let scales = match (groups, U::HALVED) {
                (8, true) => [first, U::scales(lanes, unit, 1)],
                (8, false) => [lanes.arrange(first); 2],
                _ => [first; 2],
            };
            // Written out, since each step's offsets and shifts must be constants.
            sink.step(index * steps, step::<L, U>(lanes, unit, scales, 0));
            if steps > 1 {
                sink.step(index * steps + 1, step::<L, U>(lanes, unit, scales, L::GROUPS));
            }
            if steps > 2 {
                sink.step(index * steps + 2, step::<L, U>(lanes, unit, scales, 2 * L::GROUPS));
                sink.step(index * steps + 3, step::<L, U>(lanes, unit, scales, 3 * L::GROUPS));
            }
        }
    }
}

#[inline(always)]
fn step<L: Lanes, U: Unpacker>(lanes: L, unit: &[u8], scales: [Eight; 2], first: usize) -> Step<L> {
    let [front, back] = U::codes(lanes, unit, first);
    let ([a, b], [c, d]) = (lanes.widen(front, U::SIGNED), lanes.widen(back, U::SIGNED));
    let scales = match U::HALVED {
        true => lanes.spread(scales[first / 4], |lane| [2 * (first % 4 + lane), 2 * (first % 4 + lane) + 1]),
        false if U::BLOCK_GROUPS == 8 => lanes.spread(scales[0], |lane| [L::place(first + lane); 2]),
        false => lanes.spread(scales[0], |lane| [first + lane; 2]),
    };
    Step { codes: [a, b, c, d], scales }
}

/// The little-endian number in `len` bytes.
#[inline(always)]
fn number(unit: &[u8], at: usize, len: usize) -> u64 {
    let mut bytes = [0; 8];
    bytes[..len].copy_from_slice(&unit[at..at + len]);
    u64::from_le_bytes(bytes)
}

/// The `len` bytes from `at` on of each block of a step, end to end.
#[inline(always)]
fn fields<L: Lanes, U: Unpacker>(unit: &[u8], at: usize, len: usize) -> u64 {
    let mut fields = 0;
    for block in 0..L::GROUPS / U::BLOCK_GROUPS {
        fields |= number(unit, block * U::BLOCK_BYTES + at, len) << (8 * len * block);
    }
    fields
}

/// The low and the high four bits of each lane's 16 bytes.
#[inline(always)]
fn nibbles<L: Lanes>(lanes: L, unit: &[u8], at: impl Fn(usize) -> usize) -> [L::Ints; 2] {
    let bytes = lanes.gather(unit, at);
    [lanes.field(bytes, |_| 0, 15), lanes.field(bytes, |_| 4, 15)]
}

#[inline(always)]
fn look_up<L: Lanes>(lanes: L, table: [i8; 16], [front, back]: [L::Ints; 2]) -> [L::Ints; 2] {
    let table = lanes.repeat(table);
    [lanes.lookup(table, front), lanes.lookup(table, back)]
}

#[inline(always)]
fn subtract<L: Lanes>(lanes: L, [front, back]: [L::Ints; 2], value: i8) -> [L::Ints; 2] {
    let values = lanes.repeat([value; 16]);
    [lanes.subtract(front, values), lanes.subtract(back, values)]
}

#[inline(always)]
fn join<L: Lanes>(lanes: L, low: [L::Ints; 2], high: [L::Ints; 2], shift: i32) -> [L::Ints; 2] {
    [lanes.join(low[0], high[0], shift), lanes.join(low[1], high[1], shift)]
}
