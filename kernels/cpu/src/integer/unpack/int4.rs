//! INT4 blocks. Zero points are taken off the codes as integers, so there are no minimums.

use spillway_ir::{Format, Int4Group};

use super::{Unpacker, fields, nibbles, number, subtract};
use crate::integer::lanes::{Eight, Lanes};

const ZERO_BITS: u8 = Int4Group::ZERO_BITS as u8;
const SCALE_BITS: u32 = !Int4Group::ZERO_BITS;

pub struct Int4G128;

impl Unpacker for Int4G128 {
    const FORMAT: Format = Format::Int4G128;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::splat(lanes, f32::from_bits(number(unit, 0, 4) as u32 & SCALE_BITS))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        subtract(lanes, nibbles(lanes, unit, |lane| 4 + 16 * (first + lane)), (unit[0] & ZERO_BITS).cast_signed())
    }
}

pub struct Int4G32;

impl Unpacker for Int4G32 {
    const FORMAT: Format = Format::Int4G32;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        let mut headers = [0; 4];
        for (block, header) in headers.iter_mut().enumerate().take(L::GROUPS) {
            *header = number(unit, 20 * block, 4) as i32;
        }
        Eight::f32s(lanes, headers, SCALE_BITS)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        let first_bytes = lanes.lookup(lanes.gather(unit, |lane| 20 * lane), lanes.repeat([0; 16]));
        let zeros = lanes.field(first_bytes, |_| 0, ZERO_BITS);
        let [front, back] = nibbles(lanes, unit, |lane| 20 * lane + 4);
        [lanes.subtract(front, zeros), lanes.subtract(back, zeros)]
    }
}

pub struct Int4Sym;

impl Unpacker for Int4Sym {
    const FORMAT: Format = Format::Int4Sym;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::bf16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        subtract(lanes, nibbles(lanes, unit, |lane| 18 * lane + 2), Int4Group::MIDDLE.cast_signed())
    }
}
