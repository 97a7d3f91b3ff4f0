//! The integer GEMM, for several tokens: a panel of rows is unpacked once, and then multiplied by code that knows no
//! format.
//!
//! The arithmetic is that of `direct`, in the same order.

use std::arch::x86_64::__m512i;
use std::cell::RefCell;
use std::ops::Range;

use spillway_ir::GROUP_COLS;

use super::lanes::{Eight, Lanes};
use super::token::Token;
use super::unpack::{Sink, Step, Unpacker, unit_groups, walk, with_unpacker};
use crate::matmul::{Matmul, address};
use crate::memory::block;
use crate::simd::{CACHE_LINE, prefetch};

/// The most tokens in a pass over the panel, whose sums stay in registers.
const TOKENS: usize = 8;
/// Fewer tokens are faster without a panel.
pub const MIN_TOKENS: usize = 5;
/// Columns of those tokens that stay in the first-level cache.
const SPAN_COLS: usize = 1024;
/// A panel for one pass stays in the first-level cache. One for several is in the second, and pays for fetching tokens.
const PANEL_BYTES: [usize; 2] = [24 << 10, 160 << 10];

thread_local! {
    static MEMORY: RefCell<Vec<__m512i>> = const { RefCell::new(Vec::new()) };
}

/// An unpacked row.
struct Row<L: Lanes> {
    /// Sums that wait for the next span of columns.
    carried: *mut L::Floats,
    steps: *mut Step<L>,
    minimums: *mut Eight,
}

impl<L: Lanes> Sink<L> for Row<L> {
    #[inline(always)]
    unsafe fn step(&mut self, index: usize, step: Step<L>) {
        // SAFETY: the row has room for all its steps.
        unsafe { self.steps.add(index).write(step) }
    }

    #[inline(always)]
    unsafe fn minimums(&mut self, index: usize, minimums: Eight) {
        // SAFETY: the row has room for all its minimums.
        unsafe { self.minimums.add(index).write(minimums) }
    }
}

#[derive(Clone, Copy)]
struct Panel<'a, L> {
    lanes: L,
    matmul: &'a Matmul<'a>,
    factor: f32,
    memory: *mut __m512i,
    /// In each row.
    steps: usize,
    minimums: usize,
    lines: usize,
    /// The sums from one set of minimums to the next.
    spacing: usize,
}

/// # Safety
///
/// As for [`Matmul::run`]. The matrix must have an unpacker and be a step wide at least, and each token as wide.
/// There must be [`MIN_TOKENS`] at least.
pub unsafe fn multiply<L: Lanes>(lanes: L, matmul: &Matmul<'_>, token: impl Fn(usize) -> Token, factor: f32) {
    let Matmul { matrix, rows, tokens, next, .. } = matmul;
    let shape = with_unpacker!(matrix.format, |U| (unit_groups::<L, U>(), U::MINIMUMS));
    let ((spacing, minimums), groups) = (shape.expect("the format has an unpacker"), matrix.cols / GROUP_COLS);
    let minimums = groups.div_ceil(spacing) * minimums;
    let steps = groups.div_ceil(L::GROUPS);
    let bytes = TOKENS * size_of::<L::Floats>() + steps * size_of::<Step<L>>() + minimums * size_of::<Eight>();
    let (lines, passes) = (bytes.div_ceil(CACHE_LINE), tokens.len().div_ceil(TOKENS));
    let height = 1 << (PANEL_BYTES[usize::from(passes > 1)] / bytes).clamp(1, rows.len()).ilog2();
    let width = matrix.format.row_bytes(matrix.cols);
    let ahead = |row: usize| match row + height {
        row if row < rows.end => address(matrix, row),
        row => next + (row - rows.end) * width,
    };
    MEMORY.with_borrow_mut(|memory| {
        memory.resize(memory.len().max(height * lines), bytemuck::Zeroable::zeroed());
        let panel = Panel { lanes, matmul, factor, memory: memory.as_mut_ptr(), steps, minimums, lines, spacing };
        for places in (0..rows.len().div_ceil(height)).map(|index| block(index, height, rows.len())) {
            let rows = rows.start + places.start..rows.start + places.end;
            // SAFETY: the memory holds this many rows, and the caller answers for the rest.
            unsafe {
                panel.unpack(rows.clone(), |row| if passes > 1 { address(matrix, row + 1) } else { ahead(row) });
                // The passes share the fetching of the next panel evenly.
                let (mut first, pace) = (tokens.start, width.div_ceil(passes * steps));
                for pass in 0..passes {
                    let count = (tokens.end - first).div_ceil(passes - pass);
                    let fetched = (ahead(rows.start) + pass * rows.len() * steps * pace, pace);
                    match count {
                        4 => panel.pass::<4>(rows.clone(), first, &token, fetched),
                        5 => panel.pass::<5>(rows.clone(), first, &token, fetched),
                        6 => panel.pass::<6>(rows.clone(), first, &token, fetched),
                        7 => panel.pass::<7>(rows.clone(), first, &token, fetched),
                        TOKENS => panel.pass::<TOKENS>(rows.clone(), first, &token, fetched),
                        _ => unreachable!("a pass takes 4 to {TOKENS} tokens"),
                    }
                    first += count;
                }
            }
        }
    });
}

