//! The GEMM for FP8 weights and many tokens. It decodes four rows once, and multiplies every token by that copy while it
//! is in the first-level cache. The sums are those of the GEMV, to the bit.

use std::cell::Cell;
use std::marker::PhantomData;

use spillway_ir::MatrixView;

use super::{Matmul, TILE_ROWS, Tile, passes_of, with_count};
use crate::formats::{Decoder, F32, STEP};
use crate::simd::{CACHE_LINE, Simd, prefetch};

/// Whether the copy costs less than decoding in each pass. AVX-512 decodes too quickly for that.
#[inline(always)]
pub fn pays<S: Simd, D: Decoder>(passes: usize) -> bool {
    D::DECODES_PAIRS && S::LANES <= 8 && passes > 1
}

thread_local! {
    static COPY: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// What `D` decodes, as f32, with its scales still left out.
struct Unpacked<D>(PhantomData<D>);

impl<D: Decoder> Decoder for Unpacked<D> {
    /// There is nothing to prefetch.
    const STEP_BYTES: usize = 0;
    const SCALED_STEPS: Option<usize> = D::SCALED_STEPS;

    #[inline(always)]
    unsafe fn pair<S: Simd>(simd: S, row: *const u8, col: usize) -> [S::Vector; 2] {
        // SAFETY: passed on to the caller.
        unsafe { F32::pair(simd, row, col) }
    }

    #[inline(always)]
    fn scale(matrix: &MatrixView<'_>, row: usize, step: usize) -> f32 {
        D::scale(matrix, row, step)
    }
}

impl Matmul<'_> {
    /// Multiplies all the rows by all the tokens, over whole steps.
    ///
    /// # Safety
    ///
    /// As for [`Self::passes`].
    // Inlined, it would cost the GEMV some of its registers.
    #[inline(never)]
    pub(super) unsafe fn unpacked_passes<S: Simd, D: Decoder>(&self, simd: S) {
        // SAFETY: passed on to the caller.
        simd.enable(
            #[inline(always)]
            || unsafe { self.unpacked_tiles::<S, D>(simd) },
        );
    }

    /// # Safety
    ///
    /// As for [`Self::passes`].
    #[inline(always)]
    unsafe fn unpacked_tiles<S: Simd, D: Decoder>(&self, simd: S) {
        let Self { matrix, rows, .. } = self;
        let (width, cols) = (matrix.format.row_bytes(matrix.cols), matrix.cols / STEP * STEP);
        // Rows that lay a power of two apart would share cache sets.
        let (stride, mut buffer) = (cols + STEP, COPY.take());
        buffer.resize(buffer.len().max(TILE_ROWS * stride + CACHE_LINE), 0.0);
        let copy = buffer.as_mut_ptr().wrapping_add(buffer.as_ptr().align_offset(CACHE_LINE));
        for first_row in rows.clone().step_by(TILE_ROWS) {
            // A tile that passes the last row repeats it.
            let places: [_; TILE_ROWS] = std::array::from_fn(|row| (first_row + row).min(rows.end - 1));
            for (index, row) in places.into_iter().enumerate() {
                let (codes, ahead) =
                    (matrix.data[row * width..][..width].as_ptr(), self.next + (row - rows.start) * width);
                (ahead..ahead + width).step_by(CACHE_LINE).for_each(prefetch);
                for col in (0..cols).step_by(2 * S::LANES) {
                    // SAFETY: the pair lies within a whole step of the row, and within the copy's row.
                    unsafe {
                        let [low, high] = D::pair(simd, codes, col);
                        simd.store(copy.add(index * stride + col), low);
                        simd.store(copy.add(index * stride + col + S::LANES), high);
                    }
                }
            }
            let weights = std::array::from_fn(|row| copy.wrapping_add(row * stride).cast_const().cast());
            for tokens in passes_of::<S>(self.tokens.clone()) {
                // SAFETY: the copy has the rows' whole steps, and the caller answers for `out`.
                with_count!(S, tokens.len(), |T| unsafe {
                    self.unpacked_pass::<S, D, T>(simd, weights, places, tokens.start)
                });
            }
        }
        COPY.set(buffer);
    }

    /// # Safety
    ///
    /// As for [`Self::passes`], and `weights` must be the copies of the rows at `places`.
    #[inline(always)]
    unsafe fn unpacked_pass<S: Simd, D: Decoder, const T: usize>(
        &self,
        simd: S,
        weights: [*const u8; TILE_ROWS],
        places: [usize; TILE_ROWS],
        first: usize,
    ) {
        let inputs: [_; T] = std::array::from_fn(|token| self.inputs.token(first + token, self.matrix.cols).as_ptr());
        let mut tile = Tile { weights, inputs, ahead: 0, gap: 0, pace: 0 };
        // SAFETY: the pointers are to whole rows and tokens.
        let results = unsafe { tile.multiply::<S, Unpacked<D>>(simd, self.matrix, self.rows.start) };
        for (token, results) in (first..).zip(results) {
            // SAFETY: the caller has this part of `out` to itself.
            let out = unsafe { self.out.part(token, self.rows.clone()) };
            for (place, result) in places.into_iter().zip(results) {
                out[place - self.rows.start] = result;
            }
        }
    }
}
