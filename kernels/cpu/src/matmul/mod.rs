//! The CPU's matmul (GEMV and GEMM) kernel: some rows of a packed matrix times some tokens, on one thread.
//!
//! Each result is summed along its row in the same order whatever else is computed with it, so it does not depend on
//! the shape of the batch or on the number of threads.

mod unpacked;

use std::ops::Range;

use spillway_ir::{Format, MatrixView};

use crate::decoded;
use crate::formats::{BAND_ROWS, Decoder, STEP, decode_step, has_decoder, with_decoder};
use crate::integer::Rounded;
use crate::memory::Grid;
use crate::simd::{CACHE_LINE, E4M3_DIVISOR, Isa, Simd, prefetch, vectorized};

/// Matrix rows that are multiplied together.
const TILE_ROWS: usize = 4;
/// How far ahead of the weights in use others are fetched, at least, when rows are read in order.
const PREFETCH_BYTES: usize = 4096;
/// Rows are read as four separate streams when each would be this long, which a core does up to 40% faster.
const MIN_STREAM_BYTES: usize = 8192;
/// How far ahead each of those streams is fetched.
const STREAM_PREFETCH_BYTES: usize = 512;
/// With less of a block format, claiming an item and starting on it would take much of its time.
const MIN_BLOCK_ITEM_BYTES: usize = 10 << 10;

/// The activations to multiply.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    /// The row of `values` for each token, if they are not in order.
    pub order: Option<&'a [u32]>,
    /// The same values for the integer kernels. Without them, matmuls are exact.
    pub rounded: Option<Rounded<'a>>,
}

impl<'a> Inputs<'a> {
    pub fn new(values: &'a [f32], stride: usize) -> Self {
        Self { values, stride, order: None, rounded: None }
    }

    #[inline(always)]
    pub fn row(&self, token: usize) -> usize {
        self.order.map_or(token, |order| order[token] as usize)
    }

    #[inline(always)]
    pub fn token(&self, token: usize, cols: usize) -> &'a [f32] {
        &self.values[self.row(token) * self.stride..][..cols]
    }
}

/// Where a row of a matrix starts in memory.
pub fn address(matrix: &MatrixView<'_>, row: usize) -> usize {
    matrix.data.as_ptr().addr() + row * matrix.format.row_bytes(matrix.cols)
}

/// `out[query][key] = queries[query] · keys[key]`, for rows of `width` and no more than a band of keys.
pub fn dots(isa: Isa, keys: &[f32], queries: &[f32], width: usize, out: &mut [f32], out_stride: usize) {
    let (rows, data) = (keys.len() / width, bytemuck::cast_slice(keys));
    let matrix = &MatrixView { format: Format::F32, rows, cols: width, data, scales: &[] };
    let (inputs, out) = (Inputs::new(queries, width), Grid::new(out, out_stride));
    let matmul =
        Matmul { matrix, rows: 0..rows, inputs, tokens: 0..queries.len() / width, out, next: address(matrix, 0) };
    // SAFETY: `out` is borrowed exclusively.
    unsafe { matmul.run(isa) }
}

/// How many matrix rows to make one item of a job over `rows` in all.
pub fn item_rows(matrix: &MatrixView<'_>, rows: usize, tokens: usize, threads: usize) -> usize {
    let mut size = rows / (8 * threads);
    if !has_decoder(matrix.format) {
        size = size.max(MIN_BLOCK_ITEM_BYTES / matrix.format.row_bytes(matrix.cols).max(1));
    }
    if tokens > 5 {
        // Enough to pay for bringing each token into the first-level cache, and few enough to stay in the second.
        size = size.max(16).min((128 << 10) / matrix.format.row_bytes(matrix.cols).max(1));
    }
    1 << size.clamp(TILE_ROWS, BAND_ROWS).ilog2()
}

/// Cuts tokens into as few runs as fit the registers, of about equal length.
#[inline(always)]
fn passes_of<S: Simd>(tokens: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let passes = tokens.len().div_ceil(S::TOKENS);
    let start = move |pass: usize| tokens.start + (pass * tokens.len()).div_ceil(passes);
    (0..passes).map(move |pass| start(pass)..start(pass + 1))
}

/// Evaluates an expression with the length of such a run bound to the constant's name given.
macro_rules! with_count {
    ($simd:ident, $count:expr, |$name:ident| $body:expr) => {
        with_count!(@ $simd, $count, $name, $body, 1 2 3 4 5)
    };
    (@ $simd:ident, $count:expr, $name:ident, $body:expr, $($each:literal)*) => {
        match $count {
            $($each if $simd::TOKENS >= $each => {
                const $name: usize = $each;
                $body
            })*
            _ => unreachable!("a pass takes at most 5 tokens"),
        }
    };
}
use with_count;

/// `out[token][row] = matrix[row] · inputs[token]` for the given rows and tokens.
pub struct Matmul<'a> {
    pub matrix: &'a MatrixView<'a>,
    /// Within one band of [`BAND_ROWS`].
    pub rows: Range<usize>,
    pub inputs: Inputs<'a>,
    pub tokens: Range<usize>,
    pub out: Grid<'a>,
    /// The address of the weights that this thread is likely to need next.
    pub next: usize,
}

