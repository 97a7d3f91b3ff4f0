//! Blocks of 32 or 64 columns, of which a step takes several.

use spillway_ir::Format;
use spillway_ir::codebooks::{E2M1_DOUBLED, IQ4};

use super::{Unpacker, fields, join, look_up, nibbles, subtract};
use crate::integer::lanes::{Eight, Lanes};

/// Turns offsets into minimums.
const F16_SIGNS: u64 = 0x8000_8000_8000_8000;

/// From blocks that end in a fifth bit for each column, and then the other four.
#[inline(always)]
fn five_bits<L: Lanes>(lanes: L, unit: &[u8], block_bytes: usize) -> [L::Ints; 2] {
    let words = lanes.gather(unit, |lane| (lane + 1) * block_bytes - 20);
    let masks = lanes.repeat([1, 2, 4, 8, 16, 32, 64, -128, 1, 2, 4, 8, 16, 32, 64, -128]);
    let front = lanes.lookup(words, lanes.repeat([0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1]));
    let back = lanes.lookup(words, lanes.repeat([2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3]));
    let low = nibbles(lanes, unit, |lane| (lane + 1) * block_bytes - 16);
    join(lanes, low, [lanes.has_bits(front, masks), lanes.has_bits(back, masks)], 4)
}

pub struct Q2_0;

impl Unpacker for Q2_0 {
    const FORMAT: Format = Format::Q2_0;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        let of_blocks = fields::<L, Self>(unit, 0, 2);
        // Each of a block's two groups gets its scale.
        Eight::f16s(lanes, (of_blocks & 0xffff | of_blocks >> 16 << 32) * 0x1_0001)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        let bytes = lanes.gather(unit, |lane| lane / 2 * 18 + 2);
        subtract(lanes, [two_bits(lanes, bytes, 0), two_bits(lanes, bytes, 1)], 1)
    }
}

/// The codes of one half of each lane's group, from the 16 bytes of its block.
#[inline(always)]
fn two_bits<L: Lanes>(lanes: L, bytes: L::Ints, half: usize) -> L::Ints {
    const BYTE_OF_COLUMN: [u8; 64] = {
        let (mut bytes, mut col) = ([0; 64], 0);
        while col < 64 {
            bytes[col] = col as u8 / 4;
            col += 1;
        }
        bytes
    };
    let own = lanes.lookup(bytes, lanes.gather(&BYTE_OF_COLUMN, |lane| lane % 2 * 32 + half * 16));
    let low = lanes.repeat([1, 4, 16, 64, 1, 4, 16, 64, 1, 4, 16, 64, 1, 4, 16, 64]);
    let high = lanes.repeat([2, 8, 32, -128, 2, 8, 32, -128, 2, 8, 32, -128, 2, 8, 32, -128]);
    lanes.join(lanes.has_bits(own, low), lanes.has_bits(own, high), 1)
}

pub struct Q4_0;

impl Unpacker for Q4_0 {
    const FORMAT: Format = Format::Q4_0;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        subtract(lanes, nibbles(lanes, unit, |lane| 18 * lane + 2), 8)
    }
}

pub struct Q4_1;

impl Unpacker for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const SIGNED: bool = false;
    const MINIMUMS: usize = 1;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 2, 2) ^ F16_SIGNS)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        nibbles(lanes, unit, |lane| 20 * lane + 4)
    }
}

pub struct Q5_0;

impl Unpacker for Q5_0 {
    const FORMAT: Format = Format::Q5_0;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        subtract(lanes, five_bits(lanes, unit, 22), 16)
    }
}

pub struct Q5_1;

impl Unpacker for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const SIGNED: bool = false;
    const MINIMUMS: usize = 1;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 2, 2) ^ F16_SIGNS)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        five_bits(lanes, unit, 24)
    }
}

pub struct Q8_0;

impl Unpacker for Q8_0 {
    const FORMAT: Format = Format::Q8_0;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        [lanes.gather(unit, |lane| 34 * lane + 2), lanes.gather(unit, |lane| 34 * lane + 18)]
    }
}

pub struct Iq4Nl;

impl Unpacker for Iq4Nl {
    const FORMAT: Format = Format::Iq4Nl;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::f16s(lanes, fields::<L, Self>(unit, 0, 2))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        look_up(lanes, IQ4, nibbles(lanes, unit, |lane| 18 * lane + 2))
    }
}

pub struct Mxfp4;

impl Unpacker for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::half_e8m0s(lanes, fields::<L, Self>(unit, 0, 1))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        look_up(lanes, E2M1_DOUBLED, nibbles(lanes, unit, |lane| 17 * lane + 1))
    }
}

pub struct Nvfp4;

impl Unpacker for Nvfp4 {
    const FORMAT: Format = Format::Nvfp4;
    const HALVED: bool = true;
    const FACTOR: f32 = 128.0;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        Eight::e4m3s(lanes, fields::<L, Self>(unit, 0, 4))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> [L::Ints; 2] {
        look_up(lanes, E2M1_DOUBLED, nibbles(lanes, unit, |lane| lane / 2 * 36 + 4 + lane % 2 * 16))
    }
}
