//! Values to the bytes of each weight format: the inverse of [`spillway_ir::MatrixView::decode_row`].
//!
//! Every function runs on one thread and takes any values. Quantized formats store NaN as zero, and a value past their
//! range as its end, so what they write always decodes to finite numbers.

mod fp8_fp4;
mod int4;
mod k_quants;
mod legacy_quants;
#[cfg(test)]
mod tests;

pub use fp8_fp4::{fp8_band, nvfp4, nvfp4_global_scale, split_blocks};
use half::{bf16, f16};
pub use int4::keep_codes;
use spillway_ir::{FP8_BLOCK, Format};

/// The largest value of the formats whose scales are f16.
const F16_LIMIT: f32 = 65504.0;

pub fn supports(format: Format) -> bool {
    matches!(format, Format::Fp8Block | Format::Nvfp4) || encoder(format).is_some()
}

/// Rows as a [`Matrix`](spillway_ir::Matrix) holds them.
pub struct Encoded {
    pub data: Vec<u8>,
    pub scales: Vec<f32>,
}

/// Encodes whole rows in any [supported](supports) format. In block FP8 they start at a multiple of 128.
/// `global_scale` is for NVFP4 alone: see [`nvfp4_global_scale`].
pub fn rows(format: Format, values: &[f32], cols: usize, global_scale: f32) -> Encoded {
    let mut data = vec![0; format.row_bytes(values.len())];
    let mut scales = vec![global_scale; format.scale_count(values.len() / cols, cols)];
    match format {
        Format::Fp8Block => {
            let bands = values.chunks(FP8_BLOCK * cols).zip(data.chunks_mut(FP8_BLOCK * cols));
            for ((values, codes), scales) in bands.zip(scales.chunks_mut(cols.div_ceil(FP8_BLOCK))) {
                fp8_band(values, cols, codes, scales);
            }
        }
        Format::Nvfp4 => nvfp4(values, global_scale, &mut data),
        _ => blocks(format, values, &mut data),
    }
    Encoded { data, scales }
}

/// Encodes whole blocks. `out` has [`Format::row_bytes`] for the values.
///
/// # Panics
/// If the lengths do not fit, or the format is not [supported](supports) or has scales beside its rows.
pub fn blocks(format: Format, values: &[f32], out: &mut [u8]) {
    encoder(format).unwrap_or_else(|| panic!("{} is not encoded block by block", format.name()))(values, out);
}

type Encoder = fn(&[f32], &mut [u8]);

fn encoder(format: Format) -> Option<Encoder> {
    Some(match format {
        Format::F32 => |values, out| each(values, out, |&[value], out| *out = value.to_le_bytes()),
        Format::F16 => |values, out| {
            each(values, out, |&[value], out| *out = f16::from_f32(saturated(value, F16_LIMIT)).to_le_bytes())
        },
        Format::Bf16 => |values, out| {
            let limit = bf16::MAX.to_f32();
            each(values, out, |&[value], out| *out = bf16::from_f32(saturated(value, limit)).to_le_bytes())
        },
        Format::Mxfp4 => |values, out| each(values, out, fp8_fp4::mxfp4),
        Format::Q4_0 => |values, out| each(values, out, legacy_quants::q4_0),
        Format::Q4_1 => |values, out| each(values, out, legacy_quants::q4_1),
        Format::Q5_0 => |values, out| each(values, out, legacy_quants::q5_0),
        Format::Q5_1 => |values, out| each(values, out, legacy_quants::q5_1),
        Format::Q8_0 => |values, out| each(values, out, legacy_quants::q8_0),
        Format::Iq4Nl => k_quants::iq4_nl,
        Format::Iq4Xs => |values, out| each(values, out, k_quants::iq4_xs),
        Format::Q2K => |values, out| each(values, out, k_quants::q2_k),
        Format::Q3K => |values, out| each(values, out, k_quants::q3_k),
        Format::Q4K => |values, out| each(values, out, k_quants::q4_k),
        Format::Q5K => |values, out| each(values, out, k_quants::q5_k),
        Format::Q6K => |values, out| each(values, out, k_quants::q6_k),
        _ => return None,
    })
}

/// The largest finite magnitude.
pub fn largest(values: &[f32]) -> f32 {
    // Magnitudes are in the order of their bits, and integers compare many at a time.
    let finite = |bits: i32| if bits < f32::INFINITY.to_bits() as i32 { bits } else { 0 };
    f32::from_bits(values.iter().fold(0, |most, value| most.max(finite(value.abs().to_bits() as i32))) as u32)
}

#[inline(always)]
fn each<const COLS: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    encode: impl Fn(&[f32; COLS], &mut [u8; BYTES]),
) {
    assert!(values.len().is_multiple_of(COLS) && values.len() / COLS * BYTES == out.len(), "blocks must be whole");
    values.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(values, out)| encode(values, out));
}

/// Keeps a finite value from rounding to infinity.
#[inline(always)]
fn saturated(value: f32, limit: f32) -> f32 {
    if value.is_finite() { value.clamp(-limit, limit) } else { value }
}

#[inline(always)]
fn clamp_finite(value: f32, limit: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value.clamp(-limit, limit) }
}

#[inline(always)]
fn clamp_all<const N: usize>(values: &[f32; N], limit: f32) -> [f32; N] {
    let mut values = *values;
    values.iter_mut().for_each(|value| *value = clamp_finite(*value, limit));
    values
}

/// Zero for a scale that is too small to divide by.
#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale.abs() < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale }
}

/// Adding this to a value below 2²² leaves no room for a fraction, and the whole part in the lowest bits.
const NO_FRACTION: f32 = 12_582_912.0;

/// Ties go to even. The standard function is a library call on processors without SSE4.1.
#[inline(always)]
fn rounded(value: f32) -> f32 {
    value + NO_FRACTION - NO_FRACTION
}

/// The lowest byte of [`rounded`], in two's complement.
#[inline(always)]
fn byte(value: f32) -> u8 {
    (value + NO_FRACTION).to_bits() as u8
}

/// Packs `WIDTH` bits of each code, from bit `from` on, in runs of `RUN` bytes. The first `RUN` codes take the lowest
/// bits of a run's bytes, the next ones the bits above, and so on.
#[inline(always)]
fn planes<const WIDTH: usize, const RUN: usize>(codes: &[u8], from: usize, out: &mut [u8]) {
    for (codes, out) in codes.chunks_exact(RUN * 8 / WIDTH).zip(out.as_chunks_mut::<RUN>().0) {
        *out = [0; RUN];
        for (plane, codes) in codes.as_chunks::<RUN>().0.iter().enumerate() {
            for (byte, code) in out.iter_mut().zip(codes) {
                *byte |= (code >> from & u8::MAX >> (8 - WIDTH)) << (plane * WIDTH);
            }
        }
    }
}

fn put_f16(value: f32, out: &mut [u8]) {
    out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}
