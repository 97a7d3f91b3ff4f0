//! K-quants and IQ4, whose scales are searched for. In a block of 256, groups have small integer scales under one f16.
//!
//! A block is held column by column, with a lane for each group, so that every step of a search serves all groups at
//! once. An error counts for more the larger its value is, as a model suffers most where large weights are clipped.

use std::array::from_fn;

use half::f16;
use spillway_ir::codebooks::IQ4;

use super::{F16_LIMIT, byte, clamp_finite, inverse, planes, put_f16, rounded};

/// What the codes of each group stand for: `scale · code − minimum`.
#[derive(Clone, Copy)]
struct Grid<const G: usize> {
    scale: [f32; G],
    minimum: [f32; G],
}

impl<const G: usize> Grid<G> {
    fn centred(scale: [f32; G]) -> Self {
        Self { scale, minimum: [0.0; G] }
    }
}

/// The grid of least error so far, for each group.
struct Best<const G: usize> {
    grid: Grid<G>,
    error: [f32; G],
}

impl<const G: usize> Best<G> {
    fn new() -> Self {
        Self { grid: Grid::centred([0.0; G]), error: [f32::INFINITY; G] }
    }

    /// An error of NaN never wins.
    #[inline(always)]
    fn offer(&mut self, grid: &Grid<G>, error: [f32; G]) {
        for (g, error) in error.into_iter().enumerate() {
            let pick = |new: f32, old: f32| if error < self.error[g] { new } else { old };
            self.grid.scale[g] = pick(grid.scale[g], self.grid.scale[g]);
            self.grid.minimum[g] = pick(grid.minimum[g], self.grid.minimum[g]);
            self.error[g] = pick(error, self.error[g]);
        }
    }
}

/// `G` groups of `N` columns, whose codes lie within `codes`: any whole number there, or if `UNEVEN` IQ4's levels.
struct Block<const N: usize, const G: usize, const UNEVEN: bool = false> {
    values: [[f32; G]; N],
    weights: [[f32; G]; N],
    codes: [f32; 2],
}

#[inline(always)]
fn within(value: f32, [low, high]: [f32; 2]) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

const IQ4_ENDS: [f32; 2] = [IQ4[0] as f32, IQ4[15] as f32];

/// Adds up `rise` for each step between IQ4's levels that lies below the level nearest to a value.
#[inline(always)]
fn climb(value: f32, rise: impl Fn(f32) -> f32) -> f32 {
    (1..IQ4.len()).fold(0.0, |sum, level| {
        let [low, high] = [IQ4[level - 1], IQ4[level]].map(f32::from);
        sum + if value > (low + high) / 2.0 { rise(high - low) } else { 0.0 }
    })
}

impl<const N: usize, const G: usize, const UNEVEN: bool> Block<N, G, UNEVEN> {
    #[inline(always)]
    fn new(values: &[f32; 256], codes: [f32; 2]) -> Self {
        let values: [[f32; G]; N] = from_fn(|col| from_fn(|g| clamp_finite(values[g * N + col], F16_LIMIT)));
        let mut block = Self { values, weights: values, codes };
        let typical = block.fold(|sum, value, _, _| sum + value * value).map(|sum| (sum / N as f32).sqrt());
        for weights in &mut block.weights {
            weights.iter_mut().zip(typical).for_each(|(weight, typical)| *weight = weight.abs() + typical);
        }
        block
    }

    /// Folds each group from zero. `step` also gets a value, its weight and the group's index.
    #[inline(always)]
    fn fold(&self, step: impl Fn(f32, f32, f32, usize) -> f32) -> [f32; G] {
        let mut folded = [0.0; G];
        for (values, weights) in self.values.iter().zip(&self.weights) {
            for g in 0..G {
                folded[g] = step(folded[g], values[g], weights[g], g);
            }
        }
        folded
    }

    /// Gives the nearest code for a value of a group.
    #[inline(always)]
    fn coder(&self, grid: &Grid<G>) -> impl Fn(f32, usize) -> f32 {
        let (per_scale, minimum, codes) = (grid.scale.map(inverse), grid.minimum, self.codes);
        move |value, g| {
            let steps = (value + minimum[g]) * per_scale[g];
            if UNEVEN { codes[0] + climb(steps, |rise| rise) } else { rounded(within(steps, codes)) }
        }
    }

