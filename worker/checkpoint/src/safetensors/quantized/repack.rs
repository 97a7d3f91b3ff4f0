//! Rearranges a file's bytes into the layouts of [`spillway_ir::Format`] while they load.

use spillway_ir::{Blob, Error, FP8_BLOCK, MAX_MXFP8_SCALE, Result, e4m3};

use super::Rows;

/// What is read at once: enough to hide the cost of the call, and little enough to stay in a core's cache.
const PIECE_BYTES: usize = 128 << 10;

/// Some rows, of `width` bytes each.
pub fn select_rows(data: &Blob, width: usize, rows: Rows) -> Result<Blob> {
    let Rows { first, count, step } = rows;
    let span = data.slice(first * width..(rows.at(count - 1) + 1) * width);
    let span = span.ok_or_else(|| Error::Invalid(format!("it has no {count} rows from row {first}")))?;
    if step == 1 {
        return Ok(span);
    }
    let (stride, piece_rows) = (step * width, PIECE_BYTES.div_ceil(width));
    Ok(Blob::derived(count, width, move |first, out| {
        let mut read = Vec::new();
        for (out, first) in out.chunks_mut(piece_rows * width).zip((first..).step_by(piece_rows)) {
            read.resize((out.len() - width) * step + width, 0);
            span.read_at(first * stride, &mut read)?;
            out.chunks_mut(width).zip(read.chunks(stride)).for_each(|(out, row)| out.copy_from_slice(&row[..width]));
        }
        Ok(())
    }))
}

/// Some rows of a matrix of `N`-byte values that is stored as `cols` columns.
pub fn transposed<const N: usize>(stored: Blob, cols: usize, rows: Rows) -> Blob {
    /// Columns that are moved together, so that whole cache lines are written.
    const BAND: usize = 32;
    let column_bytes = stored.len() / cols;
    Blob::derived(rows.count, cols * N, move |first, out| {
        let (out, _) = out.as_chunks_mut::<N>();
        let Some(last) = (out.len() / cols).checked_sub(1) else { return Ok(()) };
        let span = last * rows.step + 1;
        let mut band = vec![[0; N]; BAND * span];
        for start in (0..cols).step_by(BAND) {
            for (col, part) in (start..cols).zip(band.chunks_mut(span)) {
                stored.read_at(col * column_bytes + rows.at(first) * N, part.as_flattened_mut())?;
            }
            for (row, out) in out.chunks_mut(cols).enumerate() {
                for (value, part) in out[start..].iter_mut().zip(band.chunks_exact(span)) {
                    *value = part[row * rows.step];
                }
            }
        }
        Ok(())
    })
}

/// Block FP8 as f32. `codes` holds the given rows of the matrix that `grid` scales.
pub fn dequantized(codes: Blob, cols: usize, rows: Rows, grid: Vec<f32>) -> Blob {
    Blob::derived(rows.count, cols * size_of::<f32>(), move |first, out| {
        let (out, _) = out.as_chunks_mut();
        let mut read = vec![0; out.len()];
        codes.read_at(first * cols, &mut read)?;
        for (row, (out, codes)) in (first..).zip(out.chunks_mut(cols).zip(read.chunks(cols))) {
            let scales = &grid[rows.at(row) / FP8_BLOCK * cols.div_ceil(FP8_BLOCK)..];
            for (col, (out, &code)) in out.iter_mut().zip(codes).enumerate() {
                *out = (e4m3(code) * scales[col / FP8_BLOCK]).to_le_bytes();
            }
        }
        Ok(())
    })
}

/// Gives the error for an unusable scale, from its index and its code.
pub trait Refuse: Fn(usize, u8) -> Error + Send + Sync + 'static {}

impl<F: Fn(usize, u8) -> Error + Send + Sync + 'static> Refuse for F {}

/// Byte j of each group of 16 values takes values j and j + 8. The scales have no sign, and 0x7f is NaN.
pub fn nvfp4<const SCALES: usize, const CODES: usize>(codes: Blob, scales: Blob, refuse: impl Refuse) -> Blob {
    blocks::<SCALES, CODES>(codes, scales, 0x7e, refuse, |codes| {
        for group in codes.as_chunks_mut().0 {
            *group = interleave_nibbles(u64::from_le_bytes(*group)).to_le_bytes();
        }
    })
}

/// The scale 0xff is NaN.
pub fn mxfp4(codes: Blob, scales: Blob, refuse: impl Refuse) -> Blob {
    blocks::<1, 16>(codes, scales, 0xfe, refuse, halves_in_turn)
}

pub fn mxfp8(codes: Blob, scales: Blob, refuse: impl Refuse) -> Blob {
    blocks::<1, 32>(codes, scales, MAX_MXFP8_SCALE, refuse, |_| ())
}

/// Byte j of each group of 32 nibbles takes nibbles j and j + 16.
pub fn halves_in_turn(codes: &mut [u8]) {
    const LOW: u64 = u32::MAX as u64;
    for [front, back] in codes.as_chunks_mut().0.as_chunks_mut().0 {
        let (low, high) = (u64::from_le_bytes(*front), u64::from_le_bytes(*back));
        *front = interleave_nibbles(low & LOW | high << 32).to_le_bytes();
        *back = interleave_nibbles(low >> 32 | high & !LOW).to_le_bytes();
    }
}

/// Takes nibbles from the low and the high half in turn. It has only shifts and masks, so that loops over it vectorize.
#[inline(always)]
fn interleave_nibbles(nibbles: u64) -> u64 {
    let swap = |word: u64, distance: u32, mask: u64| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    swap(swap(swap(nibbles, 16, 0x0000_0000_ffff_0000), 8, 0x0000_ff00_0000_ff00), 4, 0x00f0_00f0_00f0_00f0)
}

/// Blocks of `SCALES` bytes of scales, none above `largest`, and then `CODES` bytes that `reorder` has been over.
fn blocks<const SCALES: usize, const CODES: usize>(
    codes: Blob,
    scales: Blob,
    largest: u8,
    refuse: impl Refuse,
    reorder: fn(&mut [u8]),
) -> Blob {
    let (unit, piece) = (SCALES + CODES, PIECE_BYTES / CODES);
    Blob::derived(codes.len() / CODES, unit, move |first, out| {
        let mut read = vec![0; out.len().min(piece * unit)];
        for (out, first) in out.chunks_mut(piece * unit).zip((first..).step_by(piece)) {
            let (some_scales, some_codes) = read[..out.len()].split_at_mut(out.len() / unit * SCALES);
            scales.read_at(first * SCALES, some_scales)?;
            codes.read_at(first * CODES, some_codes)?;
            // Unlike a search, the maximum vectorizes.
            let worst = some_scales.iter().fold(0, |worst, &code| code.max(worst));
            if worst > largest {
                let index = some_scales.iter().take_while(|&&code| code != worst).count();
                return Err(refuse(first * SCALES + index, worst));
            }
            reorder(some_codes);
            let parts = some_scales.as_chunks::<SCALES>().0.iter().zip(some_codes.as_chunks::<CODES>().0);
            for (block, (scales, codes)) in out.chunks_exact_mut(SCALES + CODES).zip(parts) {
                block[..SCALES].copy_from_slice(scales);
                block[SCALES..].copy_from_slice(codes);
            }
        }
        Ok(())
    })
}
