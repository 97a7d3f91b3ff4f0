//! The INT4 of GPTQ, AWQ and compressed-tensors. A block is a header, and then the codes of each group as in Q4_0.

use std::array::from_fn;

use super::{Group, columns, planes, u16_at, u32_at};
use crate::Format;

/// 32 weights, each of which is `(code − zero) · scale`.
#[derive(Clone, Copy)]
pub struct Int4Group {
    pub scale: f32,
    pub zero: u8,
    /// Byte j holds codes j and j + 16.
    pub codes: [u8; 16],
}

impl Int4Group {
    /// The zero point of symmetric weights.
    pub const MIDDLE: u8 = 8;
    /// Where a header of four bytes has the zero point. The rest is the scale, as an f32 that lacks these bits, so it
    /// holds any f16 and any bf16.
    pub const ZERO_BITS: u32 = 15;

    /// One of the groups of a block in an INT4 format.
    #[inline(always)]
    pub fn read(format: Format, block: &[u8], group: usize) -> Self {
        let (header, at) = match format {
            Format::Int4Sym => (u32::from(u16_at(block, 0)) << 16 | u32::from(Self::MIDDLE), 2),
            _ => (u32_at(block, 0), 4),
        };
        let (scale, zero) = (f32::from_bits(header & !Self::ZERO_BITS), (header & Self::ZERO_BITS) as u8);
        Self { scale, zero, codes: from_fn(|index| block[at + 16 * group + index]) }
    }

    /// Writes the header of a block in an INT4 format, and gives the room for its codes.
    #[inline(always)]
    pub fn write_header(format: Format, scale: f32, zero: u8, block: &mut [u8]) -> &mut [u8] {
        let header = (scale.to_bits() & !Self::ZERO_BITS | u32::from(zero)).to_le_bytes();
        let header = if format == Format::Int4Sym { &header[2..] } else { &header };
        let (front, codes) = block.split_at_mut(header.len());
        front.copy_from_slice(header);
        codes
    }

    #[inline(always)]
    fn values(self) -> Group {
        let codes = planes(&self.codes, 0, 4, 16, 0);
        columns(|col| self.scale * (f32::from(codes[col]) - f32::from(self.zero)))
    }
}

/// `scale: 28 bits, zero: u4`, then the codes of one group or four.
pub fn asymmetric(block: &[u8], group: usize) -> Group {
    Int4Group::read(Format::Int4G32, block, group).values()
}

/// `scale: bf16, codes: [u4; 32]`
pub fn symmetric(block: &[u8], group: usize) -> Group {
    Int4Group::read(Format::Int4Sym, block, group).values()
}
