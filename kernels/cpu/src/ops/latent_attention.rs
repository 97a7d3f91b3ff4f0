//! Absorbed MLA, a tile of tokens at a time with an online softmax.
//!
//! The cache holds 16-bit integers, with one scale for a token's latent and one for its rotary key.

use spillway_ir::{BackendConfig, LatentAttention, PAGE_TOKENS, Result, Sequence};

use super::attention::weight;
use super::kv::{ROW_MULTIPLE, quantize};
use super::rope::{apply_paired_rope, cos_sin_of};
use super::{CpuOp, Data, Kept, Step, downcast};
use crate::blocks::Blocks;
use crate::math::{exp, max_of, rms_norm, scale, sum_of};
use crate::matmul::dots;
use crate::memory::{Grid, Zeroed, block, carve, whole_lines};
use crate::simd::{Isa, Simd, vectorized};

/// The most heads that share one reading of the cache, and those whose sums stay in registers together.
const ITEM_HEADS: usize = 32;
const TILE_HEADS: usize = 4;
const TILE_TOKENS: usize = 32;

struct LatentCache {
    codes: Zeroed<i16>,
    scales: Zeroed<f32>,
    pages: usize,
}

impl Blocks for LatentCache {
    fn page(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.codes.part(id, self.pages), self.scales.part(id, self.pages)]
    }
}

/// The length of a row of queries, of decoded entries or of sums.
fn stride(op: &LatentAttention) -> usize {
    op.entry_width().next_multiple_of(ROW_MULTIPLE)
}

fn thread_scratch_len(op: &LatentAttention) -> usize {
    (2 * ITEM_HEADS + TILE_TOKENS) * stride(op) + whole_lines(ITEM_HEADS * TILE_TOKENS)
}

impl CpuOp for LatentAttention {
    fn scratch_len(&self, _: usize, threads: usize) -> usize {
        threads * thread_scratch_len(self)
    }

    fn cache_bytes(&self, config: &BackendConfig) -> usize {
        config.pages.saturating_mul(PAGE_TOKENS * (self.entry_width() * size_of::<i16>() + 2 * size_of::<f32>()))
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        let for_each_token = |len: usize| config.pages.saturating_mul(PAGE_TOKENS * len);
        let codes = Zeroed::new(for_each_token(self.entry_width()))?;
        Ok(Box::new(LatentCache { codes, scales: Zeroed::new(for_each_token(2))?, pages: config.pages }))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let cache = downcast(data.kept);
        let selection = self.selection.unwrap_or(self.latents);
        data.rows.map_all([self.absorbed, self.queries, self.latents, selection], self.out, |inputs, out| {
            latent_attention(self, step, cache, inputs, out)
        });
        Ok(())
    }
}

fn latent_attention(
    op: &LatentAttention,
    step: Step<'_>,
    cache: &mut LatentCache,
    [absorbed, queries, latents, selection]: [&[f32]; 4],
    out: &mut [f32],
) {
    let Step { pool, isa, batch, scratch } = step;
    let (rank, width, owners) = (op.rank(), op.entry_width(), batch.owners());
    let cos_sin = Vec::from_iter(batch.rope_positions().map(|position| cos_sin_of(&op.rope.rope, position)));
    for ((&(sequence, position), input), cos_sin) in owners.iter().zip(latents.chunks(width)).zip(&cos_sin) {
        let (token, entry) = (sequence.cache_slot(position), &mut scratch[..width]);
        entry.copy_from_slice(input);
        let (latent, key) = entry.split_at_mut(rank);
        rms_norm(latent, &op.norm, op.eps);
        apply_paired_rope(&op.rope, cos_sin, key);
        let codes = &mut cache.codes[token * width..][..width];
        cache.scales[2 * token] = quantize(latent, codes.iter_mut());
        cache.scales[2 * token + 1] = quantize(key, codes[rank..].iter_mut());
    }
    if op.drafts && !batch.drafting {
        return;
    }

    let size = (owners.len() * op.heads).div_ceil(pool.threads()).next_multiple_of(TILE_HEADS).min(ITEM_HEADS);
    let (parts, cache) = (op.heads.div_ceil(size), &*cache);
    let (scratch, out) = (Grid::new(scratch, thread_scratch_len(op)), Grid::new(out, op.heads * rank));
    pool.run(owners.len() * parts, |item, thread| {
        let (row, heads) = (item / parts, block(item % parts, size, op.heads));
        let (sequence, position) = owners[row];
        // SAFETY: a thread runs one item at a time, and these heads of this row belong to this item.
        let (mut room, out) = unsafe { (scratch.row(thread), out.part(row, heads.start * rank..heads.end * rank)) };
        let own = carve(&mut room, heads.len() * stride(op));
        for (head, query) in (row * op.heads + heads.start..).zip(own.chunks_mut(stride(op))) {
            query[..rank].copy_from_slice(&absorbed[head * rank..][..rank]);
            query[rank..width].copy_from_slice(&queries[(head + 1) * op.query_dim - op.rope.dims()..][..width - rank]);
            apply_paired_rope(&op.rope, &cos_sin[row], &mut query[rank..width]);
            query[width..].fill(0.0);
            scale(query, op.scale);
        }
        let seen = op.seen(position, op.selection.map(|_| &selection[row * op.budget..][..op.budget]));
        let item = Item { op, cache, sequence, queries: own, isa };
        vectorized!(isa, |simd| item.attend(simd, &seen, room, out))
    });
}

