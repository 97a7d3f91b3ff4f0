//! FP8 matmuls on bf16 activations, for the experts of a device that rounds its own the same way.
//!
//! Weights are decoded exactly and sums are f32, so rounding the activations is all that sets these apart from
//! [`Matmul::run`].

mod amx;
mod decode;
mod dots;

use std::arch::x86_64::__m512i;
use std::ops::Range;
use std::sync::Mutex;

use spillway_ir::{FP8_BLOCK, Format, MatrixView};

use crate::experts::Kernel;
use crate::matmul::{Inputs, Matmul, item_rows};
use crate::memory::{Apart, Grid};
use crate::probe::Noise;
use crate::simd::Isa;

/// The bf16 values in a vector.
const LANES: usize = 32;
/// The rows of a tile, of which a matrix must have a whole number.
const TILE_ROWS: usize = 16;
/// The scales of the blocks of a matrix that has its scales by row.
static ONES: [f32; 256] = [1.0; 256];

/// A kernel's instruction sets. Holding a value proves that the process may use them.
#[derive(Clone, Copy)]
pub struct Units {
    tiles: bool,
}

impl Units {
    /// Those that this processor has, fastest first.
    pub fn available() -> Vec<(&'static str, Self)> {
        let dots = Isa::named("avx512").is_ok()
            && is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512vbmi");
        let mut found = Vec::new();
        if dots && amx::permitted() {
            found.push(("amx", Self { tiles: true }));
        }
        if dots {
            found.push(("avx512-bf16", Self { tiles: false }));
        }
        found
    }

    /// Tiles cost the same for up to 16 tokens, which for one or two is more than dot products do.
    fn use_tiles(self, tokens: usize) -> bool {
        self.tiles && tokens > dots::TOKENS
    }
}

/// The activations that a thread last multiplied, as its kernel reads them.
#[derive(Default)]
struct Packed {
    /// The call, the address of the inputs and the tokens.
    source: (u64, usize, Range<usize>),
    vectors: Vec<__m512i>,
}

pub struct Bf16Matmul {
    units: Units,
    /// For other formats, shapes and numbers of tokens.
    isa: Isa,
    call: u64,
    /// One for each thread, so never contended.
    packed: Vec<Apart<Mutex<Packed>>>,
}

impl Bf16Matmul {
    pub fn new(units: Units, isa: Isa, threads: usize) -> Self {
        Self { units, isa, call: 0, packed: (0..threads).map(|_| Apart::default()).collect() }
    }

    /// Must come before matmuls on inputs that have changed.
    pub fn forget_inputs(&mut self) {
        self.call += 1;
    }

    fn suits(matrix: &MatrixView<'_>) -> bool {
        (matrix.format == Format::Fp8Block || matrix.format == Format::Fp8Row && matrix.cols <= ONES.len() * FP8_BLOCK)
            && matrix.cols.is_multiple_of(FP8_BLOCK)
            && matrix.rows.is_multiple_of(TILE_ROWS)
    }

    /// Whether matmuls match the portable kernel's, on inputs that need no rounding.
    pub fn agrees(&mut self) -> bool {
        let (mut noise, rows, cols) = (Noise::default(), FP8_BLOCK + 3 * TILE_ROWS, 3 * FP8_BLOCK);
        let matrices = [Format::Fp8Block, Format::Fp8Row].map(|format| noise.matrix(format, rows, cols));
        let mut cases = matrices.iter().flat_map(|matrix| [1, 2, 3, 4, 7, 16, 21].map(|tokens| (matrix, tokens)));
        cases.all(|(matrix, tokens)| {
            let inputs = noise.bf16_values(tokens * cols);
            let found = self.multiply_all(&matrix.view(), &inputs);
            let wanted = multiply_all(&Isa::PORTABLE, &matrix.view(), &inputs);
            let limit = 1e-5 * wanted.iter().fold(0.0, |largest, value| value.abs().max(largest));
            found.iter().zip(&wanted).all(|(found, wanted)| (found - wanted).abs() <= limit)
        })
    }

    fn multiply_all(&mut self, matrix: &MatrixView<'_>, inputs: &[f32]) -> Vec<f32> {
        self.forget_inputs();
        multiply_all(self, matrix, inputs)
    }
}

