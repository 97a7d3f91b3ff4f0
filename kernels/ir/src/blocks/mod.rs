//! Reference dequantization: what the bytes of each block format mean. The unit is a group: 32 columns, of which a
//! block has 1, 2, 4 or 8.

pub mod codebooks;
mod int4;
mod k;
mod lattice;
mod small;
mod ternary;

use std::array;

use half::f16;

pub use self::int4::Int4Group;
use crate::Format;

pub const GROUP_COLS: usize = 32;

type Group = [f32; GROUP_COLS];

/// Takes a block and the index of a group within it.
type Decoder = fn(&[u8], usize) -> Group;

impl Format {
    /// The columns from `32 · group` on of a row in a block format, without the scales that are kept beside rows.
    ///
    /// # Panics
    /// For the float and FP8 formats, which have no blocks.
    pub fn decode_group(self, row: &[u8], group: usize) -> [f32; GROUP_COLS] {
        let (decode, groups, bytes) = (self.decoder(), self.block_cols() / GROUP_COLS, self.block_bytes());
        decode(&row[group / groups * bytes..][..bytes], group % groups)
    }

    /// [`Self::decode_group`] for every group of some whole blocks.
    pub fn decode_blocks(self, blocks: &[u8], out: &mut [f32]) {
        let decode = self.decoder();
        for (block, out) in blocks.chunks_exact(self.block_bytes()).zip(out.chunks_mut(self.block_cols())) {
            for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                *out = decode(block, group);
            }
        }
    }

    fn decoder(self) -> Decoder {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8Block | Self::Fp8Row => panic!("{self:?} has no blocks"),
            Self::Int4G128 | Self::Int4G32 => int4::asymmetric,
            Self::Int4Sym => int4::symmetric,
            Self::Nvfp4Half => small::nvfp4::<1>,
            Self::Nvfp4 => small::nvfp4::<2>,
            Self::Mxfp8 => small::mxfp8,
            Self::Mxfp4 => small::mxfp4,
            Self::Q4_0 => small::q4_0,
            Self::Q4_1 => small::q4_1,
            Self::Q5_0 => small::q5_0,
            Self::Q5_1 => small::q5_1,
            Self::Q8_0 => small::q8_0,
            Self::Iq4Nl => small::iq4_nl,
            Self::Q2K => k::q2_k,
            Self::Q3K => k::q3_k,
            Self::Q4K => k::q4_k,
            Self::Q5K => k::q5_k,
            Self::Q6K => k::q6_k,
            Self::Iq4Xs => k::iq4_xs,
            Self::Iq3S => lattice::iq3_s,
            Self::Iq3Xxs => lattice::iq3_xxs,
            Self::Iq2S => lattice::iq2_s,
            Self::Iq2Xs => lattice::iq2_xs,
            Self::Iq2Xxs => lattice::iq2_xxs,
            Self::Iq1M => lattice::iq1_m,
            Self::Iq1S => lattice::iq1_s,
            Self::Tq1_0 => ternary::tq1_0,
            Self::Q2_0 => ternary::q2_0,
            Self::Tq2_0 => ternary::tq2_0,
            Self::Tq3_1S => ternary::tq3_1s,
        }
    }
}

/// Inlined, so that a column's place in the block is worked out while compiling.
#[inline(always)]
fn columns(value: impl Fn(usize) -> f32) -> Group {
    let mut group = [0.0; GROUP_COLS];
    for (half, out) in group.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        for (col, out) in out.iter_mut().enumerate() {
            *out = value(16 * half + col);
        }
    }
    group
}

/// Field `index` of those of `width` bits that start at byte `at`, lowest bits first. The width divides 8.
#[inline(always)]
fn field(block: &[u8], at: usize, width: usize, index: usize) -> u8 {
    block[at + index * width / 8] >> (index * width % 8) & u8::MAX >> (8 - width)
}

/// A group's codes of `width` bits, in runs of `run` bytes from byte `at` on. The lowest bits of a run's bytes are the
/// first `run` columns, their next bits the next columns, and so on.
#[inline(always)]
fn planes(block: &[u8], at: usize, width: usize, run: usize, group: usize) -> [u8; GROUP_COLS] {
    let (mut codes, len, planes) = ([0; GROUP_COLS], run.min(GROUP_COLS), 8 / width);
    for (index, out) in codes.chunks_exact_mut(len).enumerate() {
        let col = GROUP_COLS * group + len * index;
        let (bytes, shift) = (&block[at + col / (run * planes) * run + col % run..][..len], col / run % planes * width);
        out.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte >> shift & u8::MAX >> (8 - width));
    }
    codes
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array::from_fn(|index| block[at + index]))
}

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}
