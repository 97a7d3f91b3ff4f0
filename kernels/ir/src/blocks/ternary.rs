//! The ternary formats, and TQ3_1S, which shares only their name.

use super::codebooks::{TQ3_LEVELS, TQ3_NEGATED};
use super::{GROUP_COLS, Group, columns, f16_at, planes, u32_at};

/// Runs of 32, 16 and 4 bytes, then `scale: f16`. A byte is a fraction of 256 whose leading digits in base 3 are codes:
/// five, or four in the last run. A run's first digits come first, then its second ones.
pub fn tq1_0(block: &[u8], group: usize) -> Group {
    let scale = f16_at(block, 52);
    columns(|col| {
        let (at, run, col) = match 32 * group + col {
            col @ ..160 => (0, 32, col),
            col @ ..240 => (32, 16, col - 160),
            col => (48, 4, col - 240),
        };
        let fraction = block[at + col % run].wrapping_mul([1, 3, 9, 27, 81][col / run]);
        scale * (f32::from((3 * u16::from(fraction)) >> 8) - 1.0)
    })
}

/// `codes: [u2; 256], scale: f16`
pub fn tq2_0(block: &[u8], group: usize) -> Group {
    let (scale, codes) = (f16_at(block, 64), planes(block, 0, 2, 32, group));
    columns(|col| scale * (f32::from(codes[col]) - 1.0))
}

/// `scale: f16, codes: [u2; 64]`, in the order of their columns. The fourth code stands for 2.
pub fn q2_0(block: &[u8], group: usize) -> Group {
    let scale = f16_at(block, 0);
    columns(|col| scale * (f32::from(block[2 + 8 * group + col / 4] >> (col % 4 * 2) & 3) - 1.0))
}

/// `scales: [f16; 2], codes: [u3; 32]`. The codes give the weights' Hadamard transform, after some were negated.
pub fn tq3_1s(block: &[u8], _: usize) -> Group {
    let scales = [f16_at(block, 0), f16_at(block, 2)];
    // Each word ends with the three bytes that hold eight codes.
    let code = |col: usize| u32_at(block, 3 + col / 8 * 3) >> (8 + col % 8 * 3) & 7;
    let mut values: Group = columns(|col| scales[col / 16] * TQ3_LEVELS[code(col) as usize]);
    for bit in [1, 2, 4, 8, 16] {
        values = columns(|col| values[col & !bit] + if col & bit == 0 { values[col | bit] } else { -values[col] });
    }
    let size = (GROUP_COLS as f32).sqrt().recip();
    columns(|col| values[col] * if TQ3_NEGATED >> col & 1 == 1 { -size } else { size })
}
