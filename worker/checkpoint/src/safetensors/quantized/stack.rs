//! Cuts the matrices that ops take out of a tensor that may hold many.

use spillway_ir::{Blob, Error, FP8_BLOCK, Format, Matrix};

use super::int4::Int4;
use super::repack;
use crate::Result;
use crate::safetensors::tensor::Tensor;

/// What one FP8 scale covers.
#[derive(Clone, Copy)]
pub enum ScaleGranularity {
    Matrix,
    Row,
    Block,
}

pub enum Packing<'a> {
    AsStored(Format),
    Transposed(Format),
    Fp8(ScaleGranularity, Vec<f32>),
    /// Codes, those of 4 bits with even columns in the low nibbles, and block scales apart from them. `global` has
    /// NVFP4's factor for each matrix, or one for all.
    Microscaled {
        format: Format,
        scales: &'a Tensor,
        global: Vec<f32>,
    },
    Int4(Box<Int4>),
}

/// `count` rows, `step` apart.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: usize,
    pub count: usize,
    pub step: usize,
}

impl Rows {
    pub fn all(count: usize) -> Self {
        Self { first: 0, count, step: 1 }
    }

    /// The gate's rows and the up projection's, when one matrix holds `count` of each.
    pub fn halves(count: usize, alternating: bool) -> [Self; 2] {
        let (second, step) = if alternating { (1, 2) } else { (count, 1) };
        [0, second].map(|first| Self { first, count, step })
    }

    pub fn at(self, index: usize) -> usize {
        self.first + index * self.step
    }

    pub fn indices(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.at(index))
    }
}

/// Matrices of `height` rows, one after another in a tensor whose shape, like those of its scales, has been checked.
pub struct Stack<'a> {
    pub(super) tensor: &'a Tensor,
    pub(super) height: usize,
    pub(super) cols: usize,
    pub(super) packing: Packing<'a>,
}

impl Stack<'_> {
    /// Some rows of one of the matrices. No weight is read.
    pub fn matrix(&self, index: usize, rows: Rows) -> Result<Matrix> {
        self.cut(index, rows).map_err(|error| self.tensor.refuse(format_args!("is unusable: {error}")))
    }

    fn cut(&self, index: usize, rows: Rows) -> spillway_ir::Result<Matrix> {
        let Self { tensor, height, cols, .. } = *self;
        spillway_ir::ensure!(rows.count > 0 && cols > 0, "a matrix cannot be {} × {cols}", rows.count);
        let in_stack = Rows { first: index * height + rows.first, ..rows };
        let select_rows = |width| repack::select_rows(&tensor.data, width, in_stack);
        let repeated = |format: Format, scales: &[f32]| {
            (0..format.scale_count(rows.count, cols)).map(|_| scales[index % scales.len()]).collect()
        };
        let (format, data, scales): (_, _, Vec<f32>) = match &self.packing {
            &Packing::AsStored(format) => (format, select_rows(format.row_bytes(cols))?, Vec::new()),
            &Packing::Transposed(format) => {
                let stored = Rows { first: index * cols, ..Rows::all(cols) };
                let stored = repack::select_rows(&tensor.data, format.row_bytes(height), stored)?;
                let transpose = if format == Format::F32 { repack::transposed::<4> } else { repack::transposed::<2> };
                (format, transpose(stored, cols, rows), Vec::new())
            }
            Packing::Fp8(ScaleGranularity::Matrix, scales) => {
                (Format::Fp8Block, select_rows(cols)?, repeated(Format::Fp8Block, scales))
            }
            Packing::Fp8(ScaleGranularity::Row, scales) => {
                (Format::Fp8Row, select_rows(cols)?, in_stack.indices().map(|row| scales[row]).collect())
            }
            Packing::Fp8(ScaleGranularity::Block, scales) => {
                let (format, across) = (Format::Fp8Block, cols.div_ceil(FP8_BLOCK));
                let grid = &scales[index * format.scale_count(height, cols)..][..format.scale_count(height, cols)];
                if rows.step == 1 && rows.first.is_multiple_of(FP8_BLOCK) {
                    let own = &grid[rows.first / FP8_BLOCK * across..][..format.scale_count(rows.count, cols)];
                    (format, select_rows(cols)?, own.to_vec())
                } else {
                    // No packed format has blocks that start partway, and only f32 holds their values exactly.
                    (Format::F32, repack::dequantized(select_rows(cols)?, cols, rows, grid.to_vec()), Vec::new())
                }
            }
            Packing::Microscaled { format, scales, global } => {
                (*format, self.blocks(*format, scales, in_stack)?, repeated(*format, global))
            }
            Packing::Int4(int4) => {
                let whole = int4.blocks(tensor, index, height, cols);
                (int4.format, repack::select_rows(&whole, int4.format.row_bytes(cols), rows)?, Vec::new())
            }
        };
        Ok(Matrix::new(format, rows.count, cols, data, scales.into())?.named(&tensor.name))
    }

    /// Block scales are up to an eighth as large as the codes, so they are checked as they load, not on opening.
    fn blocks(&self, format: Format, scales: &Tensor, rows: Rows) -> spillway_ir::Result<Blob> {
        let across = scales.shape.last().copied().unwrap_or_default();
        let (file, name) = (scales.file.clone(), scales.name.clone());
        let refuse = move |index: usize, code: u8| {
            let index = rows.at(index / across) * across + index % across;
            let reason = format!("tensor {name} holds a NaN or negative scale, {code:#04x}, at index {index}");
            Error::Invalid(crate::Error::new(&file, reason).to_string())
        };
        let codes =
            repack::select_rows(&self.tensor.data, self.cols / if format == Format::Mxfp8 { 1 } else { 2 }, rows)?;
        let scales = repack::select_rows(&scales.data, across, rows)?;
        Ok(match format {
            Format::Nvfp4 => repack::nvfp4::<4, 32>(codes, scales, refuse),
            Format::Nvfp4Half => repack::nvfp4::<2, 16>(codes, scales, refuse),
            Format::Mxfp8 => repack::mxfp8(codes, scales, refuse),
            _ => repack::mxfp4(codes, scales, refuse),
        })
    }
}
