//! Products with any format, through the contract's own decoding of a few rows at a time.

use std::cell::RefCell;

use spillway_backend::{Format, MatrixView};

use crate::memory::block;
use crate::product::Product;
use crate::simd::Isa;

/// Rows that are held as f32 at once.
const PANEL_ROWS: usize = 4;

thread_local! {
    static PANEL: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
///
/// As for [`Product::run`].
pub unsafe fn multiply(product: &Product<'_>, isa: Isa) {
    let Product { matrix: packed, rows, inputs, tokens, out, .. } = product;
    let cols = packed.cols;
    PANEL.with_borrow_mut(|panel| {
        panel.resize(panel.len().max(PANEL_ROWS * cols), 0.0);
        for places in (0..rows.len().div_ceil(PANEL_ROWS)).map(|index| block(index, PANEL_ROWS, rows.len())) {
            let (first, panel) = (rows.start + places.start, &mut panel[..places.len() * cols]);
            panel.chunks_mut(cols).zip(first..).for_each(|(values, row)| packed.decode_row(row, values));
            let data = bytemuck::cast_slice(panel);
            let matrix = &MatrixView { format: Format::F32, rows: places.len(), cols, data, scales: &[] };
            let (out, next) = (out.at(0, first), data.as_ptr().addr());
            // SAFETY: these are some of the caller's rows.
            unsafe {
                Product { matrix, rows: 0..matrix.rows, inputs: *inputs, tokens: tokens.clone(), out, next }.run(isa)
            };
        }
    });
}
