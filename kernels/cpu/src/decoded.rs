//! The fallback matmul for any format, which dequantizes a few rows at a time with the IR's decoder.

use std::cell::RefCell;

use spillway_ir::{Format, MatrixView};

use crate::matmul::Matmul;
use crate::memory::block;
use crate::simd::Isa;

/// Rows that are held as f32 at once.
const PANEL_ROWS: usize = 4;

thread_local! {
    static PANEL: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
///
/// As for [`Matmul::run`].
pub unsafe fn multiply(matmul: &Matmul<'_>, isa: Isa) {
    let Matmul { matrix: packed, rows, inputs, tokens, out, .. } = matmul;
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
                Matmul { matrix, rows: 0..matrix.rows, inputs: *inputs, tokens: tokens.clone(), out, next }.run(isa)
            };
        }
    });
}
