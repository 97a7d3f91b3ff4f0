//! Weight formats, and the definition of what their bytes mean.

use std::sync::Arc;

use half::{bf16, f16};

use crate::{Blob, Placement, Result, ensure};

/// Rows and columns that share one scale in [`Format::Fp8Block`].
pub const FP8_BLOCK: usize = 128;

/// With a larger one, the largest codes of [`Format::Mxfp8`] would overflow f32.
pub const MAX_MXFP8_SCALE: u8 = 246;

macro_rules! formats {
    ($($(#[$doc:meta])* $format:ident = ($name:literal, $cols:literal, $bytes:literal),)*) => {
        /// How a row's values are packed. From `Nvfp4` on, blocks are byte for byte those of the GGUF type of that
        /// name.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])* $format,)*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$format),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$format => $name,)* }
            }

            /// The columns that are packed together. A row is a whole number of such blocks.
            pub const fn block_cols(self) -> usize {
                match self { $(Self::$format => $cols,)* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$format => $bytes,)* }
            }
        }
    };
}

formats! {
    F32 = ("f32", 1, 4),
    F16 = ("f16", 1, 2),
    Bf16 = ("bf16", 1, 2),
    /// E4M3 codes, multiplied by one scale per 128 × 128 block. Edge blocks may be partial.
    Fp8Block = ("fp8-block", 1, 1),
    /// E4M3 codes, multiplied by one scale per row.
    Fp8Row = ("fp8-row", 1, 1),
    /// An E8M0 scale of at most [`MAX_MXFP8_SCALE`], and then E4M3 codes.
    Mxfp8 = ("mxfp8", 32, 33),
    /// GPTQ's and AWQ's `(code − zero point) · scale`.
    Int4G128 = ("int4-g128", 128, 68),
    Int4G32 = ("int4-g32", 32, 20),
    /// The same with the zero point 8, and a bf16 scale.
    Int4Sym = ("int4-sym", 32, 18),
    /// [`Self::Nvfp4`] in half blocks, for rows that its own do not divide.
    Nvfp4Half = ("nvfp4-half", 32, 18),
    /// Also multiplied by one scale per 128 rows, which is where a checkpoint's global scale goes.
    Nvfp4 = ("nvfp4", 64, 36),
    Mxfp4 = ("mxfp4", 32, 17),
    Q4_0 = ("q4_0", 32, 18),
    Q4_1 = ("q4_1", 32, 20),
    Q5_0 = ("q5_0", 32, 22),
    Q5_1 = ("q5_1", 32, 24),
    Q8_0 = ("q8_0", 32, 34),
    Q2K = ("q2_k", 256, 84),
    Q3K = ("q3_k", 256, 110),
    Q4K = ("q4_k", 256, 144),
    Q5K = ("q5_k", 256, 176),
    Q6K = ("q6_k", 256, 210),
    Iq4Nl = ("iq4_nl", 32, 18),
    Iq4Xs = ("iq4_xs", 256, 136),
    Q2_0 = ("q2_0", 64, 18),
    Iq3S = ("iq3_s", 256, 110),
    Iq3Xxs = ("iq3_xxs", 256, 98),
    Iq2S = ("iq2_s", 256, 82),
    Iq2Xs = ("iq2_xs", 256, 74),
    Iq2Xxs = ("iq2_xxs", 256, 66),
    Iq1M = ("iq1_m", 256, 56),
    Iq1S = ("iq1_s", 256, 50),
    Tq1_0 = ("tq1_0", 256, 54),
    Tq2_0 = ("tq2_0", 256, 66),
    Tq3_1S = ("tq3_1s", 32, 16),
}