    #[inline(never)]
    fn error(&self, grid: &Grid<G>) -> [f32; G] {
        let code = self.coder(grid);
        self.fold(|sum, value, weight, g| {
            let miss = grid.scale[g] * code(value, g) - (value + grid.minimum[g]);
            sum + weight * miss * miss
        })
    }

    /// The codes in the order of their columns, counted from the lowest.
    fn codes(&self, grid: &Grid<G>) -> [u8; 256] {
        let (code, mut codes) = (self.coder(grid), [0; 256]);
        let index = |code: f32| if UNEVEN { climb(code, |_| 1.0) } else { code - self.codes[0] };
        for (col, values) in self.values.iter().enumerate() {
            let found: [u8; G] = from_fn(|g| byte(index(code(values[g], g))));
            (0..G).for_each(|g| codes[g * N + col] = found[g]);
        }
        codes
    }

    /// Keeps the codes that a grid gives, and returns the grid that suits them best, by least squares, and its error.
    /// `totals` are the weighted sums of 1, the values and their squares.
    #[inline(never)]
    fn refit(&self, grid: &Grid<G>, totals: &[[f32; G]; 3]) -> (Grid<G>, [f32; G]) {
        let (code, [w, x, xx]) = (self.coder(grid), totals);
        let [mut q, mut qq, mut qx] = [[0.0; G]; 3];
        for (values, weights) in self.values.iter().zip(&self.weights) {
            for g in 0..G {
                let code = code(values[g], g);
                let weighted = weights[g] * code;
                (q[g], qq[g], qx[g]) = (q[g] + weighted, qq[g] + weighted * code, qx[g] + weighted * values[g]);
            }
        }
        // The format has no negative minimums.
        let minimum: [f32; G] = from_fn(|g| {
            // Where the codes hardly vary, the line's slope would be all rounding error.
            let spread = w[g] * qq[g] - q[g] * q[g];
            let free = if spread > 0.01 * w[g] * w[g] { (q[g] * qx[g] - qq[g] * x[g]) / spread } else { 0.0 };
            within(free, [0.0, 2.0 * F16_LIMIT])
        });
        let scale: [f32; G] = from_fn(|g| (qx[g] + minimum[g] * q[g]) / qq[g]);
        let error = from_fn(|g| {
            let shifted = xx[g] + minimum[g] * (2.0 * x[g] + minimum[g] * w[g]);
            shifted - scale[g] * (qx[g] + minimum[g] * q[g])
        });
        (Grid { scale, minimum }, error)
    }

    /// The best grid that is found with scales and minimums of any precision.
    fn ideal(&self) -> Grid<G> {
        /// How many steps a first guess leaves the least and the greatest value outside its ends.
        const OVERHANGS: [[f32; 2]; 14] = [
            [0.0, 0.0],
            [0.0, 0.35],
            [0.35, 0.0],
            [0.0, -0.35],
            [-0.35, 0.0],
            [0.3, 0.3],
            [-0.3, -0.3],
            [0.3, -0.3],
            [-0.3, 0.3],
            [0.7, 0.1],
            [0.1, 0.7],
            [0.6, 0.6],
            [0.7, -0.3],
            [-0.3, 0.7],
        ];
        let low = self.fold(|low, value, _, _| if value < low { value } else { low });
        let span = self.fold(|span, value, _, g| if value - low[g] > span { value - low[g] } else { span });
        let totals = [
            self.fold(|sum, _, weight, _| sum + weight),
            self.fold(|sum, value, weight, _| sum + weight * value),
            self.fold(|sum, value, weight, _| sum + weight * value * value),
        ];
        let guess = |[below, above]: [f32; 2]| {
            let scale = span.map(|span| span / (self.codes[1] + below + above));
            Grid { scale, minimum: from_fn(|g| -low[g] - below * scale[g]) }
        };
        // This one stands where no line can be fitted, as in a group of equal values.
        let plain = guess([0.0; 2]);
        let mut best = Best { grid: plain, error: self.error(&plain) };
        for overhang in OVERHANGS {
            let (grid, error) = self.refit(&guess(overhang), &totals);
            best.offer(&grid, error);
        }
        let (grid, error) = self.refit(&best.grid, &totals);
        best.offer(&grid, error);
        best.grid
    }

