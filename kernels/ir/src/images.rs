//! Images in a sequence: which rows they take, where M-RoPE puts those, and what they see.

use std::ops::Range;

use crate::{BackendConfig, Batch, Op, PAGE_TOKENS, Program, Result, Sequence, ensure};

/// The consecutive tokens of one image, or of one tile of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ImageSpan {
    /// The position of the first.
    pub start: usize,
    pub len: usize,
    /// The width of their grid, for M-RoPE. With 0 they have positions as text does.
    pub columns: usize,
    /// They come in square blocks of this side, row by row.
    pub merge: usize,
}

impl ImageSpan {
    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// The row and the column of the token with this index.
    pub fn place(&self, index: usize) -> [usize; 2] {
        let Self { columns, merge, .. } = *self;
        let (block, within) = (index / (merge * merge), index % (merge * merge));
        [block / (columns / merge) * merge + within / merge, block % (columns / merge) * merge + within % merge]
    }

    /// How far RoPE positions fall behind over it: text resumes after the longer side of the grid.
    pub fn rope_lag(&self) -> usize {
        self.len.checked_div(self.columns).map_or(0, |rows| self.len - rows.max(self.columns))
    }

    /// Those of its positions that are among these.
    pub fn overlap(&self, positions: Range<usize>) -> Range<usize> {
        let start = self.start.max(positions.start);
        start..self.end().min(positions.end).max(start)
    }

    /// The most that a step's sequences may list: one for each row, and for each token before those in a page.
    pub fn max_per_step(config: &BackendConfig) -> usize {
        config.max_num_batched_tokens + config.sequences * PAGE_TOKENS
    }
}

impl Sequence {
    /// The time, the row and the column that M-RoPE gives a position. For text they are equal.
    pub fn rope_axes(&self, position: usize) -> [usize; 3] {
        let mut offset = self.rope_offset as isize;
        for span in self.images.iter().filter(|span| span.columns > 0 && span.start <= position) {
            if position < span.end() {
                let (time, [row, column]) =
                    (span.start.saturating_add_signed(offset), span.place(position - span.start));
                return [time, time + row, time + column];
            }
            offset -= span.rope_lag() as isize;
        }
        [position.saturating_add_signed(offset); 3]
    }

    /// The last position that bidirectional attention lets this one see: the end of its image, within the step.
    pub fn last_seen(&self, position: usize) -> usize {
        let own = self.images.iter().find(|span| (span.start..span.end()).contains(&position));
        own.map_or(position, |span| span.end().min(self.position + self.rows) - 1)
    }

    /// For each of its images, the positions that this step has.
    pub fn image_positions(&self) -> impl Iterator<Item = Range<usize>> {
        self.images.iter().map(|span| span.overlap(self.position..self.position + self.rows))
    }
}

impl Batch {
    /// The rows that lie in images, in order.
    pub fn image_row_indices(&self) -> impl Iterator<Item = usize> {
        let firsts = self.sequences.iter().scan(0, |row, sequence| Some(std::mem::replace(row, *row + sequence.rows)));
        self.sequences.iter().zip(firsts).flat_map(|(sequence, first)| {
            sequence.image_positions().flatten().map(move |position| first + position - sequence.position)
        })
    }

    pub(crate) fn check_images(&self, program: &Program, config: &BackendConfig) -> Result<()> {
        let spans = || self.sequences.iter().flat_map(|sequence| &sequence.images);
        if spans().next().is_none() {
            return Ok(());
        }
        ensure!(spans().count() <= ImageSpan::max_per_step(config), "a step has too many images");
        for span @ &ImageSpan { start, len, columns, merge } in spans() {
            let fits = (1..1 << 24).contains(&len) && start < 1 << 30 && (1..=len).contains(&merge) && columns <= len;
            let is_grid = || columns == 0 || columns.is_multiple_of(merge) && len.is_multiple_of(columns * merge);
            ensure!(fits && is_grid(), "{span:?} is no grid");
        }
        let in_order = |sequence: &Sequence| sequence.images.is_sorted_by(|a, b| a.end() <= b.start);
        ensure!(self.sequences.iter().all(in_order), "a sequence's images must be in rising order");
        let rows = self.image_row_indices().count();
        for op in &program.ops {
            if let Op::ImageEmbed(op) = op {
                let values = self.image_rows.get(op.part).map_or(0, Vec::len);
                ensure!(values == rows * op.width, "{values} values are not the step's {rows} rows of images");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// transformers' `get_rope_index` for two tokens, a grid of 2 × 3, one token, a grid of 2 × 1 and one token.
    #[test]
    fn text_resumes_after_the_longer_side_of_each_image() {
        let images = [(2, 6, 3), (9, 2, 1)].map(|(start, len, columns)| ImageSpan { start, len, columns, merge: 1 });
        let sequence = Sequence { images: images.into(), ..Sequence::default() };
        let axis = |axis: usize| Vec::from_iter((0..12).map(|position| sequence.rope_axes(position)[axis]));
        assert_eq!(axis(0), [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 8]);
        assert_eq!(axis(1), [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8]);
        assert_eq!(axis(2), [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 8]);
    }
}
