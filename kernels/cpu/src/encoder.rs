//! The layers of a BERT-style encoder: bidirectional attention, post-LayerNorm and GELU, in f32.
//!
//! It is no `Program`, since it has no cache, no sampler and no steps. A sequence's result does not depend on the rest
//! of its batch.

use std::ops::Range;

use spillway_ir::{Matrix, Result};

use crate::math::{add_scaled, exp, max_of, scale, sum_of};
use crate::matmul::Inputs;
use crate::memory::{Grid, Zeroed, carve, whole_lines};
use crate::ops::{CHUNK_ROWS, for_rows, multiply};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// Queries that attention works on together.
const QUERIES: usize = 4;
/// Keys and a head's values are padded to a multiple of this, which is two of the widest vectors.
const COLUMNS: usize = 32;

/// A matrix of floats, and a bias for each of its rows.
pub struct Affine {
    pub weight: Matrix,
    pub bias: Vec<f32>,
}

pub struct LayerNorm {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
    pub eps: f32,
}

pub struct EncoderLayer {
    /// The queries' rows, then the keys' and the values'.
    pub qkv: Affine,
    pub attention_out: Affine,
    pub attention_norm: LayerNorm,
    pub up: Affine,
    pub down: Affine,
    pub ffn_norm: LayerNorm,
}

pub struct EncoderWeights {
    pub heads: usize,
    pub embedding_norm: LayerNorm,
    pub layers: Vec<EncoderLayer>,
}

pub struct EncoderRunner {
    pool: Pool,
    isa: Isa,
    scratch: Zeroed<f32>,
}

impl EncoderRunner {
    /// With the fastest instruction set, or else the `portable` one.
    pub fn new(threads: usize, portable: bool) -> Result<Self> {
        let isa = Isa::available().next().filter(|_| !portable).map_or(Isa::PORTABLE, |(_, isa)| isa);
        Ok(Self { pool: Pool::new(threads)?, isa, scratch: Zeroed::new(1)? })
    }

    /// Turns the summed embeddings of sequences of these `lengths`, end to end, into their last hidden states.
    pub fn run(&mut self, weights: &EncoderWeights, states: &mut [f32], lengths: &[usize]) -> Result<()> {
        let width = weights.embedding_norm.weight.len();
        let (tokens, head) = (states.len() / width, width / weights.heads);
        let widest = weights.layers.iter().map(|layer| layer.up.bias.len()).fold(3 * width, usize::max);
        let keys = lengths.iter().max().map_or(0, |longest| longest.next_multiple_of(COLUMNS));
        let for_thread =
            keys * (head + head.next_multiple_of(COLUMNS) + QUERIES) + QUERIES * head.next_multiple_of(COLUMNS);
        let sizes = [tokens * width, tokens * width, tokens * widest, for_thread * self.pool.threads()];
        let needed = sizes.map(whole_lines).iter().sum();
        if self.scratch.len() < needed {
            self.scratch = Zeroed::new(needed)?;
        }
        let Self { pool, isa, scratch } = self;
        let (isa, mut scratch) = (*isa, &mut scratch[..]);
        let [hidden, narrow, wide, attention] = sizes.map(|size| carve(&mut scratch, size));
        let ends = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length) + length));
        let sequences = Vec::from_iter(ends.zip(lengths).map(|(end, length)| end - length..end));

        hidden.fill(0.0);
        add_and_normalize(pool, isa, hidden, states, &weights.embedding_norm);
        for layer in &weights.layers {
            let qkv = &mut wide[..tokens * 3 * width];
            project::<false>(pool, isa, &layer.qkv, hidden, qkv);
            let (out, own) = (Grid::new(narrow, width), Grid::new(attention, for_thread));
            pool.run(sequences.len() * weights.heads, |item, thread| {
                let (rows, first) = (sequences[item / weights.heads].clone(), item % weights.heads * head);
                let head = Head { qkv, width, rows, cols: first..first + head };
                // SAFETY: a head of a sequence belongs to one item, and no two items run at once on a thread.
                vectorized!(isa, |simd| unsafe { head.attend(simd, own.row(thread), out) });
            });
            project::<false>(pool, isa, &layer.attention_out, narrow, &mut wide[..tokens * width]);
            add_and_normalize(pool, isa, hidden, wide, &layer.attention_norm);
            let inner = &mut wide[..tokens * layer.up.bias.len()];
            project::<true>(pool, isa, &layer.up, hidden, inner);
            project::<false>(pool, isa, &layer.down, inner, narrow);
            add_and_normalize(pool, isa, hidden, narrow, &layer.ffn_norm);
        }
        states.copy_from_slice(hidden);
        Ok(())
    }
}

fn project<const GELU: bool>(pool: &mut Pool, isa: Isa, affine: &Affine, input: &[f32], out: &mut [f32]) {
    let Affine { weight, bias } = affine;
    // A chunk's inputs are read again for each block of rows, so they should stay in the second-level cache.
    let chunk = ((96 << 10) / weight.cols).clamp(20, CHUNK_ROWS);
    for (input, out) in input.chunks(chunk * weight.cols).zip(out.chunks_mut(chunk * weight.rows)) {
        multiply(pool, isa, std::slice::from_ref(weight), Inputs::new(input, weight.cols), out, |_, _, _| {});
    }
    for_rows(
        pool,
        isa,
        out,
        weight.rows,
        #[inline(always)]
        |_, row| {
            for (value, bias) in row.iter_mut().zip(bias) {
                *value = if GELU { gelu(*value + bias) } else { *value + bias };
            }
        },
    );
}

