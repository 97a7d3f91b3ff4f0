//! Floats of 8 and 4 bits under shared scales: block FP8, NVFP4 and MXFP4.

use spillway_ir::{FP8_BLOCK, Format, e4m3, to_e4m3};

use super::{clamp_all, clamp_finite, each, inverse, largest, planes};

const E4M3_MAX: f32 = 448.0;
const E2M1_MAX: f32 = 6.0;
/// Leaves room for a scale to round up.
const LIMIT: f32 = f32::MAX / 4.0;

/// The nearest code, and the one nearer to zero in a tie.
#[inline(always)]
fn to_e2m1(value: f32) -> u8 {
    let code: u8 = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].iter().map(|&half| u8::from(value.abs() > half)).sum();
    code | u8::from(value < -0.25) << 3
}

/// Encodes up to 128 whole rows as block FP8, with a scale to multiply by for every 128 columns.
pub fn fp8_band(values: &[f32], cols: usize, codes: &mut [u8], scales: &mut [f32]) {
    let whole = values.len().is_multiple_of(cols) && values.len() <= FP8_BLOCK * cols;
    assert!(whole && codes.len() == values.len() && scales.len() == cols.div_ceil(FP8_BLOCK), "a band must be whole");
    scales.fill(0.0);
    for row in values.chunks(cols) {
        scales.iter_mut().zip(row.chunks(FP8_BLOCK)).for_each(|(most, part)| *most = most.max(largest(part)));
    }
    scales.iter_mut().for_each(|scale| *scale = scale_for(*scale, E4M3_MAX));
    for (row, codes) in values.chunks(cols).zip(codes.chunks_mut(cols)) {
        for ((part, codes), scale) in row.chunks(FP8_BLOCK).zip(codes.chunks_mut(FP8_BLOCK)).zip(&*scales) {
            codes.iter_mut().zip(part).for_each(|(code, &value)| *code = to_e4m3(clamp_finite(value, LIMIT) / scale));
        }
    }
}

/// What brings `top` to `largest`. It is never zero, since readers divide by it.
fn scale_for(largest: f32, top: f32) -> f32 {
    if largest > 0.0 { (largest.min(LIMIT) / top).max(f32::MIN_POSITIVE) } else { 1.0 }
}

/// The scale, to multiply by, of an NVFP4 matrix with this [`largest`] magnitude.
pub fn nvfp4_global_scale(largest: f32) -> f32 {
    scale_for(largest, E4M3_MAX * E2M1_MAX)
}

#[inline(always)]
fn nvfp4_group(values: &[f32; 16], global_scale: f32) -> (u8, [u8; 16]) {
    let values = clamp_all(values, LIMIT);
    // A scale of zero would give NaN in readers that quantize again.
    let scale = to_e4m3(largest(&values) / E2M1_MAX / global_scale).max(1);
    let per_scale = inverse(e4m3(scale) * global_scale);
    (scale, values.map(|value| to_e2m1(value * per_scale)))
}

/// Encodes whole blocks of [`Format::Nvfp4`], which are GGUF's.
pub fn nvfp4(values: &[f32], global_scale: f32, out: &mut [u8]) {
    each(values, out, |values: &[f32; 64], out: &mut [u8; 36]| {
        for (index, values) in values.as_chunks().0.iter().enumerate() {
            let codes;
            (out[index], codes) = nvfp4_group(values, global_scale);
            planes::<4, 8>(&codes, 0, &mut out[4 + 8 * index..]);
        }
    });
}

#[inline(always)]
fn mxfp4_group(values: &[f32; 32]) -> (u8, [u8; 32]) {
    let values = clamp_all(values, LIMIT);
    // The largest value lands between 4 and 8, as the OCP's specification has it. The cast takes zero's −∞ to 0.
    let scale = (largest(&values).log2().floor() + 125.0) as u8;
    let per_scale = f32::from_bits((254 - u32::from(scale)) << 23);
    (scale, values.map(|value| to_e2m1(value * per_scale)))
}

pub fn mxfp4(values: &[f32; 32], out: &mut [u8; 17]) {
    let codes;
    (out[0], codes) = mxfp4_group(values);
    planes::<4, 16>(&codes, 0, &mut out[1..]);
}

/// The codes and the scales of NVFP4's or MXFP4's blocks. A block's byte holds a value from each half of a
/// group, and one of these, as in safetensors, two neighbours.
pub fn split_blocks(format: Format, blocks: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let code_bytes = format.block_cols() / 2;
    let scale_bytes = format.block_bytes() - code_bytes;
    let (mut codes, mut scales) = (Vec::with_capacity(blocks.len()), Vec::new());
    for block in blocks.chunks_exact(format.block_bytes()) {
        scales.extend(&block[..scale_bytes]);
        for group in block[scale_bytes..].chunks_exact(code_bytes / scale_bytes) {
            let (pairs, _) = group.as_chunks();
            codes.extend(pairs.iter().map(|[even, odd]| even & 0x0f | odd << 4));
            codes.extend(pairs.iter().map(|[even, odd]| even >> 4 | odd & 0xf0));
        }
    }
    (codes, scales)
}
