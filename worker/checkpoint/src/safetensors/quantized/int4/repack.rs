//! Turns rows of any INT4 layout into blocks while they load. Every code, scale and zero point keeps its value.

use std::ops::Range;
use std::sync::OnceLock;

use spillway_ir::{Blob, Error, Int4Group, MatrixView, Result};

use super::{Int4, Layout, PER_WORD};
use crate::safetensors::quantized::repack::halves_in_turn;
use crate::safetensors::tensor::Tensor;

/// About how many bytes of codes are moved at once. Transposed layouts need a read for each column of a piece.
const PIECE_BYTES: usize = 8 << 20;
/// Which nibble of an AWQ word each of its rows has.
const AWQ_NIBBLES: [usize; PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];

/// One of the matrices in a tensor of codes.
struct Source {
    int4: Int4,
    codes: Tensor,
    index: usize,
    cols: usize,
}

impl Int4 {
    /// All rows of the matrix at `index`.
    pub fn blocks(&self, codes: &Tensor, index: usize, rows: usize, cols: usize) -> Blob {
        let (source, checked) = (Source { int4: self.clone(), codes: codes.clone(), index, cols }, OnceLock::new());
        let (width, height) = (self.format.row_bytes(cols), PIECE_BYTES.div_ceil(cols / 2));
        Blob::derived(rows, width, move |first, out| {
            if checked.get().is_none() {
                source.check_groups()?;
                checked.get_or_init(|| ());
            }
            let mut pieces = out.chunks_mut(height * width).zip((first..).step_by(height));
            pieces.try_for_each(|(out, first)| source.fill(first..first + out.len() / width, out))
        })
    }
}

impl Source {
    fn fill(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let Int4 { format, group_cols, .. } = self.int4;
        let (mut codes, scales, zeros) = (self.codes(&rows)?, self.scales(&rows)?, self.zeros(&rows)?);
        let codes = codes.as_flattened_mut();
        halves_in_turn(codes);
        let (count, block_cols) = (self.cols.div_ceil(group_cols), format.block_cols());
        for (row, (out, codes)) in
            out.chunks_mut(format.row_bytes(self.cols)).zip(codes.chunks(self.cols / 2)).enumerate()
        {
            let blocks = out.chunks_mut(format.block_bytes()).zip(codes.chunks(block_cols / 2));
            for ((block, codes), col) in blocks.zip((0..).step_by(block_cols)) {
                let at = row * count + (col >> group_cols.ilog2());
                Int4Group::write_header(format, scales[at], zeros[at], block).copy_from_slice(codes);
            }
        }
        Ok(())
    }

    /// Row by row, with the columns in their order.
    fn codes(&self, rows: &Range<usize>) -> Result<Vec<[u8; 4]>> {
        let (across, words) = (self.cols / PER_WORD, words_of(rows));
        if self.int4.layout != Layout::Awq {
            return self.by_rows(&self.codes, rows.clone());
        }
        let stored = self.lines(&self.codes, 0..self.cols, words.clone())?;
        let (stored, mut codes) = (stored.as_chunks().0, vec![[0; 4]; words.len() * PER_WORD * across]);
        for (word, out) in codes.chunks_mut(PER_WORD * across).enumerate() {
            for col in 0..across {
                let square =
                    std::array::from_fn(|it| u32::from_le_bytes(stored[(PER_WORD * col + it) * words.len() + word]));
                let square = transposed_nibbles(square);
                for (row, nibble) in AWQ_NIBBLES.into_iter().enumerate() {
                    out[row * across + col] = square[nibble].to_le_bytes();
                }
            }
        }
        codes.drain(..rows.start % PER_WORD * across);
        Ok(codes)
    }

    /// Row by row.
    fn scales(&self, rows: &Range<usize>) -> Result<Vec<f32>> {
        let tensor = &self.int4.scales;
        let format = tensor.float_format().map_err(invalid)?;
        let data = match format.block_bytes() {
            2 => self.by_rows::<2>(tensor, rows.clone())?.into_flattened(),
            _ => self.by_rows::<4>(tensor, rows.clone())?.into_flattened(),
        };
        let mut scales = vec![0.0; data.len() / format.block_bytes()];
        MatrixView { format, rows: 1, cols: scales.len(), data: &data, scales: &[] }.decode_row(0, &mut scales);
        match scales.iter().position(|scale| !scale.is_finite()) {
            Some(at) => {
                let (scale, row) = (scales[at], rows.start + at / (scales.len() / rows.len()));
                Err(invalid(tensor.refuse(format_args!("holds the scale {scale} for row {row}"))))
            }
            None => Ok(scales),
        }
    }

