//! The integer GEMV, for one or two tokens: rows are multiplied as they are unpacked.

use std::array::from_fn;

use super::lanes::{Eight, Lanes};
use super::token::Token;
use super::unpack::{Sink, Step, Unpacker, unit_groups, walk, with_unpacker};
use crate::matmul::Matmul;

/// Rows take turns from this many streams, which a core reads faster than one.
const STREAMS: usize = 4;
/// How far ahead each stream is fetched, at least.
const PREFETCH_BYTES: usize = 1024;

struct Dots<L: Lanes, const T: usize> {
    lanes: L,
    tokens: [Token; T],
    /// The sums from one set of minimums to the next.
    spacing: usize,
    totals: [L::Floats; T],
    minimums: [Eight; T],
}

impl<L: Lanes, const T: usize> Sink<L> for Dots<L, T> {
    #[inline(always)]
    unsafe fn step(&mut self, index: usize, Step { codes, scales }: Step<L>) {
        for (total, token) in self.totals.iter_mut().zip(&self.tokens) {
            // SAFETY: the token is as long as the row.
            *total = self.lanes.add_products(*total, scales, codes, unsafe { token.step::<L>(index) });
        }
    }

    #[inline(always)]
    unsafe fn minimums(&mut self, index: usize, minimums: Eight) {
        for (total, token) in self.minimums.iter_mut().zip(&self.tokens) {
            // SAFETY: the token is as long as the row.
            *total = minimums.mul_add(unsafe { token.sums(self.lanes, index * self.spacing) }, *total);
        }
    }
}

/// Multiplies by the `T` tokens from `first` on.
///
/// # Safety
///
/// As for [`Matmul::run`]. The matrix must have an unpacker and be a step wide at least, and each token as wide.
pub unsafe fn multiply<L: Lanes, const T: usize>(
    lanes: L,
    matmul: &Matmul<'_>,
    first: usize,
    token: impl Fn(usize) -> Token,
    factor: f32,
) {
    let Matmul { matrix, rows, out, next, .. } = matmul;
    let (width, height) = (matrix.format.row_bytes(matrix.cols), rows.len().div_ceil(STREAMS));
    let job = Job {
        data: &matrix.data[rows.start * width..rows.end * width],
        width,
        height,
        lead: PREFETCH_BYTES.div_ceil(width).min(height),
        next: *next,
        factor,
        tokens: from_fn(|index| token(first + index)),
        // SAFETY: the caller has this part of the output to itself.
        out: from_fn(|index| unsafe { out.part(first + index, rows.clone()) }),
    };
    with_unpacker!(matrix.format, |U| lanes.enable(
        #[inline(always)]
        // SAFETY: the caller vouches for the lengths.
        || unsafe { Job::<T>::run::<L, U>(job, lanes) }
    ));
}

struct Job<'a, const T: usize> {
    data: &'a [u8],
    /// A row's bytes.
    width: usize,
    /// A stream's rows, and how many of them it is fetched ahead.
    height: usize,
    lead: usize,
    next: usize,
    factor: f32,
    tokens: [Token; T],
    out: [&'a mut [f32]; T],
}

impl<const T: usize> Job<'_, T> {
    /// # Safety
    ///
    /// The rows must be in this format and a step wide at least, and the tokens as wide.
    #[inline(always)]
    unsafe fn run<L: Lanes, U: Unpacker>(self, lanes: L) {
        let Self { data, width, height, lead, next, factor, tokens, out } = self;
        let (zero, spacing) = (Eight::splat(lanes, 0.0), unit_groups::<L, U>());
        for place in 0..height {
            let ahead = match place + lead {
                place if place < height => data.as_ptr().addr() + place * width,
                place => next + (place - height) * width,
            };
            let mut totals = [[zero; STREAMS]; T];
            for stream in 0..STREAMS {
                let start = (place + stream * height) * width;
                let Some(row) = data.get(start..start + width) else { break };
                let mut dots = Dots { lanes, tokens, spacing, totals: [lanes.zero(); T], minimums: [zero; T] };
                // SAFETY: passed on to the caller.
                unsafe { walk::<L, U>(lanes, row, ahead + stream * height * width, &mut dots) };
                for (token, totals) in totals.iter_mut().enumerate() {
                    totals[stream] = lanes.fold(dots.totals[token]) - dots.minimums[token];
                }
            }
            for token in 0..T {
                for (stream, sum) in Eight::sums(totals[token]).into_iter().enumerate() {
                    if let Some(out) = out[token].get_mut(place + stream * height) {
                        *out = sum * (factor * tokens[token].scale);
                    }
                }
            }
        }
    }
}