    /// The value of each group that is furthest from zero.
    fn peaks(&self) -> [f32; G] {
        self.fold(|peak, value, _, _| if value.abs() > peak.abs() { value } else { peak })
    }

    /// The best scales that are found, of any precision and either sign, where there are no minimums.
    fn ideal_scales(&self) -> [f32; G] {
        let (peaks, mut best) = (self.peaks(), Best::new());
        // A first guess puts the peak near either end of the codes.
        for reach in self.codes.into_iter().flat_map(|end| [0.86, 0.93, 1.0, 1.07, 1.15].map(|share| share * end)) {
            let guess = Grid::centred(peaks.map(|peak| peak / reach));
            let code = self.coder(&guess);
            let [mut qq, mut qx] = [[0.0; G]; 2];
            for (values, weights) in self.values.iter().zip(&self.weights) {
                for g in 0..G {
                    let code = code(values[g], g);
                    (qq[g], qx[g]) = (qq[g] + weights[g] * code * code, qx[g] + weights[g] * code * values[g]);
                }
            }
            let scale: [f32; G] = from_fn(|g| qx[g] / qq[g]);
            best.offer(&Grid::centred(scale), from_fn(|g| -scale[g] * qx[g]));
        }
        best.grid.scale
    }

    /// The block's f16, each group's multiple of it from −32 on, and the codes.
    fn with_signed_scales(&self) -> (f32, [u8; G], [u8; 256]) {
        const SIX_BITS: [f32; 2] = [-32.0, 31.0];
        let ideal = self.ideal_scales();
        let extreme = ideal.into_iter().fold(0_f32, |most, scale| if scale.abs() > most.abs() { scale } else { most });
        let (unit, mut best) = (unit(&ideal, -SIX_BITS[0]).copysign(-extreme), Best::new());
        for step in [0.0, -1.0, 1.0] {
            let grid = Grid::centred(ideal.map(|scale| rounded(within(scale * inverse(unit) + step, SIX_BITS)) * unit));
            best.offer(&grid, self.error(&grid));
        }
        (unit, best.grid.scale.map(|scale| byte(scale * inverse(unit) - SIX_BITS[0])), self.codes(&best.grid))
    }

    /// The f16s of the scales and of the minimums, each group's multiples of them up to `most`, and the codes.
    fn with_minimums(&self, most: f32) -> ([f32; 2], [[u8; G]; 2], [u8; 256]) {
        let (ideal, top) = (self.ideal(), self.codes[1]);
        let units = [unit(&ideal.scale, most), unit(&ideal.minimum, most)];
        let near = |value: f32, unit: f32, step: f32| rounded(within(value * inverse(unit) + step, [0.0, most])) * unit;
        let mut best = Best::new();
        for scale_step in [0.0, -1.0, 1.0] {
            let scale = ideal.scale.map(|scale| near(scale, units[0], scale_step));
            for step in [-0.5, 0.5] {
                // The minimum follows the scale, so that the middle of the grid stays where it was.
                let centred = |g: usize| ideal.minimum[g] + (scale[g] - ideal.scale[g]) * top / 2.0;
                let grid = Grid { scale, minimum: from_fn(|g| near(centred(g), units[1], step)) };
                best.offer(&grid, self.error(&grid));
            }
        }
        let counts = |multiples: [f32; G], unit: f32| multiples.map(|multiple| byte(multiple * inverse(unit)));
        (units, [counts(best.grid.scale, units[0]), counts(best.grid.minimum, units[1])], self.codes(&best.grid))
    }
}

/// The least f16 of which `steps` reach the greatest of the values.
fn unit(values: &[f32], steps: f32) -> f32 {
    let wanted = (values.iter().fold(0.0, |most, value| value.abs().max(most)) / steps).min(F16_LIMIT);
    let nearest = f16::from_f32(wanted);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < wanted)).to_f32()
}

