//! One attention op's part of the KV cache.
//!
//! Each head of each token is held as 16-bit integers and one f32 scale. That takes the room of f16, is finer for the
//! values that matter, and cannot overflow.

use spillway_ir::{Attention, PAGE_TOKENS, Result};

use crate::blocks::Blocks;
use crate::math::max_of;
use crate::memory::{Grid, Zeroed};

/// Rows of a block are padded to a multiple of this, which is two of the widest vectors.
pub const ROW_MULTIPLE: usize = 32;
const SCALES: usize = 2 * PAGE_TOKENS;

/// The length of a token's row of values.
pub fn value_stride(op: &Attention) -> usize {
    op.kv.value_dim.next_multiple_of(ROW_MULTIPLE)
}

fn block_len(op: &Attention) -> usize {
    PAGE_TOKENS * (op.kv.key_dim + value_stride(op))
}

/// The room that [`KvCache::gather`] needs.
pub fn gathered_len(op: &Attention) -> usize {
    if op.indexer.is_some() { SCALES + block_len(op) / 2 } else { 0 }
}

/// One head of one page.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// `[dimension][token]`, so that scores need no sums across lanes.
    pub keys: &'a [i16],
    /// `[token][dimension]`
    pub values: &'a [i16],
    pub key_scales: &'a [f32],
    pub value_scales: &'a [f32],
}

pub struct KvCache {
    pages: usize,
    codes: Zeroed<i16>,
    scales: Zeroed<f32>,
    /// The indexer's keys, `[page][token][dimension]`.
    pub index: Zeroed<f32>,
}

impl KvCache {
    pub fn page_bytes(op: &Attention) -> usize {
        op.kv.heads * (block_len(op) * size_of::<i16>() + SCALES * size_of::<f32>())
            + PAGE_TOKENS * op.index_dim() * size_of::<f32>()
    }

    pub fn new(op: &Attention, pages: usize) -> Result<Self> {
        let blocks = pages.saturating_mul(op.kv.heads);
        let codes = Zeroed::new(blocks.saturating_mul(block_len(op)))?;
        let index = Zeroed::new(pages.saturating_mul(PAGE_TOKENS * op.index_dim()))?;
        Ok(Self { pages, codes, scales: Zeroed::new(blocks * SCALES)?, index })
    }

    #[inline(always)]
    pub fn block(&self, op: &Attention, page: u32, head: usize) -> Block<'_> {
        let index = page as usize * op.kv.heads + head;
        let (keys, values) = self.codes[index * block_len(op)..][..block_len(op)].split_at(PAGE_TOKENS * op.kv.key_dim);
        let (key_scales, value_scales) = self.scales[index * SCALES..][..SCALES].split_at(PAGE_TOKENS);
        Block { keys, values, key_scales, value_scales }
    }

    /// Copies one head of some groups of a sequence's tokens into `room`, as if they made a page.
    #[inline(always)]
    pub fn gather<'a>(
        &self,
        op: &Attention,
        pages: &[u32],
        head: usize,
        groups: &[u32],
        room: &'a mut [f32],
    ) -> Block<'a> {
        let (size, stride) = (op.indexer.as_ref().map_or(1, |indexer| indexer.group), value_stride(op));
        let (scales, codes) = room[..gathered_len(op)].split_at_mut(SCALES);
        let (keys, values) = bytemuck::cast_slice_mut(codes).split_at_mut(PAGE_TOKENS * op.kv.key_dim);
        for (&group, to) in groups.iter().zip((0..PAGE_TOKENS).step_by(size)) {
            let position = group as usize * size;
            let (block, from) = (self.block(op, pages[position / PAGE_TOKENS], head), position % PAGE_TOKENS);
            for (keys, stored) in keys.chunks_exact_mut(PAGE_TOKENS).zip(block.keys.chunks_exact(PAGE_TOKENS)) {
                // The usual size is one move instead of a call.
                match size {
                    4 => keys[to..][..4].copy_from_slice(&stored[from..][..4]),
                    _ => keys[to..][..size].copy_from_slice(&stored[from..][..size]),
                }
            }
            values[to * stride..][..size * stride].copy_from_slice(&block.values[from * stride..][..size * stride]);
            scales[to..][..size].copy_from_slice(&block.key_scales[from..][..size]);
            scales[PAGE_TOKENS + to..][..size].copy_from_slice(&block.value_scales[from..][..size]);
        }
        let (key_scales, value_scales) = scales.split_at(PAGE_TOKENS);
        Block { keys, values, key_scales, value_scales }
    }

    pub fn writer<'a>(&'a mut self, op: &'a Attention) -> Writer<'a> {
        Writer { op, codes: Grid::new(&mut self.codes, block_len(op)), scales: Grid::new(&mut self.scales, SCALES) }
    }
}

impl Blocks for KvCache {
    fn page(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.codes.part(id, self.pages), self.scales.part(id, self.pages), self.index.part(id, self.pages)]
    }
}

pub struct Writer<'a> {
    op: &'a Attention,
    codes: Grid<'a, i16>,
    scales: Grid<'a>,
}

impl Writer<'_> {
    /// Stores one head of the token in a page's `slot`.
    ///
    /// # Safety
    ///
    /// No other thread may be writing this head of this page.
    #[inline(always)]
    pub unsafe fn write(&self, page: u32, head: usize, slot: usize, key: &[f32], value: &[f32]) {
        let index = page as usize * self.op.kv.heads + head;
        // SAFETY: the caller has the block to itself.
        let (codes, scales) = unsafe { (self.codes.row(index), self.scales.row(index)) };
        let (keys, values) = codes.split_at_mut(PAGE_TOKENS * self.op.kv.key_dim);
        scales[slot] = quantize(key, keys[slot..].iter_mut().step_by(PAGE_TOKENS));
        scales[PAGE_TOKENS + slot] = quantize(value, values[slot * value_stride(self.op)..].iter_mut());
    }
}

/// Writes the codes and returns their scale, which is not finite if any value is not.
#[inline(always)]
pub fn quantize<'a>(values: &[f32], codes: impl Iterator<Item = &'a mut i16>) -> f32 {
    let largest = max_of(values, |value| if value.is_nan() { f32::INFINITY } else { value.abs() });
    let scale = (largest / f32::from(i16::MAX)).max(f32::MIN_POSITIVE);
    let inverse = 1.0 / scale;
    for (code, value) in codes.zip(values) {
        *code = (value * inverse).round_ties_even() as i16;
    }
    scale
}
