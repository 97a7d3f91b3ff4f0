//! Matrices rearranged as they are read. A view stays packed where whole blocks move, and is F32 otherwise.

use std::ops::Range;
use std::sync::Arc;

use half::f16;
use spillway_ir::{Blob, FP8_BLOCK, Format, Matrix, MatrixView, Result, ensure};

/// The values of some rows, all of them finite.
pub fn read(matrix: &Matrix, rows: Range<usize>) -> Result<Vec<f32>> {
    read_both(matrix, rows).map(|(_, values)| values)
}

/// The bytes of some rows, and their values, all of them finite.
pub fn read_both(matrix: &Matrix, rows: Range<usize>) -> Result<(Vec<u8>, Vec<f32>)> {
    let Matrix { format, cols, .. } = *matrix;
    let width = format.row_bytes(cols);
    let (mut bytes, mut values) = (vec![0; rows.len() * width], vec![0.0; rows.len() * cols]);
    matrix.data.read_at(rows.start * width, &mut bytes)?;
    for (row, (data, out)) in rows.zip(bytes.chunks(width).zip(values.chunks_mut(cols))) {
        let scales = &matrix.scales[format.scale_count(row + 1, cols) - format.scale_count(1, cols)..];
        MatrixView { format, rows: 1, cols, data, scales }.decode_row(0, out);
        // Unlike a search, the fold vectorizes.
        let finite = out.iter().fold(true, |finite, value| finite & value.is_finite());
        ensure!(finite, "tensor {} holds a NaN or an infinity in row {row}", name(matrix));
    }
    Ok((bytes, values))
}

/// What a matrix is called in its file.
pub fn name(matrix: &Matrix) -> &str {
    matrix.names.first().map_or("", String::as_str)
}

/// The matrix whose row `i` is row `order[i]`. Rows may repeat or be left out.
pub fn rows(matrix: &Matrix, order: impl IntoIterator<Item = usize>) -> Matrix {
    let (order, whole): (Vec<usize>, _) = (order.into_iter().collect(), matrix.clone());
    let Matrix { format, cols, .. } = *matrix;
    let Some(scales) = same_scales(&[matrix], order.len(), cols) else {
        return rows(&span(matrix, 0..matrix.rows), order);
    };
    let (rows, width) = (order.len(), format.row_bytes(cols));
    let data = Blob::derived(rows, width, move |first, out| {
        let mut wanted = Vec::from_iter(order[first..].iter().copied().zip(out.chunks_mut(width)));
        wanted.sort_unstable_by_key(|&(row, _)| row);
        // Neighbours are read together, as the matrix may itself be a view that is slow row by row.
        for run in wanted.chunk_by_mut(|(before, _), (row, _)| *row == before + 1) {
            let mut bytes = vec![0; run.len() * width];
            whole.data.read_at(run[0].0 * width, &mut bytes)?;
            run.iter_mut().zip(bytes.chunks(width)).for_each(|((_, out), row)| out.copy_from_slice(row));
        }
        Ok(())
    });
    Matrix { rows, data, scales, ..matrix.clone() }
}

/// Some runs of rows, end to end. Unlike [`rows`], it keeps FP8 packed where the runs are whole blocks.
pub fn row_runs(matrix: &Matrix, runs: &[Range<usize>]) -> Matrix {
    let Matrix { format, cols, .. } = *matrix;
    let (rows, width) = (runs.iter().map(Range::len).sum(), format.row_bytes(cols));
    let is_whole = |run: &Range<usize>| run.start.is_multiple_of(FP8_BLOCK) && run.end.is_multiple_of(FP8_BLOCK);
    let scales = match same_scales(&[matrix], rows, cols) {
        Some(scales) => scales,
        None if format == Format::Fp8Row || runs.iter().all(is_whole) => {
            let own = |run: &Range<usize>| format.scale_count(run.start, cols)..format.scale_count(run.end, cols);
            runs.iter().flat_map(|run| &matrix.scales[own(run)]).copied().collect()
        }
        None => return row_runs(&span(matrix, 0..matrix.rows), runs),
    };
    let parts = runs.iter().filter_map(|run| matrix.data.slice(run.start * width..run.end * width));
    Matrix { rows, data: Blob::joined(parts.collect()), scales, ..matrix.clone() }
}

