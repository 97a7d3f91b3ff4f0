//! Seeded weights in any format, for probes, tests and benchmarks.

use fastrand::Rng;
use half::{bf16, f16};

use crate::{Blob, FP8_BLOCK, Format, Int4Group, Matrix, Vector};

/// A seeded source of values, weights and ops.
pub struct Noise(Rng);

impl Noise {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.usize(..limit)
    }

    pub fn seed(&mut self) -> u64 {
        self.0.u64(..)
    }

    pub fn shuffled(&mut self, count: usize) -> Vec<u32> {
        let mut ids: Vec<u32> = (0..count as u32).collect();
        self.0.shuffle(&mut ids);
        ids
    }

    /// Bell-shaped, with mean 0 and variance 1.
    pub fn normal(&mut self) -> f32 {
        bell(self.seed())
    }

    pub fn vector(&mut self, len: usize, mean: f32, deviation: f32) -> Vector {
        (0..len).map(|_| mean + deviation * self.normal()).collect()
    }

    /// A matrix that takes inputs of variance 1 to outputs of about the same.
    pub fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Matrix {
        self.matrices(1, format, rows, cols).remove(0)
    }

    pub fn matrices(&mut self, count: usize, format: Format, rows: usize, cols: usize) -> Vec<Matrix> {
        Matrix::random_many(count, format, rows, cols, self.seed())
    }
}

impl Matrix {
    /// Valid weights of mean 0 that take inputs of variance 1 to outputs of about the same. `cols` must be a whole
    /// number of blocks.
    pub fn random(format: Format, rows: usize, cols: usize, seed: u64) -> Self {
        Self::random_many(1, format, rows, cols, seed).remove(0)
    }

    /// Such matrices, each a row further into the same bytes, so that hundreds cost as little as one.
    pub fn random_many(count: usize, format: Format, rows: usize, cols: usize, seed: u64) -> Vec<Self> {
        let (rng, deviation) = (&mut Rng::with_seed(seed), (cols as f32).sqrt().recip());
        let len = (rows + count - 1) * cols;
        // Every third column of FP8 blocks holds only the smallest codes, so that subnormals weigh as much as the rest.
        let tiny = |block: usize| format == Format::Fp8Block && block % 3 == 1;
        let bytes = Blob::from(match format {
            Format::F32 => (0..len).flat_map(|_| (deviation * bell(rng.u64(..))).to_le_bytes()).collect(),
            Format::F16 => (0..len).flat_map(|_| f16::from_f32(deviation * bell(rng.u64(..))).to_le_bytes()).collect(),
            Format::Bf16 => {
                (0..len).flat_map(|_| bf16::from_f32(deviation * bell(rng.u64(..))).to_le_bytes()).collect()
            }
            Format::Fp8Block | Format::Fp8Row => (0..len)
                .map(|index| match rng.u8(..) {
                    code if tiny(index % cols / FP8_BLOCK) => code & 0x8f,
                    code if code & 0x7f == 0x7f => 0,
                    code => code,
                })
                .collect(),
            _ => blocks(format, len, deviation / unit_size(format), rng),
        });
        let width = format.row_bytes(cols);
        let window = |index: usize| {
            let scales = (0..format.scale_count(rows, cols)).map(|at| match format {
                _ if format.is_nvfp4() => (0.5 + rng.f32()) * deviation / unit_size(format),
                // From a sixteenth to twice the usual size, as where matrices with their own scales were fused.
                Format::Fp8Row => (5.0 * rng.f32() - 4.0).exp2() * deviation / 75.0,
                _ => (0.5 + rng.f32()) * deviation / if tiny(at % cols.div_ceil(FP8_BLOCK)) { 0.017 } else { 100.0 },
            });
            let data = bytes.slice(index * width..(index + rows) * width).expect("the bytes cover every window");
            Self::new(format, rows, cols, data, scales.collect()).expect("the shape suits the format")
        };
        (0..count).map(window).collect()
    }
}

/// Turns random bits into a bell-shaped value with mean 0 and variance 1.
pub fn bell(bits: u64) -> f32 {
    let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    (sum as f32 - 131_070.0) / 37_837.0
}