impl Matmul<'_> {
    /// # Safety
    ///
    /// Nothing else may use these rows and tokens of `out` meanwhile.
    pub unsafe fn run(&self, isa: Isa) {
        let Self { matrix, rows, inputs, tokens, .. } = self;
        if rows.is_empty() || tokens.is_empty() {
            return;
        }
        assert!(rows.start / BAND_ROWS == (rows.end - 1) / BAND_ROWS);
        // SAFETY: passed on to the caller.
        unsafe {
            if has_decoder(matrix.format) {
                vectorized!(isa, |simd| self.run_on(simd));
            } else if !inputs.rounded.is_some_and(|rounded| rounded.multiply(self)) {
                decoded::multiply(self, isa);
            }
        }
    }

    /// Multiplies the results by `factor` and by their rows' scales, if each row has one.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn scale_rows(&self, factor: f32) {
        if self.matrix.format == Format::Fp8Row {
            for token in self.tokens.clone() {
                // SAFETY: the caller has this part of `out` to itself.
                let out = unsafe { self.out.part(token, self.rows.clone()) };
                for (out, scale) in out.iter_mut().zip(&self.matrix.scales[self.rows.clone()]) {
                    *out *= scale * factor;
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn run_on<S: Simd>(&self, simd: S) {
        let Self { matrix, rows, .. } = self;
        assert!(rows.end * matrix.format.row_bytes(matrix.cols) <= matrix.data.len());
        // SAFETY: the rows are within the matrix, and the caller answers for `out`.
        with_decoder!(matrix.format, |D| unsafe { self.passes::<S, D>(simd) });
        // SAFETY: passed on to the caller.
        unsafe { self.scale_rows(E4M3_DIVISOR) }
    }

    /// # Safety
    ///
    /// As for [`Self::run`], and the rows must be within the matrix.
    #[inline(always)]
    unsafe fn passes<S: Simd, D: Decoder>(&self, simd: S) {
        let passes = self.tokens.len().div_ceil(S::TOKENS);
        if unpacked::pays::<S, D>(passes) {
            // SAFETY: passed on to the caller.
            unsafe { self.unpacked_passes::<S, D>(simd) };
        } else {
            for (pass, tokens) in passes_of::<S>(self.tokens.clone()).enumerate() {
                // SAFETY: passed on to the caller.
                with_count!(S, tokens.len(), |T| unsafe { self.pass::<S, D, T>(simd, tokens.start, pass, passes) });
            }
        }
        if !self.matrix.cols.is_multiple_of(STEP) {
            // SAFETY: passed on to the caller.
            unsafe { self.add_partial_step::<S, D>(simd) };
        }
    }

    /// Multiplies all the rows by `T` tokens, over whole steps.
    ///
    /// # Safety
    ///
    /// As for [`Self::passes`].
    #[inline(always)]
    unsafe fn pass<S: Simd, D: Decoder, const T: usize>(&self, simd: S, first: usize, pass: usize, passes: usize) {
        let Self { matrix, rows, .. } = self;
        let width = matrix.format.row_bytes(matrix.cols);
        let inputs: [_; T] = std::array::from_fn(|token| self.inputs.token(first + token, matrix.cols).as_ptr());
        // SAFETY: the caller has this part of `out` to itself.
        let mut out: [_; T] = std::array::from_fn(|token| unsafe { self.out.part(first + token, rows.clone()) });
        let (start, bytes) = (address(matrix, rows.start), rows.len() * width);
        let distance = PREFETCH_BYTES.next_multiple_of(TILE_ROWS * width).min(bytes);
        let tiles = rows.len().div_ceil(TILE_ROWS);
        let streams = passes == 1 && tiles * width >= MIN_STREAM_BYTES;
        // The rows from one tile to the next, and from one row of a tile to the next.
        let (advance, spacing) = if streams { (1, tiles) } else { (TILE_ROWS, 1) };
        let (gap, pace) = match streams {
            true => (tiles * width, D::STEP_BYTES),
            false => (D::STEP_BYTES / passes, (TILE_ROWS * D::STEP_BYTES).div_ceil(passes)),
        };
        for tile in 0..tiles {
            let offset = tile * advance * width;
            // A single pass fetches just ahead of itself. Several share the fetching of the next item evenly.
            let ahead = match offset + distance {
                _ if streams => start + offset + STREAM_PREFETCH_BYTES,
                _ if passes > 1 => self.next + (pass * bytes + offset) / passes,
                ahead if ahead < bytes => start + ahead,
                ahead => self.next + (ahead - bytes),
            };
            if streams && tile + 1 == tiles {
                for line in (0..STREAM_PREFETCH_BYTES).step_by(CACHE_LINE) {
                    (0..TILE_ROWS).for_each(|stream| prefetch(self.next + stream * gap + line));
                }
            }
            // A tile that passes the last row repeats it.
            let places: [_; TILE_ROWS] =
                std::array::from_fn(|row| (tile * advance + row * spacing).min(rows.len() - 1));
            let weights = places.map(|place| matrix.data.as_ptr().wrapping_add((rows.start + place) * width));
            // SAFETY: the pointers are to whole rows and tokens.
            let results =
                unsafe { Tile { weights, inputs, ahead, gap, pace }.multiply::<S, D>(simd, matrix, rows.start) };
            for (out, results) in out.iter_mut().zip(results) {
                for (place, result) in places.into_iter().zip(results) {
                    out[place] = result;
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn add_partial_step<S: Simd, D: Decoder>(&self, simd: S) {
        let step = self.matrix.cols / STEP;
        for row in self.rows.clone() {
            let weights = decode_step::<S, D>(simd, self.matrix, row, step);
            for token in self.tokens.clone() {
                let inputs = &self.inputs.token(token, self.matrix.cols)[step * STEP..];
                // SAFETY: the caller has this part of `out` to itself.
                let out = unsafe { self.out.part(token, row..row + 1) };
                out[0] += inputs.iter().zip(&weights).map(|(input, weight)| input * weight).sum::<f32>();
            }
        }
    }
}

type Sums<S, const T: usize> = [[<S as Simd>::Vector; TILE_ROWS]; T];

/// Four rows by `T` tokens, whose sums stay in registers.
struct Tile<const T: usize> {
    weights: [*const u8; TILE_ROWS],
    inputs: [*const f32; T],
    /// Each step prefetches a step's bytes at four addresses, `gap` apart from `ahead` on, and moves on by `pace`.
    ahead: usize,
    gap: usize,
    pace: usize,
}

impl<const T: usize> Tile<T> {
    /// # Safety
    ///
    /// The pointers must be to rows and tokens of `matrix.cols` values.
    #[inline(always)]
    unsafe fn multiply<S: Simd, D: Decoder>(
        &mut self,
        simd: S,
        matrix: &MatrixView<'_>,
        row: usize,
    ) -> [[f32; TILE_ROWS]; T] {
        let steps = matrix.cols / STEP;
        let mut totals = [[simd.splat(0.0); TILE_ROWS]; T];
        if let Some(run) = D::SCALED_STEPS {
            let mut first = 0;
            while first < steps {
                // SAFETY: the steps are whole and within the rows.
                let sums = unsafe { self.steps::<S, D>(simd, first..steps.min(first + run)) };
                let scale = simd.splat(D::scale(matrix, row, first));
                for (totals, sums) in totals.iter_mut().zip(&sums) {
                    for (total, &sum) in totals.iter_mut().zip(sums) {
                        *total = simd.mul_add(sum, scale, *total);
                    }
                }
                first += run;
            }
        } else {
            // SAFETY: the steps are whole and within the rows.
            totals = unsafe { self.steps::<S, D>(simd, 0..steps) };
        }
        let mut results = [[0.0; TILE_ROWS]; T];
        for (results, totals) in results.iter_mut().zip(totals) {
            *results = simd.sums(totals);
        }
        results
    }

    /// # Safety
    ///
    /// The rows and tokens must hold these steps.
    #[inline(always)]
    unsafe fn steps<S: Simd, D: Decoder>(&mut self, simd: S, steps: Range<usize>) -> Sums<S, T> {
        let mut sums = [[simd.splat(0.0); TILE_ROWS]; T];
        for step in steps {
            for row in 0..TILE_ROWS {
                for line in 0..D::STEP_BYTES.div_ceil(CACHE_LINE) {
                    prefetch(self.ahead + row * self.gap + line * CACHE_LINE);
                }
            }
            self.ahead += self.pace;
            for pair in 0..STEP / (2 * S::LANES) {
                let col = step * STEP + pair * 2 * S::LANES;
                // SAFETY: the pair of vectors lies within the step.
                unsafe {
                    if D::DECODES_PAIRS {
                        for row in 0..TILE_ROWS {
                            let [low, high] = D::pair(simd, self.weights[row], col);
                            self.add(simd, &mut sums, row, col, low);
                            self.add(simd, &mut sums, row, col + S::LANES, high);
                        }
                    } else {
                        // Half as many inputs are needed at once in this order, so they stay in registers.
                        for row in 0..TILE_ROWS {
                            self.add(simd, &mut sums, row, col, D::pair(simd, self.weights[row], col)[0]);
                        }
                        for row in 0..TILE_ROWS {
                            self.add(simd, &mut sums, row, col + S::LANES, D::pair(simd, self.weights[row], col)[1]);
                        }
                    }
                }
            }
        }
        sums
    }

    /// # Safety
    ///
    /// The tokens must hold a vector from `col` on.
    #[inline(always)]
    unsafe fn add<S: Simd>(&self, simd: S, sums: &mut Sums<S, T>, row: usize, col: usize, weights: S::Vector) {
        for (sums, input) in sums.iter_mut().zip(self.inputs) {
            // SAFETY: passed on to the caller.
            sums[row] = simd.in_order(simd.mul_add(weights, unsafe { simd.load(input.add(col)) }, sums[row]));
        }
    }
}

#[cfg(test)]
mod tests;