/// Some heads of one row.
struct Item<'a> {
    op: &'a LatentAttention,
    cache: &'a LatentCache,
    sequence: &'a Sequence,
    queries: &'a [f32],
    isa: Isa,
}

impl Item<'_> {
    #[inline(always)]
    fn decode(&self, position: usize, out: &mut [f32]) {
        let (token, rank, width) = (self.sequence.cache_slot(position), self.op.rank(), self.op.entry_width());
        let codes = &self.cache.codes[token * width..][..width];
        for (part, &factor) in [0..rank, rank..width].into_iter().zip(&self.cache.scales[2 * token..]) {
            for (out, &code) in out[part.clone()].iter_mut().zip(&codes[part]) {
                *out = f32::from(code) * factor;
            }
        }
        out[width..].fill(0.0);
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, seen: &[usize], mut room: &mut [f32], out: &mut [f32]) {
        let (rank, stride) = (self.op.rank(), stride(self.op));
        let heads = self.queries.len() / stride;
        let sums = carve(&mut room, heads.next_multiple_of(TILE_HEADS) * stride);
        let scores = carve(&mut room, heads.next_multiple_of(TILE_HEADS) * TILE_TOKENS);
        sums.fill(0.0);
        scores.fill(0.0);
        let (mut largest, mut totals) = ([f32::MIN; ITEM_HEADS], [0.0; ITEM_HEADS]);
        for positions in seen.chunks(TILE_TOKENS) {
            let tile = &mut room[..positions.len() * stride];
            for (&position, out) in positions.iter().zip(tile.chunks_mut(stride)) {
                self.decode(position, out);
            }
            dots(self.isa, tile, self.queries, stride, scores, TILE_TOKENS);
            for head in 0..heads {
                let scores = &mut scores[head * TILE_TOKENS..][..positions.len()];
                let top = max_of(scores, |score| score);
                if top > largest[head] {
                    let shrink = exp(largest[head] - top);
                    scale(&mut sums[head * stride..][..rank], shrink);
                    (largest[head], totals[head]) = (top, totals[head] * shrink);
                }
                for score in scores.iter_mut() {
                    *score = weight(*score - largest[head]);
                }
                totals[head] += sum_of(scores, |weight| weight);
            }
            for (weights, sums) in scores.chunks(TILE_HEADS * TILE_TOKENS).zip(sums.chunks_mut(TILE_HEADS * stride)) {
                add_latents(simd, weights, tile, rank, sums);
            }
        }
        for ((out, sums), total) in out.chunks_mut(rank).zip(sums.chunks(stride)).zip(totals) {
            out.copy_from_slice(&sums[..rank]);
            scale(out, 1.0 / total);
        }
    }
}

/// `sums += weights · tile` for [`TILE_HEADS`] heads, in the first `rank` columns and any others of their vectors.
#[inline(always)]
fn add_latents<S: Simd>(simd: S, weights: &[f32], tile: &[f32], rank: usize, sums: &mut [f32]) {
    let stride = sums.len() / TILE_HEADS;
    let (tokens, out) = (tile.len() / stride, sums.as_mut_ptr());
    assert!(tokens <= TILE_TOKENS && weights.len() == TILE_HEADS * TILE_TOKENS);
    assert!(rank <= stride && stride.is_multiple_of(ROW_MULTIPLE));
    for col in (0..rank).step_by(2 * S::LANES) {
        // SAFETY: the two vectors from `col` are within a row, and the assertions bound the rows and the weights.
        unsafe {
            let mut held = [[simd.splat(0.0); 2]; TILE_HEADS];
            for (head, held) in held.iter_mut().enumerate() {
                let from = out.add(head * stride + col);
                *held = [simd.load(from), simd.load(from.add(S::LANES))];
            }
            for token in 0..tokens {
                let from = tile.as_ptr().add(token * stride + col);
                let (low, high) = (simd.load(from), simd.load(from.add(S::LANES)));
                for (head, held) in held.iter_mut().enumerate() {
                    let factor = simd.splat(*weights.get_unchecked(head * TILE_TOKENS + token));
                    *held = [simd.mul_add(factor, low, held[0]), simd.mul_add(factor, high, held[1])];
                }
            }
            for (head, [low, high]) in held.into_iter().enumerate() {
                let to = out.add(head * stride + col);
                simd.store(to, low);
                simd.store(to.add(S::LANES), high);
            }
        }
    }
}