/// A run of rows, as F32. Unlike [`rows`], it keeps no list of them.
pub fn span(matrix: &Matrix, rows: Range<usize>) -> Matrix {
    let whole = matrix.clone();
    computed(matrix, rows.len(), matrix.cols, move |own| read(&whole, rows.start + own.start..rows.start + own.end))
}

/// The matrix whose column `i` is column `order[i]`.
pub fn columns(matrix: &Matrix, order: impl IntoIterator<Item = usize>) -> Matrix {
    let (order, whole): (Vec<usize>, _) = (order.into_iter().collect(), matrix.clone());
    let (cols, block, bytes) = (order.len(), matrix.format.block_cols(), matrix.format.block_bytes());
    let is_block = |run: &[usize]| run[0].is_multiple_of(block) && run.iter().copied().eq(run[0]..run[0] + block);
    let Some(scales) = same_scales(&[matrix], matrix.rows, cols).filter(|_| order.chunks(block).all(is_block)) else {
        return computed(matrix, matrix.rows, cols, move |rows| {
            Ok(read(&whole, rows)?.chunks(whole.cols).flat_map(|row| order.iter().map(|&col| row[col])).collect())
        });
    };
    let width = matrix.format.row_bytes(cols);
    let data = Blob::derived(matrix.rows, width, move |first, out| {
        let mut stored = vec![0; whole.format.row_bytes(whole.cols)];
        for (row, out) in (first..).zip(out.chunks_mut(width)) {
            whole.data.read_at(row * stored.len(), &mut stored)?;
            for (out, col) in out.chunks_mut(bytes).zip(order.iter().step_by(block)) {
                out.copy_from_slice(&stored[col / block * bytes..][..bytes]);
            }
        }
        Ok(())
    });
    Matrix { cols, data, scales, ..matrix.clone() }
}

/// The rows of one or more matrices of the same width, one after another.
pub fn stacked(parts: &[&Matrix]) -> Matrix {
    let (first, rows) = (parts[0], parts.iter().map(|part| part.rows).sum());
    let joined = |parts: Vec<Blob>| Matrix { rows, data: Blob::joined(parts), ..first.clone() };
    match same_scales(parts, rows, first.cols) {
        Some(scales) => Matrix { scales, ..joined(parts.iter().map(|part| part.data.clone()).collect()) },
        None if parts.iter().all(|part| part.format == Format::Fp8Block && part.rows.is_multiple_of(FP8_BLOCK)) => {
            let scales = parts.iter().flat_map(|part| part.scales.iter().copied()).collect();
            Matrix { scales, ..joined(parts.iter().map(|part| part.data.clone()).collect()) }
        }
        None => {
            let widened = parts.iter().map(|part| span(part, 0..part.rows).data).collect();
            Matrix { format: Format::F32, scales: Arc::default(), ..joined(widened) }
        }
    }
}

/// The columns of `left`, and then those of `right`.
pub fn beside(left: &Matrix, right: &Matrix) -> Matrix {
    let halves = [left.clone(), right.clone()];
    computed(left, left.rows, left.cols + right.cols, move |rows| {
        let [left, right] = &halves;
        let (front, back) = (read(left, rows.clone())?, read(right, rows)?);
        Ok(front.chunks(left.cols).zip(back.chunks(right.cols)).flat_map(|(a, b)| [a, b]).flatten().copied().collect())
    })
}

/// Each read of it reads the whole matrix, so read it at once.
pub fn transposed(matrix: &Matrix) -> Matrix {
    let whole = matrix.clone();
    computed(matrix, matrix.cols, matrix.rows, move |cols| {
        let values = read(&whole, 0..whole.rows)?;
        Ok(cols.flat_map(|col| values[col..].iter().step_by(whole.cols).copied()).collect())
    })
}

