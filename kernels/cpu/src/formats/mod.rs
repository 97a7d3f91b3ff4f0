//! How each format of floats becomes vectors of f32.

mod float;
mod fp8;

pub use float::{Bf16, F16, F32};
pub use fp8::{Fp8Block, Fp8Row, Mxfp8};
use spillway_ir::{Format, MatrixView};

use crate::simd::Simd;

/// Columns that are decoded at a time.
pub const STEP: usize = 32;
/// Rows that may be multiplied together.
pub const BAND_ROWS: usize = 128;
const MAX_STEP_BYTES: usize = 4 * STEP;

pub trait Decoder {
    /// The bytes that a step takes, rounded up.
    const STEP_BYTES: usize;
    /// How many steps share a factor that [`Self::pair`] leaves out, if there is one.
    const SCALED_STEPS: Option<usize> = None;
    /// Whether the two vectors of a pair share some of their decoding.
    const DECODES_PAIRS: bool = false;

    /// The two vectors from column `col` on.
    ///
    /// # Safety
    ///
    /// `col` must be a multiple of `2 · LANES`, and the row must hold its whole step.
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2];

    /// The factor for a step. All rows of a band of [`BAND_ROWS`] must share it.
    #[inline(always)]
    fn scale(_matrix: &MatrixView<'_>, _row: usize, _step: usize) -> f32 {
        1.0
    }
}

pub fn has_decoder(format: Format) -> bool {
    format.block_cols() == 1 || format == Format::Mxfp8
}

/// Evaluates an expression with a format's [`Decoder`] bound to the type name given.
macro_rules! with_decoder {
    ($format:expr, |$decoder:ident| $body:expr) => {
        $crate::formats::with_decoder!(@ $format, $decoder, $body, F32, F16, Bf16, Fp8Block, Fp8Row, Mxfp8)
    };
    (@ $format:expr, $decoder:ident, $body:expr, $($name:ident),+) => {
        match $format {
            $(spillway_ir::Format::$name => {
                type $decoder = $crate::formats::$name;
                $body
            })+
            other => unreachable!("{} has no decoder", other.name()),
        }
    };
}
pub(crate) use with_decoder;

/// The values of one step of a row. The last step may be partial, and is then filled with zeros.
#[inline(always)]
pub fn decode_step<S: Simd, D: Decoder>(simd: S, matrix: &MatrixView<'_>, row: usize, step: usize) -> [f32; STEP] {
    const { assert!(D::STEP_BYTES <= MAX_STEP_BYTES) };
    assert!(step * STEP < matrix.cols);
    let width = matrix.format.row_bytes(matrix.cols);
    let bytes = &matrix.data[row * width..][..width];
    let mut padded = [0; MAX_STEP_BYTES];
    let (bytes, start) = if (step + 1) * STEP <= matrix.cols {
        (bytes, step * STEP)
    } else {
        let rest = &bytes[matrix.format.row_bytes(step * STEP)..];
        padded[..rest.len()].copy_from_slice(rest);
        (&padded[..], 0)
    };
    let mut values = [0.0; STEP];
    for col in (0..STEP).step_by(2 * S::LANES) {
        // SAFETY: `bytes` and `values` hold the whole step.
        unsafe {
            let [low, high] = D::pair(simd, bytes.as_ptr(), start + col);
            simd.store(values.as_mut_ptr().add(col), low);
            simd.store(values.as_mut_ptr().add(col + S::LANES), high);
        }
    }
    let scale = D::scale(matrix, row, step);
    values.iter_mut().for_each(|value| *value *= scale);
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{E4M3_DIVISOR, Isa, vectorized};

    #[inline(always)]
    fn decode_row<S: Simd>(simd: S, matrix: &MatrixView<'_>, row: usize, out: &mut [f32]) {
        for (step, out) in out.chunks_mut(STEP).enumerate() {
            let values = with_decoder!(matrix.format, |D| decode_step::<S, D>(simd, matrix, row, step));
            out.copy_from_slice(&values[..out.len()]);
        }
        if matrix.format == Format::Fp8Row {
            crate::math::scale(out, matrix.scales[row] * E4M3_DIVISOR);
        }
    }

    #[test]
    fn every_code_decodes_as_the_ir_says() {
        // Every 16-bit pattern, from an odd address, in rows that end in a partial step and a partial block.
        let bytes: Vec<u8> =
            [0].into_iter().chain((0..=u16::MAX).cycle().flat_map(u16::to_le_bytes)).take(1 << 18).collect();
        let cols = 301;
        for &format in Format::ALL.iter().filter(|format| format.block_cols() == 1) {
            let rows = (1usize << 17).div_ceil(format.row_bytes(cols));
            let scales: Vec<f32> = (0..format.scale_count(rows, cols)).map(|index| 0.3 + index as f32).collect();
            let data = &bytes[1..][..rows * format.row_bytes(cols)];
            let matrix = MatrixView { format, rows, cols, data, scales: &scales };
            let (mut found, mut wanted) = (vec![0.0; cols], vec![0.0; cols]);
            for (name, isa) in Isa::available() {
                for row in 0..rows {
                    matrix.decode_row(row, &mut wanted);
                    vectorized!(isa, |simd| decode_row(simd, &matrix, row, &mut found));
                    for (found, wanted) in found.iter().zip(&wanted) {
                        let same = found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan();
                        assert!(same, "{name} {format:?} row {row}: {found} is not {wanted}");
                    }
                }
            }
        }
    }
}