impl Format {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    pub fn is_nvfp4(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Nvfp4Half)
    }

    pub fn is_int4(self) -> bool {
        matches!(self, Self::Int4G128 | Self::Int4G32 | Self::Int4Sym)
    }

    /// `cols` must be a whole number of blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_cols() * self.block_bytes()
    }

    /// How many scales are kept beside the rows.
    pub fn scale_count(self, rows: usize, cols: usize) -> usize {
        match self {
            Self::Fp8Block => rows.div_ceil(FP8_BLOCK) * cols.div_ceil(FP8_BLOCK),
            Self::Fp8Row => rows,
            Self::Nvfp4 | Self::Nvfp4Half => rows.div_ceil(FP8_BLOCK),
            _ => 0,
        }
    }

    /// The most that rounding can cost a row, as a share of its length. It does where every value but a block's largest
    /// falls midway between two codes. Ordinary weights lose a quarter of this, and a zeroed or misplaced row 1 or
    /// more.
    pub fn rounding_limit(self) -> f64 {
        match (self, 8 * self.block_bytes() / self.block_cols()) {
            (Self::F32, _) => 1e-5,
            (Self::F16, _) => 0.0005,
            (Self::Bf16, _) => 0.004,
            (Self::Fp8Block | Self::Fp8Row | Self::Mxfp8, _) => 0.07,
            (_, 8..) => 0.03,
            (Self::Q6K, _) => 0.1,
            (_, 5..) if !matches!(self, Self::Q4_1 | Self::Int4G32) => 0.2,
            (_, 4..) => 0.4,
            (_, 3) => 0.6,
            _ => 0.9,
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

/// The nearest E4M3 code, and the even one in a tie. A value beyond ±448 gets the last, and NaN stays NaN.
#[inline(always)]
pub fn to_e4m3(value: f32) -> u8 {
    let size = if value.abs() < 448.0 { value.abs() } else { 448.0 };
    let bits = size.to_bits();
    // An f32 has 20 more bits of fraction, and its exponent a bias of 120 more.
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3) as u8;
    // The last bit of an f32 of 2¹⁴ is worth as much as that of a subnormal code.
    let code = if size < 1.0 / 64.0 { (size + 16_384.0).to_bits() as u8 } else { normal };
    if value.is_nan() { 0x7f } else { code | (value.to_bits() >> 24) as u8 & 0x80 }
}

/// A row-major, little-endian matrix of `rows` outputs over `cols` inputs, packed as the checkpoint has it.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub data: Blob,
    /// Row-major; see [`Format::scale_count`].
    pub scales: Arc<[f32]>,
    /// Those of the tensors that it is read from, and then its canonical one.
    pub names: Arc<[String]>,
    /// With `None`, it lies where the device computes.
    pub placement: Option<Placement>,
}

impl Matrix {
    /// Checks that the bytes and scales fit the shape.
    pub fn new(format: Format, rows: usize, cols: usize, data: Blob, scales: Arc<[f32]>) -> Result<Self> {
        let name = format.name();
        ensure!(rows > 0 && cols > 0 && rows.max(cols) < 1 << 31, "a matrix cannot be {rows} × {cols}");
        let block = format.block_cols();
        ensure!(cols.is_multiple_of(block), "{name} rows are blocks of {block} columns, which {cols} is not made of");
        let (bytes, count) = (rows * format.row_bytes(cols), format.scale_count(rows, cols));
        ensure!(data.len() == bytes, "a {rows} × {cols} {name} matrix takes {bytes} bytes, not {}", data.len());
        ensure!(scales.len() == count, "a {rows} × {cols} {name} matrix takes {count} scales, not {}", scales.len());
        Ok(Self { format, rows, cols, data, scales, names: Arc::default(), placement: None })
    }

    /// The matrix with one more name.
    pub fn named(self, name: &str) -> Self {
        Self { names: self.names.iter().cloned().chain([name.to_owned()]).collect(), ..self }
    }

    /// The matrix read in place.
    pub fn view(&self) -> MatrixView<'_> {
        self.view_of(self.data.bytes())
    }

    /// Writes the values of one row, and reads nothing else of the matrix.
    pub fn read_row(&self, row: usize, out: &mut [f32]) -> Result<()> {
        let Self { format, cols, .. } = *self;
        let mut data = vec![0; format.row_bytes(cols)];
        self.data.read_at(row * data.len(), &mut data)?;
        let scales = &self.scales[format.scale_count(row + 1, cols) - format.scale_count(1, cols)..];
        MatrixView { format, rows: 1, cols, data: &data, scales }.decode_row(0, out);
        Ok(())
    }

    /// Replaces it by a copy of its first rows. Reading them in place would leave the file's pages in this process's
    /// memory.
    pub(crate) fn keep_rows(&mut self, rows: usize) -> Result<()> {
        let mut bytes = vec![0; rows * self.format.row_bytes(self.cols)];
        self.data.read_at(0, &mut bytes)?;
        self.scales = self.scales[..self.format.scale_count(rows, self.cols)].into();
        (self.rows, self.data) = (rows, bytes.into());
        Ok(())
    }

    /// Keeps two blocks of rows for each `scale`, and whatever ragged edge the matrix has.
    pub(crate) fn shrink(&mut self, scale: usize) -> Result<()> {
        self.keep_rows(self.rows.min(2 * scale * FP8_BLOCK + self.rows % FP8_BLOCK))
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
            Format::Fp8Row => decode(bytes, out, |[code]| e4m3(code) * self.scales[row]),
            Format::Nvfp4 | Format::Nvfp4Half => {
                self.format.decode_blocks(bytes, out);
                out.iter_mut().take(self.cols).for_each(|value| *value *= self.scales[row / FP8_BLOCK]);
            }
            format => format.decode_blocks(bytes, out),
        }
    }
}

fn decode<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
        *out = value(*bytes);
    }
}