/// Writes the 16 bytes of scales and minimums, and returns codes up to `top`.
fn with_minimums(values: &[f32; 256], top: f32, out: &mut [u8]) -> [u8; 256] {
    let (units, counts, codes) = Block::<32, 8>::new(values, [0.0, top]).with_minimums(63.0);
    out[12..16].fill(0);
    for (which, counts) in counts.into_iter().enumerate() {
        put_f16(units[which], &mut out[2 * which..]);
        for g in 0..4 {
            out[4 + 4 * which + g] = counts[g] | counts[g + 4] >> 4 << 6;
            out[12 + g] |= (counts[g + 4] & 15) << (4 * which);
        }
    }
    codes
}

pub fn q2_k(values: &[f32; 256], out: &mut [u8; 84]) {
    let (units, counts, codes) = Block::<16, 16>::new(values, [0.0, 3.0]).with_minimums(15.0);
    planes::<4, 16>(counts.as_flattened(), 0, &mut out[..16]);
    planes::<2, 32>(&codes, 0, &mut out[16..80]);
    put_f16(units[0], &mut out[80..]);
    put_f16(units[1], &mut out[82..]);
}

pub fn q3_k(values: &[f32; 256], out: &mut [u8; 110]) {
    let (unit, counts, codes) = Block::<16, 16>::new(values, [-4.0, 3.0]).with_signed_scales();
    planes::<1, 32>(&codes, 2, &mut out[..32]);
    planes::<2, 32>(&codes, 0, &mut out[32..96]);
    planes::<4, 8>(&counts, 0, &mut out[96..104]);
    planes::<2, 4>(&counts, 4, &mut out[104..108]);
    put_f16(unit, &mut out[108..]);
}

pub fn q4_k(values: &[f32; 256], out: &mut [u8; 144]) {
    planes::<4, 32>(&with_minimums(values, 15.0, out), 0, &mut out[16..]);
}

pub fn q5_k(values: &[f32; 256], out: &mut [u8; 176]) {
    let codes = with_minimums(values, 31.0, out);
    planes::<1, 32>(&codes, 4, &mut out[16..48]);
    planes::<4, 32>(&codes, 0, &mut out[48..]);
}

pub fn q6_k(values: &[f32; 256], out: &mut [u8; 210]) {
    let block = Block::<16, 16>::new(values, [-32.0, 31.0]);
    // A scale's sign turns the longer side of the codes toward the largest value.
    let tight = block.peaks().map(|peak| peak / -32.0);
    // With only 16 values, a somewhat coarser grid often falls better, so even the largest scale has room to grow.
    let unit = unit(&tight, 120.0);
    let mut best = Best::new();
    for step in -1..13 {
        let per_unit = (1.0 + 0.009 * step as f32) * inverse(unit);
        let scale = tight.map(|scale| rounded(within(scale * per_unit, [-128.0, 127.0])) * unit);
        let grid = Grid::centred(scale);
        best.offer(&grid, block.error(&grid));
    }
    let codes = block.codes(&best.grid);
    planes::<4, 64>(&codes, 0, &mut out[..128]);
    planes::<2, 32>(&codes, 4, &mut out[128..192]);
    out[192..208].copy_from_slice(&best.grid.scale.map(|scale| byte(scale * inverse(unit))));
    put_f16(unit, &mut out[208..]);
}

pub fn iq4_xs(values: &[f32; 256], out: &mut [u8; 136]) {
    let (unit, counts, codes) = Block::<32, 8, true>::new(values, IQ4_ENDS).with_signed_scales();
    put_f16(unit, out);
    planes::<2, 1>(&counts, 4, &mut out[2..4]);
    planes::<4, 1>(&counts, 0, &mut out[4..8]);
    planes::<4, 16>(&codes, 0, &mut out[8..]);
}

/// Eight blocks are searched at once, as the groups of one.
pub fn iq4_nl(values: &[f32], out: &mut [u8]) {
    for (values, out) in values.chunks(256).zip(out.chunks_mut(8 * 18)) {
        let mut padded = [0.0; 256];
        padded[..values.len()].copy_from_slice(values);
        let block = Block::<32, 8, true>::new(&padded, IQ4_ENDS);
        let scales = block.ideal_scales().map(|scale| f16::from_f32(scale).to_f32());
        let codes = block.codes(&Grid::centred(scales));
        for ((out, scale), codes) in out.chunks_mut(18).zip(scales).zip(codes.chunks(32)) {
            put_f16(scale, out);
            planes::<4, 16>(codes, 0, &mut out[2..]);
        }
    }
}
