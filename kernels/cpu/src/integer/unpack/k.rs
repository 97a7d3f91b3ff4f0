//! Blocks of 256 columns, each of which is a unit.

use spillway_ir::codebooks::IQ4;
use spillway_ir::{Format, GROUP_COLS};

use super::{Unpacker, join, look_up, nibbles, number, subtract};
use crate::integer::lanes::{Eight, Lanes};

/// One in each byte.
const BYTES: u64 = u64::MAX / 255;

#[inline(always)]
fn f16_at<L: Lanes>(lanes: L, unit: &[u8], at: usize) -> Eight {
    Eight::splat_f16(lanes, number(unit, at, 2) as u16)
}

/// Fields of `width` bits in runs of `run` bytes from `at` on. A run's lowest fields come first, then its next ones.
#[inline(always)]
fn planes<L: Lanes>(lanes: L, unit: &[u8], at: usize, width: usize, run: usize, first: usize) -> [L::Ints; 2] {
    let (col, mask) = (|lane: usize| (first + lane) * GROUP_COLS, (1 << width) - 1);
    let start = |lane| at + col(lane) / (run * 8 / width) * run + col(lane) % run;
    let shift = |lane| col(lane) / run * width % 8;
    let (front, back) = (lanes.gather(unit, start), lanes.gather(unit, |lane| start(lane) + 16));
    [lanes.field(front, shift, mask), lanes.field(back, shift, mask)]
}

/// The scales (0) or the minimums (1) of Q4_K and Q5_K.
#[inline(always)]
fn six_bit_scales<L: Lanes>(lanes: L, unit: &[u8], which: usize) -> Eight {
    let (front, rest) = (number(unit, 4 + 4 * which, 4) as u32, number(unit, 12, 4) as u32);
    let back = (rest >> (4 * which) & 0x0f0f_0f0f) | (front >> 2 & 0x3030_3030);
    f16_at(lanes, unit, 2 * which) * Eight::i8s(lanes, u64::from(front & 0x3f3f_3f3f) | u64::from(back) << 32)
}

pub struct Q2K;

impl Unpacker for Q2K {
    const FORMAT: Format = Format::Q2K;
    const SIGNED: bool = false;
    const HALVED: bool = true;
    const MINIMUMS: usize = 2;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], part: usize) -> Eight {
        f16_at(lanes, unit, 80) * Eight::i8s(lanes, number(unit, 8 * part, 8) & (15 * BYTES))
    }

    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, unit: &[u8], part: usize) -> Eight {
        f16_at(lanes, unit, 82) * Eight::i8s(lanes, number(unit, 8 * part, 8) >> 4 & (15 * BYTES))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        lanes.interleave(planes(lanes, unit, 16, 2, 32, first))
    }
}

pub struct Q3K;

impl Unpacker for Q3K {
    const FORMAT: Format = Format::Q3K;
    const HALVED: bool = true;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], part: usize) -> Eight {
        let (low, high) = (number(unit, 96, 8) >> (4 * part), number(unit, 104, 4) >> (4 * part));
        let codes = (low & (15 * BYTES)) | ((high | high >> 2 << 32) & (3 * BYTES)) << 4;
        f16_at(lanes, unit, 108) * (Eight::i8s(lanes, codes) - Eight::splat(lanes, 32.0))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        let (low, high) = (planes(lanes, unit, 32, 2, 32, first), planes(lanes, unit, 0, 1, 32, first));
        lanes.interleave(subtract(lanes, join(lanes, low, high, 2), 4))
    }
}

pub struct Q4K;

impl Unpacker for Q4K {
    const FORMAT: Format = Format::Q4K;
    const SIGNED: bool = false;
    const MINIMUMS: usize = 1;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        six_bit_scales(lanes, unit, 0)
    }

    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        six_bit_scales(lanes, unit, 1)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        planes(lanes, unit, 16, 4, 32, first)
    }
}

pub struct Q5K;

impl Unpacker for Q5K {
    const FORMAT: Format = Format::Q5K;
    const SIGNED: bool = false;
    const MINIMUMS: usize = 1;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        six_bit_scales(lanes, unit, 0)
    }

    #[inline(always)]
    fn minimums<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        six_bit_scales(lanes, unit, 1)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        join(lanes, planes(lanes, unit, 48, 4, 32, first), planes(lanes, unit, 16, 1, 32, first), 4)
    }
}

pub struct Q6K;

impl Unpacker for Q6K {
    const FORMAT: Format = Format::Q6K;
    const HALVED: bool = true;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], part: usize) -> Eight {
        f16_at(lanes, unit, 208) * Eight::i8s(lanes, number(unit, 192 + 8 * part, 8))
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        let (low, high) = (planes(lanes, unit, 0, 4, 64, first), planes(lanes, unit, 128, 2, 32, first));
        lanes.interleave(subtract(lanes, join(lanes, low, high, 4), 32))
    }
}

pub struct Iq4Xs;

impl Unpacker for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;

    #[inline(always)]
    fn scales<L: Lanes>(lanes: L, unit: &[u8], _: usize) -> Eight {
        let low = Eight::fields(lanes, number(unit, 4, 4) as u32, 4) - Eight::splat(lanes, 32.0);
        let high = Eight::fields(lanes, number(unit, 2, 2) as u32, 2);
        f16_at(lanes, unit, 0) * high.mul_add(Eight::splat(lanes, 16.0), low)
    }

    #[inline(always)]
    fn codes<L: Lanes>(lanes: L, unit: &[u8], first: usize) -> [L::Ints; 2] {
        look_up(lanes, IQ4, nibbles(lanes, unit, |lane| 8 + 16 * (first + lane)))
    }
}