    /// Row by row.
    fn zeros(&self, rows: &Range<usize>) -> Result<Vec<u8>> {
        let (layout, count) = (self.int4.layout, self.cols.div_ceil(self.int4.group_cols));
        let Some(tensor) = &self.int4.zeros else { return Ok(vec![Int4Group::MIDDLE; rows.len() * count]) };
        let words = self.by_rows(tensor, words_of(rows))?;
        // GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
        let ones = if layout == (Layout::Gptq { v1: true }) { 0x1111_1111 } else { 0 };
        let of_row = |row: usize| {
            let nibble = if layout == Layout::Awq { AWQ_NIBBLES[row % PER_WORD] } else { row % PER_WORD };
            let own = &words[(row / PER_WORD - rows.start / PER_WORD) * count..][..count];
            own.iter().map(move |&word| (u32::from_le_bytes(word).wrapping_add(ones) >> (4 * nibble) & 15) as u8)
        };
        Ok(rows.clone().flat_map(of_row).collect())
    }

    fn check_groups(&self) -> Result<()> {
        let Some(tensor) = &self.int4.groups else { return Ok(()) };
        let mut groups = vec![[0; 4]; self.cols];
        tensor.data.read_at(0, groups.as_flattened_mut())?;
        let in_order = (0..).zip(groups).all(|(col, it)| u32::from_le_bytes(it) as usize == col / self.int4.group_cols);
        let why = "reorders the groups, as desc_act and actorder do, which is not supported";
        if in_order { Ok(()) } else { Err(invalid(tensor.refuse(why))) }
    }

    /// A range of a tensor along the matrix's rows, as the outer dimension, whichever way the layout has it.
    fn by_rows<const N: usize>(&self, tensor: &Tensor, rows: Range<usize>) -> Result<Vec<[u8; N]>> {
        /// Columns that are moved together, so that whole cache lines are written.
        const BAND: usize = 16;
        let [outer, inner] = sizes(tensor);
        if self.int4.layout == Layout::PackQuantized {
            return Ok(self.lines(tensor, rows, 0..inner)?.as_chunks().0.into());
        }
        let stored = self.lines(tensor, 0..outer, rows.clone())?;
        let mut values = vec![[0; N]; rows.len() * outer];
        for (band, start) in stored.as_chunks().0.chunks(BAND * rows.len()).zip((0..).step_by(BAND)) {
            for (row, out) in values.chunks_mut(outer).enumerate() {
                out[start..].iter_mut().zip(band.chunks_exact(rows.len())).for_each(|(out, line)| *out = line[row]);
            }
        }
        Ok(values)
    }

    /// The bytes of a rectangle of this matrix's part of a tensor.
    fn lines(&self, tensor: &Tensor, lines: Range<usize>, part: Range<usize>) -> Result<Vec<u8>> {
        let ([outer, inner], size) = (sizes(tensor), tensor.dtype.bitsize() / 8);
        let start = |line: usize| ((self.index * outer + line) * inner + part.start) * size;
        let mut bytes = vec![0; lines.len() * part.len() * size];
        let run = if part.len() == inner { bytes.len() } else { part.len() * size };
        bytes.chunks_mut(run).zip(lines).try_for_each(|(out, line)| tensor.data.read_at(start(line), out))?;
        Ok(bytes)
    }
}

/// The last two.
fn sizes(tensor: &Tensor) -> [usize; 2] {
    tensor.shape.last_chunk().copied().unwrap_or_default()
}

/// The words that hold some rows.
fn words_of(rows: &Range<usize>) -> Range<usize> {
    rows.start / PER_WORD..rows.end.div_ceil(PER_WORD)
}

fn invalid(error: crate::Error) -> Error {
    Error::Invalid(error.to_string())
}

/// Nibble j of word i becomes nibble i of word j.
#[inline(always)]
fn transposed_nibbles(mut words: [u32; PER_WORD]) -> [u32; PER_WORD] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for low in (0..PER_WORD).filter(|low| low & distance == 0) {
            let difference = (words[low] >> (4 * distance) ^ words[low + distance]) & mask;
            words[low + distance] ^= difference;
            words[low] ^= difference << (4 * distance);
        }
    }
    words
}