impl<L: Lanes> Panel<'_, L> {
    #[inline(always)]
    fn row(&self, place: usize) -> Row<L> {
        let carried = self.memory.wrapping_add(place * self.lines).cast::<L::Floats>();
        let steps = carried.wrapping_add(TOKENS).cast::<Step<L>>();
        Row { carried, steps, minimums: steps.wrapping_add(self.steps).cast() }
    }

    /// # Safety
    ///
    /// The memory must hold this many rows.
    unsafe fn unpack(&self, rows: Range<usize>, ahead: impl Fn(usize) -> usize) {
        let (lanes, matrix) = (self.lanes, self.matmul.matrix);
        let width = matrix.format.row_bytes(matrix.cols);
        with_unpacker!(matrix.format, |U| lanes.enable(
            #[inline(always)]
            || for (place, row) in rows.enumerate() {
                // SAFETY: the panel was laid out for rows of this matrix.
                unsafe { walk::<L, U>(lanes, &matrix.data[row * width..][..width], ahead(row), &mut self.row(place)) };
            }
        ));
    }

    /// Multiplies by `T` tokens from `first` on. Each step prefetches at `ahead`, which then moves on by `pace`.
    ///
    /// # Safety
    ///
    /// As for [`multiply`], and these rows must have been unpacked.
    unsafe fn pass<const T: usize>(
        &self,
        rows: Range<usize>,
        first: usize,
        token: impl Fn(usize) -> Token,
        (ahead, pace): (usize, usize),
    ) {
        let tokens: [Token; T] = std::array::from_fn(|index| token(first + index));
        // SAFETY: the caller has this part of the output to itself.
        let out: [_; T] =
            std::array::from_fn(|index| unsafe { self.matmul.out.part(first + index, rows.clone()) }.as_mut_ptr());
        self.lanes.enable(
            #[inline(always)]
            || {
                // Copies, which the compiler knows that no result is written over.
                let (panel, tokens, out, mut ahead) = (*self, tokens, out, ahead);
                let (span, factors) =
                    (SPAN_COLS / GROUP_COLS / L::GROUPS, tokens.map(|token| panel.factor * token.scale));
                for steps in (0..panel.steps.div_ceil(span)).map(|index| block(index, span, panel.steps)) {
                    for place in 0..rows.len() {
                        let row = panel.row(place);
                        // SAFETY: the row is unpacked, its spans come in order, and the tokens are as long. Each
                        // output has a place for every row.
                        unsafe {
                            let carried = row.carried.cast::<[L::Floats; T]>();
                            let mut totals = if steps.start == 0 { [panel.lanes.zero(); T] } else { carried.read() };
                            for index in steps.clone() {
                                prefetch(ahead);
                                ahead += pace;
                                let Step { codes, scales } = row.steps.add(index).read();
                                for (total, token) in totals.iter_mut().zip(&tokens) {
                                    *total = panel.lanes.add_products(*total, scales, codes, token.step::<L>(index));
                                }
                            }
                            if steps.end < panel.steps {
                                carried.write(totals);
                                continue;
                            }
                            let results = panel.finish(row, totals, &tokens);
                            for token in 0..T {
                                out[token].add(place).write(results[token] * factors[token]);
                            }
                        }
                    }
                }
            },
        );
    }

    /// Takes a row's minimums off its totals, and adds those up.
    ///
    /// # Safety
    ///
    /// The row must be unpacked, and the tokens as long.
    #[inline(always)]
    unsafe fn finish<const T: usize>(&self, row: Row<L>, totals: [L::Floats; T], tokens: &[Token; T]) -> [f32; TOKENS] {
        let mut folded = [Eight::splat(self.lanes, 0.0); TOKENS];
        for (folded, total) in folded.iter_mut().zip(totals) {
            *folded = self.lanes.fold(total);
        }
        let mut taken = [Eight::splat(self.lanes, 0.0); T];
        for index in 0..self.minimums {
            for (taken, token) in taken.iter_mut().zip(tokens) {
                // SAFETY: passed on to the caller.
                *taken = unsafe {
                    row.minimums.add(index).read().mul_add(token.sums(self.lanes, index * self.spacing), *taken)
                };
            }
        }
        for (folded, taken) in folded.iter_mut().zip(taken) {
            *folded = *folded - taken;
        }
        let [a, b, c, d, e, f, g, h] = folded;
        bytemuck::cast([Eight::sums([a, b, c, d]), Eight::sums([e, f, g, h])])
    }
}