/// `x · Φ(x)`, with Abramowitz and Stegun's 7.1.26 for the error function, which is within 1.5e-7 of it.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-z * z);
    x * if x > 0.0 { 1.0 - tail } else { tail }
}

fn add_and_normalize(pool: &mut Pool, isa: Isa, hidden: &mut [f32], added: &[f32], norm: &LayerNorm) {
    let width = norm.weight.len();
    for_rows(
        pool,
        isa,
        hidden,
        width,
        #[inline(always)]
        |index, row| {
            add_scaled(row, 1.0, &added[index * width..][..width]);
            let mean = sum_of(row, |value| value) / width as f32;
            let factor = 1.0 / (sum_of(row, |value| (value - mean) * (value - mean)) / width as f32 + norm.eps).sqrt();
            for ((value, weight), bias) in row.iter_mut().zip(&norm.weight).zip(&norm.bias) {
                *value = (*value - mean) * factor * weight + bias;
            }
        },
    );
}

/// One attention head of one sequence.
struct Head<'a> {
    qkv: &'a [f32],
    width: usize,
    rows: Range<usize>,
    cols: Range<usize>,
}

impl Head<'_> {
    /// Part 0 is a token's query, 1 its key and 2 its value.
    #[inline(always)]
    fn part(&self, part: usize, token: usize) -> &[f32] {
        &self.qkv[((self.rows.start + token) * 3 + part) * self.width..][self.cols.clone()]
    }

    /// # Safety
    ///
    /// Nothing else may use its rows and columns of `out` meanwhile.
    #[inline(always)]
    unsafe fn attend<S: Simd>(&self, simd: S, mut scratch: &mut [f32], out: Grid<'_>) {
        let (length, size) = (self.rows.len(), self.cols.len());
        let (key_stride, value_stride) = (length.next_multiple_of(COLUMNS), size.next_multiple_of(COLUMNS));
        // What lies in the padding only reaches results that are dropped.
        let (keys, values) = (carve(&mut scratch, size * key_stride), carve(&mut scratch, length * value_stride));
        let (scores, mixed) = (carve(&mut scratch, QUERIES * key_stride), carve(&mut scratch, QUERIES * value_stride));
        let factor = 1.0 / (size as f32).sqrt();
        for token in 0..length {
            for (col, key) in self.part(1, token).iter().enumerate() {
                keys[col * key_stride + token] = key * factor;
            }
            values[token * value_stride..][..size].copy_from_slice(self.part(2, token));
        }
        for first in (0..length).step_by(QUERIES) {
            // A group that passes the last query repeats it.
            combine_rows(
                simd,
                std::array::from_fn(|query| self.part(0, (first + query).min(length - 1))),
                keys,
                scores,
            );
            let mut totals = [0.0; QUERIES];
            for (scores, total) in scores.chunks_mut(key_stride).zip(&mut totals) {
                let highest = max_of(&scores[..length], |score| score);
                scores.iter_mut().for_each(|score| *score = exp(*score - highest));
                *total = sum_of(&scores[..length], |weight| weight);
            }
            combine_rows(simd, std::array::from_fn(|query| &scores[query * key_stride..][..length]), values, mixed);
            for query in 0..QUERIES.min(length - first) {
                // SAFETY: passed on to the caller.
                let out = unsafe { out.part(self.rows.start + first + query, self.cols.clone()) };
                out.copy_from_slice(&mixed[query * value_stride..][..size]);
                scale(out, 1.0 / totals[query]);
            }
        }
    }
}

/// Makes each row of `out` the sum of the rows of `matrix`, weighted by its `factors`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "it indexes four slices and a pointer")]
fn combine_rows<S: Simd>(simd: S, factors: [&[f32]; QUERIES], matrix: &[f32], out: &mut [f32]) {
    let (stride, rows) = (out.len() / QUERIES, factors[0].len());
    assert!(stride.is_multiple_of(2 * S::LANES) && matrix.len() == rows * stride);
    assert!(factors.iter().all(|factors| factors.len() == rows));
    for col in (0..stride).step_by(2 * S::LANES) {
        let mut sums = [[simd.splat(0.0); 2]; QUERIES];
        for row in 0..rows {
            let place = matrix.as_ptr().wrapping_add(row * stride + col);
            // SAFETY: by the first assertion, two vectors lie within the row.
            let pair = unsafe { [simd.load(place), simd.load(place.add(S::LANES))] };
            for query in 0..QUERIES {
                let factor = simd.splat(factors[query][row]);
                sums[query] =
                    [simd.mul_add(factor, pair[0], sums[query][0]), simd.mul_add(factor, pair[1], sums[query][1])];
            }
        }
        for (query, [low, high]) in sums.into_iter().enumerate() {
            let place = out[query * stride + col..][..2 * S::LANES].as_mut_ptr();
            // SAFETY: the slice has room for two vectors.
            unsafe {
                simd.store(place, low);
                simd.store(place.add(S::LANES), high);
            }
        }
    }
}
