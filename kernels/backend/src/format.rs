//! Weight formats, and the definition of what their bytes mean.

use std::sync::Arc;

use half::{bf16, f16};

use crate::{Blob, Result, ensure};

/// Rows and columns that share one scale in [`Format::Fp8Block`].
pub const FP8_BLOCK: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// E4M3 codes, multiplied by one scale per 128 × 128 block. Edge blocks may be partial.
    Fp8Block,
}

impl Format {
    pub const ALL: &[Self] = &[Self::F32, Self::F16, Self::Bf16, Self::Fp8Block];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Fp8Block => "fp8-block",
        }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 => 4 * cols,
            Self::F16 | Self::Bf16 => 2 * cols,
            Self::Fp8Block => cols,
        }
    }

    /// How many scales are kept beside the rows.
    pub fn scale_count(self, rows: usize, cols: usize) -> usize {
        match self {
            Self::Fp8Block => rows.div_ceil(FP8_BLOCK) * cols.div_ceil(FP8_BLOCK),
            Self::F32 | Self::F16 | Self::Bf16 => 0,
        }
    }
}

/// The value of an E4M3 code.
pub fn e4m3(code: u8) -> f32 {
    if code & 0x7f == 0x7f {
        return f32::NAN;
    }
    // Moved into an f16's fields, the code keeps its subnormals and lacks only the difference in exponent bias.
    f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7).to_f32() * 256.0
}

/// A row-major, little-endian matrix of `rows` outputs over `cols` inputs, packed as the checkpoint has it.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub data: Blob,
    /// Row-major block scales; empty for float formats.
    pub scales: Arc<[f32]>,
}

impl Matrix {
    /// Checks that the bytes and scales fit the shape.
    pub fn new(format: Format, rows: usize, cols: usize, data: Blob, scales: Arc<[f32]>) -> Result<Self> {
        let name = format.name();
        ensure!(rows > 0 && cols > 0 && rows.max(cols) < 1 << 31, "a matrix cannot be {rows} × {cols}");
        let (bytes, count) = (rows * format.row_bytes(cols), format.scale_count(rows, cols));
        ensure!(data.len() == bytes, "a {rows} × {cols} {name} matrix takes {bytes} bytes, not {}", data.len());
        ensure!(scales.len() == count, "a {rows} × {cols} {name} matrix takes {count} scales, not {}", scales.len());
        Ok(Self { format, rows, cols, data, scales })
    }

    /// The matrix read in place.
    pub fn view(&self) -> MatrixView<'_> {
        self.view_of(self.data.bytes())
    }

    /// The matrix read from a copy of its bytes.
    pub fn view_of<'a>(&'a self, data: &'a [u8]) -> MatrixView<'a> {
        MatrixView { format: self.format, rows: self.rows, cols: self.cols, data, scales: &self.scales }
    }
}

/// A [`Matrix`] over borrowed bytes.
#[derive(Clone, Copy)]
pub struct MatrixView<'a> {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub data: &'a [u8],
    pub scales: &'a [f32],
}

impl MatrixView<'_> {
    /// Writes the values of one row. Every kernel is held against this.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let width = self.format.row_bytes(self.cols);
        let bytes = &self.data[row * width..][..width];
        match self.format {
            Format::F32 => decode(bytes, out, f32::from_le_bytes),
            Format::F16 => decode(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Format::Bf16 => decode(bytes, out, |b| bf16::from_le_bytes(b).to_f32()),
            Format::Fp8Block => {
                let scales = &self.scales[row / FP8_BLOCK * self.cols.div_ceil(FP8_BLOCK)..];
                for ((bytes, out), scale) in bytes.chunks(FP8_BLOCK).zip(out.chunks_mut(FP8_BLOCK)).zip(scales) {
                    decode(bytes, out, |[code]| e4m3(code) * scale);
                }
            }
        }
    }
}

fn decode<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
        *out = value(*bytes);
    }
}