/// The root mean square of values in blocks whose scales are about 1.
fn unit_size(format: Format) -> f32 {
    let mut values = [0.0; 2048];
    format.decode_blocks(&blocks(format, values.len(), 1.0, &mut Rng::with_seed(0)), &mut values);
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

/// Blocks for `len` values. Their bytes are random, but for the floats among them.
fn blocks(format: Format, len: usize, scale: f32, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(len)];
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(format.block_bytes()) {
        // A random sign cancels whatever mean the codes have.
        let signed = if rng.bool() { scale } else { -scale };
        let mut float = |factor: f32| f16::from_f32(factor * signed * (0.5 + rng.f32())).to_bits();
        match format {
            _ if format.is_nvfp4() => block[..format.block_cols() / 16].fill_with(|| rng.u8(0x58..0x7f)),
            _ if format.is_int4() => {
                // Every zero point occurs, but mostly those near the codes' mean, as a quantizer sets them. Rows that
                // are far off centre would make a narrow matrix all but one of rank 1, whose sums cancel.
                let (scale, zero) = (f16::from_bits(float(1.0)).to_f32(), (0..3).map(|_| rng.u8(..6)).sum());
                Int4Group::write_header(format, scale, zero, block);
            }
            Format::Mxfp4 => block[0] = (126.0 + scale.log2() + 2.0 * rng.f32()).round() as u8,
            Format::Mxfp8 => {
                block.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code = 0);
                block[0] = (126.0 + scale.log2() + 2.0 * rng.f32()).round() as u8;
            }
            Format::Iq1M => {
                let bits = float(1.0);
                for (index, byte) in block[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (4 * index)) as u8) << 4;
                }
            }
            _ => {
                for &(at, factor) in f16_fields(format) {
                    block[at..at + 2].copy_from_slice(&float(factor).to_le_bytes());
                }
            }
        }
    }
    bytes
}

/// Where a block's f16s are, each with its size relative to the scale. Offsets and minimums about centre the codes.
fn f16_fields(format: Format) -> &'static [(usize, f32)] {
    match format {
        Format::Q4_1 => &[(0, 1.0), (2, -7.5)],
        Format::Q5_1 => &[(0, 1.0), (2, -15.5)],
        Format::Q2K => &[(80, 1.0), (82, 1.5)],
        Format::Q3K => &[(108, 1.0)],
        Format::Q4K => &[(0, 1.0), (2, 7.5)],
        Format::Q5K => &[(0, 1.0), (2, 15.5)],
        Format::Q6K => &[(208, 1.0)],
        Format::Tq1_0 => &[(52, 1.0)],
        Format::Tq2_0 => &[(64, 1.0)],
        Format::Tq3_1S => &[(0, 1.0), (2, 1.0)],
        _ => &[(0, 1.0)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_gives_centred_weights_that_keep_a_rows_size() {
        let (rows, cols) = (260, 512);
        for &format in Format::ALL {
            let (matrix, mut values) = (Matrix::random(format, rows, cols, 1), vec![0.0; rows * cols]);
            values.chunks_mut(cols).enumerate().for_each(|(row, out)| matrix.view().decode_row(row, out));
            let mean = values.iter().sum::<f32>() / values.len() as f32 * (cols as f32).sqrt();
            let gain = (values.iter().map(|value| value * value).sum::<f32>() / rows as f32).sqrt();
            assert!(mean.abs() < 0.05 && (0.6..1.5).contains(&gain), "{format:?}: mean {mean}, gain {gain}");
        }
    }

    #[test]
    fn a_group_is_its_part_of_the_row() {
        for &format in Format::ALL.iter().filter(|format| format.block_cols() > 1) {
            let (row, mut values) = (Matrix::random(format, 1, 512, 2).data, [0.0; 512]);
            format.decode_blocks(row.bytes(), &mut values);
            let groups: Vec<f32> = (0..16).flat_map(|group| format.decode_group(row.bytes(), group)).collect();
            assert_eq!(groups, values, "{format:?}");
        }
    }
}