/// `count` matrices that lie one below the other, each transposed. Floats and whole FP8 blocks stay as they are.
pub fn each_transposed(matrix: &Matrix, count: usize) -> Matrix {
    let (Matrix { format, cols, .. }, height) = (matrix.clone(), matrix.rows / count);
    let has_whole_blocks = format == Format::Fp8Block && [height, cols].iter().all(|it| it.is_multiple_of(FP8_BLOCK));
    if !format.is_float() && !has_whole_blocks {
        return each_transposed(&span(matrix, 0..matrix.rows), count);
    }
    let (whole, size) = (matrix.data.clone(), format.block_bytes());
    let data = Blob::derived(count, height * cols * size, move |first, out| {
        let mut stored = vec![0; out.len()];
        whole.read_at(first * height * cols * size, &mut stored)?;
        transpose_each(&stored, out, [height, cols, size]);
        Ok(())
    });
    let mut scales = matrix.scales.to_vec();
    if has_whole_blocks {
        transpose_each(&matrix.scales, &mut scales, [height / FP8_BLOCK, cols / FP8_BLOCK, 1]);
    }
    Matrix { rows: count * cols, cols: height, data, scales: scales.into(), ..matrix.clone() }
}

/// Transposes matrices of `rows` × `cols` elements, each of which is `size` values long.
fn transpose_each<T: Copy>(from: &[T], to: &mut [T], [rows, cols, size]: [usize; 3]) {
    for (from, to) in from.chunks(rows * cols * size).zip(to.chunks_mut(rows * cols * size)) {
        for (col, column) in to.chunks_mut(rows * size).enumerate() {
            let elements = from[col * size..].chunks(cols * size);
            column.chunks_mut(size).zip(elements).for_each(|(out, element)| out.copy_from_slice(&element[..size]));
        }
    }
}

/// The matrix rounded to F16.
pub fn in_f16(matrix: &Matrix) -> Matrix {
    let (whole, width) = (matrix.clone(), Format::F16.row_bytes(matrix.cols));
    let data = Blob::derived(matrix.rows, width, move |first, out| {
        let values = read(&whole, first..first + out.len() / width)?;
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, value)| *out = f16::from_f32(value).to_le_bytes());
        Ok(())
    });
    Matrix { format: Format::F16, data, scales: Arc::default(), ..matrix.clone() }
}

pub fn mapped(matrix: &Matrix, change: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Matrix {
    let whole = matrix.clone();
    computed(matrix, matrix.rows, matrix.cols, move |rows| Ok(read(&whole, rows)?.into_iter().map(&change).collect()))
}

/// The one scale of an NVFP4 matrix, or of an FP8 one whose blocks all have the same.
pub fn only_scale(matrix: &Matrix) -> Option<f32> {
    matrix.scales.first().copied().filter(|first| matrix.scales.iter().all(|scale| scale == first))
}

/// The scales for a matrix that is made of the parts' blocks, if those mean the same wherever they go.
fn same_scales(parts: &[&Matrix], rows: usize, cols: usize) -> Option<Arc<[f32]>> {
    let (format, scale) = (parts[0].format, only_scale(parts[0]));
    let alike = parts.iter().all(|part| part.format == format && only_scale(part) == scale);
    let movable = alike && (scale.is_some() || parts[0].scales.is_empty());
    movable.then(|| vec![scale.unwrap_or_default(); format.scale_count(rows, cols)].into())
}

/// An F32 matrix with the names of `like`, whose rows are made on demand.
fn computed(
    like: &Matrix,
    rows: usize,
    cols: usize,
    make: impl Fn(Range<usize>) -> Result<Vec<f32>> + Send + Sync + 'static,
) -> Matrix {
    let data = Blob::derived(rows, Format::F32.row_bytes(cols), move |first, out| {
        let (out, _) = out.as_chunks_mut();
        let values = make(first..first + out.len() / cols)?;
        out.iter_mut().zip(values).for_each(|(out, value)| *out = value.to_le_bytes());
        Ok(())
    });
    Matrix { format: Format::F32, rows, cols, data, scales: Arc::default(), ..like.clone() }
}
