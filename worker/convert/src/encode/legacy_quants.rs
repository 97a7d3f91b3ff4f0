//! Blocks of 32 columns with an f16 scale. Their bytes are those that other GGUF writers give, ties and all.

use super::{F16_LIMIT, byte, clamp_all, inverse, largest, planes, put_f16, rounded};

type Block = [f32; 32];

/// The whole part of a value from 0 to a little past `top`, and no more than `top`.
#[inline(always)]
fn truncated(value: f32, top: f32) -> u8 {
    let nearest = rounded(value);
    let whole = if nearest > value { nearest - 1.0 } else { nearest };
    byte(if whole < top { whole } else { top })
}

/// Writes the scale. Code 0 stands for the value of the largest magnitude, and the middle code for zero.
#[inline(always)]
fn centred(values: &Block, levels: f32, out: &mut [u8]) -> [u8; 32] {
    let values = clamp_all(values, F16_LIMIT);
    let most = largest(&values);
    let scale = values.iter().find(|value| value.abs() == most).unwrap_or(&0.0) / (-levels / 2.0);
    put_f16(scale, out);
    let per_scale = inverse(scale);
    values.map(|value| truncated(value * per_scale + (levels / 2.0 + 0.5), levels - 1.0))
}

/// Writes the scale and the offset. The codes run from the least value to the greatest.
#[inline(always)]
fn spanned(values: &Block, top: f32, out: &mut [u8]) -> [u8; 32] {
    let values = clamp_all(values, F16_LIMIT);
    let (low, high) = values.iter().fold((values[0], values[0]), |(low, high), &value| {
        (if value < low { value } else { low }, if value > high { value } else { high })
    });
    let scale = (high - low) / top;
    put_f16(scale, out);
    put_f16(low, &mut out[2..]);
    let per_scale = inverse(scale);
    values.map(|value| truncated((value - low) * per_scale + 0.5, top))
}

fn five_bits(codes: &[u8; 32], out: &mut [u8]) {
    planes::<1, 1>(codes, 4, &mut out[..4]);
    planes::<4, 16>(codes, 0, &mut out[4..]);
}

pub fn q4_0(values: &Block, out: &mut [u8; 18]) {
    planes::<4, 16>(&centred(values, 16.0, out), 0, &mut out[2..]);
}

pub fn q4_1(values: &Block, out: &mut [u8; 20]) {
    planes::<4, 16>(&spanned(values, 15.0, out), 0, &mut out[4..]);
}

pub fn q5_0(values: &Block, out: &mut [u8; 22]) {
    five_bits(&centred(values, 32.0, out), &mut out[2..]);
}

pub fn q5_1(values: &Block, out: &mut [u8; 24]) {
    five_bits(&spanned(values, 31.0, out), &mut out[4..]);
}

pub fn q8_0(values: &Block, out: &mut [u8; 34]) {
    let values = clamp_all(values, F16_LIMIT);
    let scale = largest(&values) / 127.0;
    put_f16(scale, out);
    let per_scale = inverse(scale);
    for (out, value) in out[2..].iter_mut().zip(values) {
        let (size, nearest) = ((value * per_scale).abs(), rounded((value * per_scale).abs()));
        // Ties go away from zero.
        *out = byte(if size - nearest == 0.5 { nearest + 1.0 } else { nearest }.copysign(value));
    }
}
