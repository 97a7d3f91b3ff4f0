//! I-quants. Blocks of 256 columns, where each run of 4 or 8 is an entry of a codebook.

use half::f16;

use super::codebooks::{IQ1, IQ1_SHIFT, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::{GROUP_COLS, Group, f16_at, field, u16_at, u32_at};

/// Builds a group from its four runs of 8 columns.
#[inline(always)]
fn by_runs(fill: impl Fn(usize, &mut [f32; 8])) -> Group {
    let mut group = [0.0; GROUP_COLS];
    group.as_chunks_mut().0.iter_mut().enumerate().for_each(|(index, out)| fill(index, out));
    group
}

/// Each run is a scale, magnitudes, and a bit for each negative column.
fn signed(run: impl Fn(usize) -> (f32, [i8; 8], u8)) -> Group {
    by_runs(|index, out| {
        let (scale, magnitudes, signs) = run(index);
        for (col, (out, magnitude)) in out.iter_mut().zip(magnitudes).enumerate() {
            // A branch on a sign would be mispredicted half the time.
            let sign = u32::from(signs) << (31 - col) & 1 << 31;
            *out = f32::from_bits((scale * f32::from(magnitude)).to_bits() ^ sign);
        }
    })
}

/// Eight signs from the low seven bits. The last makes the number of negative columns even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 0x7f;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// The block's leading f16 times `2 · code + 1`.
fn odd_scale(block: &[u8], code: u8) -> f32 {
    f16_at(block, 0) * f32::from(2 * code + 1)
}

fn index(low: u8, high: u8) -> usize {
    usize::from(high) << 8 | usize::from(low)
}

fn joined(halves: [[i8; 4]; 2]) -> [i8; 8] {
    let [[a, b, c, d], [e, f, g, h]] = halves;
    [a, b, c, d, e, f, g, h]
}

/// `scale: f16, (entries: [u8; 4], signs: [u7; 4], scale: u4) × 8`
pub fn iq2_xxs(block: &[u8], group: usize) -> Group {
    let (entries, word) = (&block[2 + 8 * group..], u32_at(block, 6 + 8 * group));
    let scale = odd_scale(block, (word >> 28) as u8) / 8.0;
    signed(|run| (scale, IQ2_XXS[usize::from(entries[run])], even_signs(word >> (7 * run))))
}

/// `scale: f16, (entry: u9, signs: u7) × 32, scales: [u4; 16]`
pub fn iq2_xs(block: &[u8], group: usize) -> Group {
    signed(|run| {
        let word = u16_at(block, 2 + 8 * group + 2 * run);
        let scale = odd_scale(block, field(block, 66 + group, 4, run / 2)) / 8.0;
        (scale, IQ2_XS[usize::from(word & 511)], even_signs(u32::from(word >> 9)))
    })
}

/// `scale: f16, entries_low: [u8; 32], signs: [u8; 32], entries_high: [u2; 32], scales: [u4; 16]`
pub fn iq2_s(block: &[u8], group: usize) -> Group {
    signed(|run| {
        let entry = index(block[2 + 4 * group + run], field(block, 66 + group, 2, run));
        (odd_scale(block, field(block, 74 + group, 4, run / 2)) / 8.0, IQ2_S[entry], block[34 + 4 * group + run])
    })
}

/// `scale: f16, entries: [u8; 64], (signs: [u7; 4], scale: u4) × 8`
pub fn iq3_xxs(block: &[u8], group: usize) -> Group {
    let word = u32_at(block, 66 + 4 * group);
    let scale = odd_scale(block, (word >> 28) as u8) / 4.0;
    let entry = |at: usize| IQ3_XXS[usize::from(block[2 + 8 * group + at])];
    signed(|run| (scale, joined([entry(2 * run), entry(2 * run + 1)]), even_signs(word >> (7 * run))))
}

/// `scale: f16, entries_low: [u8; 64], entries_high: [u1; 64], signs: [u8; 32], scales: [u4; 8]`
pub fn iq3_s(block: &[u8], group: usize) -> Group {
    let scale = odd_scale(block, field(block, 106, 4, group));
    let entry = |at| IQ3_S[index(block[2 + 8 * group + at], field(block, 66 + group, 1, at))];
    signed(|run| (scale, joined([entry(2 * run), entry(2 * run + 1)]), block[74 + 4 * group + run]))
}

/// Each run is a scale, an entry, and whether it is shifted down or up.
fn shifted(run: impl Fn(usize) -> (f32, usize, bool)) -> Group {
    by_runs(|index, out| {
        let (scale, entry, down) = run(index);
        let shift = [IQ1_SHIFT, -IQ1_SHIFT][usize::from(down)];
        out.iter_mut().zip(&IQ1[entry]).for_each(|(out, &value)| *out = scale * (f32::from(value) + shift));
    })
}

/// `scale: f16, entries_low: [u8; 32], (entries_high: [u3; 4], scale: u3, down: u1) × 8`
pub fn iq1_s(block: &[u8], group: usize) -> Group {
    let word = u16_at(block, 34 + 2 * group);
    let scale = odd_scale(block, (word >> 12) as u8 & 7);
    shifted(|run| (scale, index(block[2 + 4 * group + run], (word >> (3 * run)) as u8 & 7), word >> 15 == 1))
}

/// `entries_low: [u8; 32], (entry_high: u3, down: u1) × 32, (scales: [u3; 4], a quarter of an f16 scale) × 4`
pub fn iq1_m(block: &[u8], group: usize) -> Group {
    let word = |index: usize| u16_at(block, 48 + 2 * index);
    let scale = f16::from_bits((0..4).map(|index| word(index) >> 12 << (4 * index)).sum()).to_f32();
    shifted(|run| {
        let code = word(group / 2) >> (6 * (group % 2) + 3 * (run / 2)) & 7;
        let high = field(block, 32 + 2 * group, 4, run);
        (scale * f32::from(2 * code + 1), index(block[4 * group + run], high & 7), high >= 8)
    })
}
