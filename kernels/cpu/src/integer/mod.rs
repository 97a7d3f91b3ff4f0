//! Integer matmul: block-quantized weights times activations that are quantized to 16 bits, with one scale for each
//! token.
//!
//! Codes are multiplied as integers, eight to a sum, and then scaled and added up in f32. Weights are read in their
//! own layout. Rounding moves an activation by at most 1/65,534 of the token's largest.

mod direct;
mod lanes;
mod panel;
#[cfg(test)]
mod tests;
mod token;
mod unpack;

use spillway_ir::{FP8_BLOCK, Format, GROUP_COLS};

use self::lanes::{AvxVnni, Lanes, Vnni};
use self::token::Token;
use self::unpack::{Unpacker, with_unpacker};
use crate::matmul::{Inputs, Matmul};
use crate::memory::{Grid, block, carve};
use crate::pool::Pool;
use crate::simd::{Avx2, Isa};

/// Narrower rows are less than a step of the widest vectors.
const MIN_COLS: usize = 4 * GROUP_COLS;
/// Values in one item of a job that rounds. Fewer are not worth sharing.
const ITEM_VALUES: usize = 8192;

/// The instruction set for integers.
#[derive(Clone, Copy)]
enum Units {
    Avx2(Avx2),
    AvxVnni(AvxVnni),
    Vnni(Vnni),
    #[cfg(test)]
    Twice(lanes::Twice),
}

impl Units {
    fn of(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Avx512(simd) => Some(Vnni::detect(simd).map_or(Self::Avx2(simd.avx2()), Self::Vnni)),
            Isa::Avx2(simd) => Some(AvxVnni::detect(simd).map_or(Self::Avx2(simd), Self::AvxVnni)),
            Isa::Portable(_) => None,
        }
    }
}

/// Evaluates an expression with the [`Lanes`] of some [`Units`] bound to the name given.
macro_rules! with_lanes {
    ($units:expr, |$lanes:ident| $body:expr) => {
        match $units {
            Units::Avx2($lanes) => $body,
            Units::AvxVnni($lanes) => $body,
            Units::Vnni($lanes) => $body,
            #[cfg(test)]
            Units::Twice($lanes) => $body,
        }
    };
}

/// Whether a format has kernels here.
pub fn takes(format: Format) -> bool {
    order(format).is_some()
}

/// Which of the two orders of columns a format needs.
fn order(format: Format) -> Option<usize> {
    with_unpacker!(format, |U| usize::from(U::HALVED))
}

/// Whether any of these formats needs each order.
fn orders(formats: impl IntoIterator<Item = Format>, cols: usize) -> [bool; 2] {
    let mut needed = [false; 2];
    formats.into_iter().filter_map(order).for_each(|order| needed[order] = cols >= MIN_COLS);
    needed
}

/// The scratch values that [`round`] needs.
pub fn scratch_len(formats: impl IntoIterator<Item = Format>, rows: usize, cols: usize) -> usize {
    orders(formats, cols).into_iter().filter(|&needed| needed).count() * rows * token::len(cols)
}

/// Every row of some [`Inputs`], rounded.
#[derive(Clone, Copy)]
pub struct Rounded<'a> {
    units: Units,
    cols: usize,
    /// For each order, the rows end to end, or nothing.
    orders: [&'a [f32]; 2],
}

/// Rounds the leading columns of the inputs for matrices of these formats, if any has kernels here. `scratch` must be
/// aligned to a cache line.
pub fn round<'a>(
    pool: &mut Pool,
    isa: Isa,
    formats: impl IntoIterator<Item = Format>,
    inputs: Inputs<'_>,
    cols: usize,
    scratch: &'a mut [f32],
) -> Option<Rounded<'a>> {
    let needed = orders(formats, cols);
    Some(round_on(pool, Units::of(isa).filter(|_| needed.contains(&true))?, needed, inputs, cols, scratch))
}

fn round_on<'a>(
    pool: &mut Pool,
    units: Units,
    needed: [bool; 2],
    inputs: Inputs<'_>,
    cols: usize,
    mut scratch: &'a mut [f32],
) -> Rounded<'a> {
    let (rows, len, size) = (inputs.values.len() / inputs.stride, token::len(cols), ITEM_VALUES.div_ceil(cols));
    let mut orders = needed.map(|needed| carve(&mut scratch, if needed { rows * len } else { 0 }));
    let grids = orders.each_mut().map(|order| Grid::new(order, len));
    pool.run(rows.div_ceil(size), |item, _| {
        for row in block(item, size, rows) {
            for order in (0..2).filter(|&order| needed[order]) {
                // SAFETY: each row belongs to one item.
                let (values, out) = (&inputs.values[row * inputs.stride..][..cols], unsafe { grids[order].row(row) });
                with_lanes!(units, |lanes| lanes.enable(
                    #[inline(always)]
                    || token::round(lanes, values, order == 1, out)
                ));
            }
        }
    });
    Rounded { units, cols, orders: orders.map(|order| &*order) }
}

impl Rounded<'_> {
    /// Returns false, having done nothing, if the inputs were not rounded for this matrix.
    ///
    /// # Safety
    ///
    /// As for [`Matmul::run`].
    pub unsafe fn multiply(&self, matmul: &Matmul<'_>) -> bool {
        let Matmul { matrix, rows, inputs, tokens, .. } = matmul;
        let rounded = order(matrix.format).map_or(&[][..], |order| self.orders[order]);
        if rounded.is_empty() || matrix.cols != self.cols || !self.cols.is_multiple_of(matrix.format.block_cols()) {
            return false;
        }
        let len = token::len(self.cols);
        let token = |token| Token::new(&rounded[inputs.row(token) * len..][..len], self.cols);
        let outside = if matrix.format == Format::Nvfp4 { matrix.scales[rows.start / FP8_BLOCK] } else { 1.0 };
        let factor = outside * with_unpacker!(matrix.format, |U| U::FACTOR).unwrap_or(1.0);
        // SAFETY: the tokens were rounded for these lanes and this width, and the caller answers for the output.
        unsafe {
            with_lanes!(self.units, |lanes| if tokens.len() >= panel::MIN_TOKENS {
                panel::multiply(lanes, matmul, token, factor);
            } else {
                for first in tokens.clone().step_by(2) {
                    match tokens.end - first {
                        1 => direct::multiply::<_, 1>(lanes, matmul, first, token, factor),
                        _ => direct::multiply::<_, 2>(lanes, matmul, first, token, factor),
                    }
                }
            });
        }
        true
    }
}
