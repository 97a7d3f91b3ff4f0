//! INT4 blocks. Zero points are taken off the codes as integers, so there are no minimums.

use spillway_ir::{Format, Int4Group};

use super::{Unpacker, nibbles, number, subtract};
use crate::integer::lanes::{Eight, Lanes};

const SCALE_BITS: u32 = !Int4Group::ZERO_BITS;

#[inline(always)]
fn zero_point(header: u8) -> u8 {
    header & Int4Group::ZERO_BITS as u8
}

/// The number in the first `len` bytes of each block of a step, then zeros.
#[inline(always)]
fn headers<L: Lanes, U: Unpacker>(unit: &[u8], len: usize) -> [u32; 4] {
    let header = |block: usize| if block < L::GROUPS { number(unit, block * U::BLOCK_BYTES, len) as u32 } else { 0 };
    [header(0), header(1), header(2), header(3)]
}

pub struct Int4G128;

impl Unpacker for Int4G128 {
    const FORMAT: Format = Format::Int4G128;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::splat(lanes, f32::from_bits(number(unit, 0, 4) as u32 & SCALE_BITS))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        subtract(lanes, nibbles(lanes, unit, |lane| 4 + 16 * (first + lane)), zero_point(unit[0]).cast_signed())
    }
}

pub struct Int4G32;

impl Unpacker for Int4G32 {
    const FORMAT: Format = Format::Int4G32;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        let [a, b, c, d] = headers::<L, Self>(unit, 4);
        Eight::f32s(lanes, [a & SCALE_BITS, b & SCALE_BITS, c & SCALE_BITS, d & SCALE_BITS])
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        /// −15 to 15. The 16 from `15 − zero` on are what the codes stand for.
        const LEVELS: [u8; 31] = {
            let (mut levels, mut index) = ([0; 31], 0);
            while index < 31 {
                levels[index] = (index as u8).wrapping_sub(15);
                index += 1;
            }
            levels
        };
        let tables = lanes.gather(&LEVELS, |lane| usize::from(15 - zero_point(unit[20 * lane])));
        let [front, back] = nibbles(lanes, unit, |lane| 20 * lane + 4);
        [lanes.lookup(tables, front), lanes.lookup(tables, back)]
    }
}

pub struct Int4Sym;

impl Unpacker for Int4Sym {
    const FORMAT: Format = Format::Int4Sym;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        let [a, b, c, d] = headers::<L, Self>(unit, 2);
        Eight::f32s(lanes, [a << 16, b << 16, c << 16, d << 16])
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        subtract(lanes, nibbles(lanes, unit, |lane| 18 * lane + 2), Int4Group::MIDDLE.cast_signed())
    }
}
