//! One attention op's part of the KV cache.
//!
//! Each head of each token is held as 16-bit integers and one f32 scale. That takes the room of f16, is finer for the
//! values that matter, and cannot overflow. An FP8 cache has a byte for each value, and no scales.

use spillway_ir::{Attention, CacheDtype, PAGE_TOKENS, Result, to_e4m3};

use crate::blocks::Blocks;
use crate::math::max_of;
use crate::memory::{Grid, Zeroed};
use crate::simd::E4M3_DIVISOR;

/// Rows of a block are padded to a multiple of this, which is two of the widest vectors.
pub const ROW_MULTIPLE: usize = 32;
const SCALES: usize = 2 * PAGE_TOKENS;
/// Every FP8 block has these, which undo how its codes are loaded.
static FP8_SCALES: [f32; SCALES] = [E4M3_DIVISOR; SCALES];

/// The length of a token's row of values.
pub fn value_stride(op: &Attention) -> usize {
    op.kv.value_dim.next_multiple_of(ROW_MULTIPLE)
}

/// The bytes of a block's keys, and of all its codes.
fn key_bytes(op: &Attention) -> usize {
    PAGE_TOKENS * op.kv.key_dim * op.kv_dtype.bytes()
}

fn block_bytes(op: &Attention) -> usize {
    key_bytes(op) + PAGE_TOKENS * value_stride(op) * op.kv_dtype.bytes()
}

/// The scales that a block stores.
fn stored_scales(op: &Attention) -> usize {
    if op.kv_dtype == CacheDtype::Fp8 { 0 } else { SCALES }
}

/// The room that [`KvCache::gather`] needs.
pub fn gathered_len(op: &Attention) -> usize {
    if op.indexer.is_some() { SCALES + block_bytes(op) / size_of::<f32>() } else { 0 }
}

/// One head of one page, with its codes as bytes.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// `[dimension][token]`, so that scores need no sums across lanes.
    pub keys: &'a [u8],
    /// `[token][dimension]`
    pub values: &'a [u8],
    pub key_scales: &'a [f32],
    pub value_scales: &'a [f32],
}

pub struct KvCache {
    pages: usize,
    codes: Zeroed<u8>,
    scales: Zeroed<f32>,
    /// The indexer's keys, `[page][token][dimension]`.
    pub index: Zeroed<f32>,
}

impl KvCache {
    pub fn page_bytes(op: &Attention) -> usize {
        op.kv.heads * (block_bytes(op) + stored_scales(op) * size_of::<f32>())
            + PAGE_TOKENS * op.index_dim() * size_of::<f32>()
    }

    pub fn new(op: &Attention, pages: usize) -> Result<Self> {
        let blocks = pages.saturating_mul(op.kv.heads);
        let codes = Zeroed::new(blocks.saturating_mul(block_bytes(op)))?;
        let index = Zeroed::new(pages.saturating_mul(PAGE_TOKENS * op.index_dim()))?;
        Ok(Self { pages, codes, scales: Zeroed::new(blocks * stored_scales(op))?, index })
    }

    #[inline(always)]
    pub fn block(&self, op: &Attention, page: u32, head: usize) -> Block<'_> {
        let index = page as usize * op.kv.heads + head;
        let (keys, values) = self.codes[index * block_bytes(op)..][..block_bytes(op)].split_at(key_bytes(op));
        let scales =
            if op.kv_dtype == CacheDtype::Fp8 { &FP8_SCALES } else { &self.scales[index * SCALES..][..SCALES] };
        let (key_scales, value_scales) = scales.split_at(PAGE_TOKENS);
        Block { keys, values, key_scales, value_scales }
    }

    /// Copies one head of some runs of a sequence's tokens into `room`, as if they made a page.
    #[inline(always)]
    pub fn gather<'a>(
        &self,
        op: &Attention,
        pages: &[u32],
        head: usize,
        groups: &[u32],
        room: &'a mut [f32],
    ) -> Block<'a> {
        let (size, code) = (op.indexer.as_ref().map_or(1, |indexer| indexer.run()), op.kv_dtype.bytes());
        let (row, stride) = (PAGE_TOKENS * code, value_stride(op) * code);
        let (scales, codes) = room[..gathered_len(op)].split_at_mut(SCALES);
        let (keys, values) = bytemuck::cast_slice_mut(codes).split_at_mut(key_bytes(op));
        for (&group, to) in groups.iter().zip((0..PAGE_TOKENS).step_by(size)) {
            let position = group as usize * size;
            let (block, from) = (self.block(op, pages[position / PAGE_TOKENS], head), position % PAGE_TOKENS);
            for (keys, stored) in keys.chunks_exact_mut(row).zip(block.keys.chunks_exact(row)) {
                let (keys, stored) = (&mut keys[to * code..], &stored[from * code..]);
                // The usual sizes are one move instead of a call.
                match size * code {
                    4 => keys[..4].copy_from_slice(&stored[..4]),
                    8 => keys[..8].copy_from_slice(&stored[..8]),
                    bytes => keys[..bytes].copy_from_slice(&stored[..bytes]),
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
        Writer {
            op,
            codes: Grid::new(&mut self.codes, block_bytes(op)),
            scales: Grid::new(&mut self.scales, stored_scales(op)),
        }
    }
}

impl Blocks for KvCache {
    fn page(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.codes.part(id, self.pages), self.scales.part(id, self.pages), self.index.part(id, self.pages)]
    }
}

pub struct Writer<'a> {
    op: &'a Attention,
    codes: Grid<'a, u8>,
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
        let (keys, values) = codes.split_at_mut(key_bytes(self.op));
        if self.op.kv_dtype == CacheDtype::Fp8 {
            keys[slot..].iter_mut().step_by(PAGE_TOKENS).zip(key).for_each(|(code, &key)| *code = to_e4m3(key));
            let values = values[slot * value_stride(self.op)..].iter_mut();
            return values.zip(value).for_each(|(code, &value)| *code = to_e4m3(value));
        }
        let [keys, values] = [keys, values].map(bytemuck::cast_slice_mut::<u8, i16>);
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
