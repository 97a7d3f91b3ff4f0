//! A tower's matrices with zeros added. Heads of 72 and MLPs of 4,304 suit no tensor core, and those of 80 and 4,352 do.

use half::f16;
use spillway_ir::{Blob, Format, Matrix};

/// For each place, the index that goes there. `None` stands for zero.
pub type Places = Vec<Option<usize>>;

/// `count` runs, each of which takes the indices of its own in this order, and is then filled up to `padded`.
pub fn runs(count: usize, order: &[usize], padded: usize) -> Places {
    (0..count).flat_map(|run| (0..padded).map(move |at| Some(run * order.len() + order.get(at)?))).collect()
}

pub fn in_order(len: usize) -> Vec<usize> {
    (0..len).collect()
}

pub fn values(values: &[f32], places: &Places) -> Vec<f32> {
    places.iter().map(|place| place.map_or(0.0, |index| values[index])).collect()
}

pub fn rows(matrix: &Matrix, places: &Places) -> Matrix {
    if places.iter().copied().eq((0..matrix.rows).map(Some)) {
        return matrix.clone();
    }
    let (Matrix { format, cols, data: stored, .. }, places) = (floats(matrix), places.clone());
    let (rows, bytes) = (places.len(), format.row_bytes(cols));
    let data = Blob::derived(rows, bytes, move |first, out| {
        out.fill(0);
        let rows = places[first..].iter().zip(out.chunks_mut(bytes));
        rows.filter_map(|(&row, out)| Some((row?, out))).try_for_each(|(row, out)| stored.read_at(row * bytes, out))
    });
    Matrix { format, rows, data, ..matrix.clone() }
}

/// Fills each run of `len` columns up to `padded`.
pub fn columns(matrix: &Matrix, len: usize, padded: usize) -> Matrix {
    if len == padded {
        return matrix.clone();
    }
    let Matrix { format, rows, cols, data: stored, .. } = floats(matrix);
    let [run, padded_run] = [len, padded].map(|cols| format.row_bytes(cols));
    let data = Blob::derived(rows * cols / len, padded_run, move |first, out| {
        let mut runs = vec![0; out.len() / padded_run * run];
        stored.read_at(first * run, &mut runs)?;
        out.fill(0);
        out.chunks_mut(padded_run).zip(runs.chunks(run)).for_each(|(out, own)| out[..run].copy_from_slice(own));
        Ok(())
    });
    Matrix { format, cols: cols / len * padded, data, ..matrix.clone() }
}

/// Zeros cannot be put within blocks, so those are read as F16.
fn floats(matrix: &Matrix) -> Matrix {
    if matrix.format.is_float() {
        return matrix.clone();
    }
    let (stored, bytes) = (matrix.clone(), Format::F16.row_bytes(matrix.cols));
    let data = Blob::derived(matrix.rows, bytes, move |first, out| {
        let mut values = vec![0.0; stored.cols];
        for (row, out) in (first..).zip(out.chunks_mut(bytes)) {
            stored.read_row(row, &mut values)?;
            out.as_chunks_mut().0.iter_mut().zip(&values).for_each(|(out, &it)| *out = f16::from_f32(it).to_le_bytes());
        }
        Ok(())
    });
    Matrix { format: Format::F16, data, ..matrix.clone() }
}