fn multiply_all(kernel: &impl Kernel, matrix: &MatrixView<'_>, inputs: &[f32]) -> Vec<f32> {
    let tokens = inputs.len() / matrix.cols;
    let mut values = vec![f32::NAN; tokens * matrix.rows];
    let (inputs, out) = (Inputs::new(inputs, matrix.cols), Grid::new(&mut values, matrix.rows));
    for start in (0..matrix.rows).step_by(FP8_BLOCK) {
        let rows = start..matrix.rows.min(start + FP8_BLOCK);
        // SAFETY: only this thread uses the output.
        unsafe { kernel.multiply(&Matmul { matrix, rows, inputs, tokens: 0..tokens, out, next: 0 }, 0) };
    }
    values
}

/// The scales of the band that a matmul's rows lie in.
fn scales<'a>(Matmul { matrix, rows, .. }: &Matmul<'a>) -> &'a [f32] {
    let blocks = matrix.cols / FP8_BLOCK;
    match matrix.format {
        Format::Fp8Row => &ONES[..blocks],
        _ => &matrix.scales[rows.start / FP8_BLOCK * blocks..][..blocks],
    }
}

impl Kernel for Bf16Matmul {
    fn isa(&self) -> Isa {
        self.isa
    }

    fn item_rows(&self, matrix: &MatrixView<'_>, rows: usize, tokens: usize, threads: usize) -> usize {
        let size = item_rows(matrix, rows, tokens, threads);
        if self.units.use_tiles(tokens) { size.max(TILE_ROWS) } else { size }
    }

    unsafe fn multiply(&self, matmul: &Matmul<'_>, thread: usize) {
        let Matmul { matrix, rows, inputs, tokens, .. } = matmul;
        let tiled = self.units.use_tiles(tokens.len());
        if !Self::suits(matrix) || !tiled && tokens.len() > dots::TOKENS || rows.is_empty() || tokens.is_empty() {
            // SAFETY: passed on to the caller.
            return unsafe { matmul.run(self.isa) };
        }
        assert!(rows.start / FP8_BLOCK == (rows.end - 1) / FP8_BLOCK && rows.end * matrix.cols <= matrix.data.len());
        let mut packed = self.packed[thread].0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let source = (self.call, inputs.values.as_ptr().addr(), tokens.clone());
        if packed.source != source {
            packed.vectors.resize(tokens.len() * matrix.cols / LANES, bytemuck::Zeroable::zeroed());
            let pack = if tiled { amx::pack } else { dots::pack };
            // SAFETY: the units prove the features.
            unsafe { pack(matmul, &mut packed.vectors) };
            packed.source = source;
        }
        let multiply = if tiled { amx::multiply } else { dots::multiply };
        // SAFETY: the units prove the features, the rows are within the matrix, and the caller answers for the output.
        unsafe {
            multiply(matmul, &packed.vectors);
            matmul.scale_rows(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_decodes_exactly_in_every_column() {
        let (rows, cols) = (256, 2 * FP8_BLOCK);
        let scales = [1.0, 0.5, 4.0, 0.25];
        let identity: Vec<f32> = (0..cols * cols).map(|index| f32::from(index / cols == index % cols)).collect();
        // NaN spoils its whole row, so it is tried apart.
        let finite = |code: u8| if code & 0x7f == 0x7f { 0 } else { code };
        let mut data: Vec<u8> = (0..rows * cols).map(|index| finite((index / cols + index) as u8)).collect();
        data.extend(
            (0..TILE_ROWS * cols).map(|index| if index % (cols + 1) == 0 { [0x7f, 0xff][index % 2] } else { 1 }),
        );
        let scales = [&scales[..], &[1.0; 2]].concat();
        let matrix =
            MatrixView { format: Format::Fp8Block, rows: rows + TILE_ROWS, cols, data: &data, scales: &scales };
        for ((name, units), tokens) in Units::available().into_iter().flat_map(|units| [1, 2, 37].map(|n| (units, n))) {
            let mut kernel = Bf16Matmul::new(units, Isa::PORTABLE, 1);
            let found: Vec<f32> =
                identity.chunks(tokens * cols).flat_map(|inputs| kernel.multiply_all(&matrix, inputs)).collect();
            let mut wanted = vec![0.0; cols];
            for row in 0..matrix.rows {
                matrix.decode_row(row, &mut wanted);
                for (col, &wanted) in wanted.iter().enumerate() {
                    let found = found[col * matrix.rows + row];
                    assert!(
                        if row < rows { found == wanted } else { found.is_nan() },
                        "{name}: {found} at {row}, {col}"
                    );
                }
            }
        }
    }
}
