//! Paged attention with GQA, a page at a time with an online softmax.

use std::ops::Range;

use spillway_ir::{Attention, BackendConfig, CacheDtype, PAGE_TOKENS, Result, Sequence};

use super::dense::for_rows;
use super::kv::{Block, KvCache, ROW_MULTIPLE, gathered_len, value_stride};
use super::rope::{Heads, cos_sin_at};
use super::{CpuOp, Data, Kept, Step, downcast, indexer, sequences};
use crate::math::{exp, max_of, scale, sigmoid, sum_of};
use crate::memory::{Grid, carve, whole_lines};
use crate::simd::{Simd, prefetch, vectorized};

/// The most queries that share one reading of the cache.
const ITEM_QUERIES: usize = 32;
/// Queries whose sums stay in registers together.
const TILE_QUERIES: usize = 4;

impl CpuOp for Attention {
    fn scratch_len(&self, rows: usize, threads: usize) -> usize {
        whole_lines(rows * 2 * self.rope.frequencies.len()) + threads * thread_scratch_len(self)
    }

    fn cache_bytes(&self, config: &BackendConfig) -> usize {
        KvCache::page_bytes(self).saturating_mul(config.group_pages(self.window))
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(KvCache::new(self, config.group_pages(self.window))?))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        data.rows.map(self.input, self.out, |input, out| attention(self, step, downcast(data.kept), input, out));
        Ok(())
    }
}

fn thread_scratch_len(op: &Attention) -> usize {
    ITEM_QUERIES * (query_stride(op) + value_stride(op)) + gathered_len(op)
}

fn query_stride(op: &Attention) -> usize {
    op.kv.key_dim.next_multiple_of(ROW_MULTIPLE)
}

fn attention(op: &Attention, step: Step<'_>, cache: &mut KvCache, input: &[f32], out: &mut [f32]) {
    let Step { pool, isa, batch, mut scratch } = step;
    let (rows, pairs) = (batch.tokens.len(), op.rope.frequencies.len());
    let cos_sin = carve(&mut scratch, rows * 2 * pairs);
    if pairs > 0 {
        let positions = Vec::from_iter(batch.rope_axes());
        for_rows(pool, isa, cos_sin, 2 * pairs, |row, cos_sin| cos_sin_at(op, positions[row], cos_sin));
    }
    let (heads, scratch) = (Heads { op, input, cos_sin }, Grid::new(scratch, thread_scratch_len(op)));

    let writer = cache.writer(op);
    pool.run(op.kv.heads, |head, thread| {
        // SAFETY: a thread runs one item at a time.
        let (key, value) =
            unsafe { scratch.part(thread, 0..op.kv.key_dim + op.kv.value_dim) }.split_at_mut(op.kv.key_dim);
        vectorized!(isa, |_| for (first, sequence) in sequences(batch) {
            let block_table = sequence.block_table(op.window);
            for (row, position) in (first..first + sequence.rows).zip(sequence.position..) {
                heads.key(row, head, key);
                heads.value(row, head, value);
                let page = block_table.page(position / PAGE_TOKENS);
                // SAFETY: each head belongs to one item.
                unsafe { writer.write(page, head, position % PAGE_TOKENS, key, value) };
            }
        })
    });

    if op.drafts && !batch.drafting {
        return;
    }
    let chosen = op.indexer.as_ref().map_or(Vec::new(), |indexer| {
        indexer::store_keys(&heads, indexer, batch, &mut cache.index);
        indexer::choose(pool, isa, &heads, indexer, batch, &cache.index)
    });
    let (group, reach) = (op.heads / op.kv.heads, op.indexer.as_ref().map_or(usize::MAX, |indexer| indexer.reach()));
    let size = 1 << (rows * op.heads / pool.threads()).clamp(1, ITEM_QUERIES).ilog2();
    let mut parts = Vec::new();
    for (first, sequence) in sequences(batch) {
        // Rows that see every token share their reading of the cache. Each of the others has its own groups.
        let dense = sequence.rows.min(reach.saturating_sub(sequence.position));
        for (rows, groups) in [(0..dense, &[][..])]
            .into_iter()
            .chain((dense..sequence.rows).map(|row| (row..row + 1, &chosen[first + row][..])))
        {
            let end = rows.end * group;
            let starts = (rows.start * group..end).step_by(size);
            parts.extend(starts.map(|start| (first, sequence, start..end.min(start + size), groups)));
        }
    }
    let (cache, out) = (&*cache, Grid::new(out, op.output_width()));
    pool.run(op.kv.heads * parts.len(), |item, thread| {
        let ((first, sequence, queries, choices), kv_head) = (parts[item % parts.len()].clone(), item / parts.len());
        let groups = choices.get(kv_head * choices.len() / op.kv.heads).map_or(&[][..], |runs| &runs[..]);
        let item = Item { heads: &heads, cache, sequence, first, kv_head, queries, groups };
        // SAFETY: a thread runs one item at a time, and each query belongs to one item.
        vectorized!(isa, |simd| unsafe { item.run(simd, scratch.row(thread), out) })
    });
}

/// A query's softmax so far.
#[derive(Clone, Copy)]
struct Softmax {
    /// The first position that the query sees, and the one after its last.
    from: usize,
    to: usize,
    largest: f32,
    total: f32,
}

/// Some of the queries that one sequence puts to one key head.
struct Item<'a> {
    heads: &'a Heads<'a>,
    cache: &'a KvCache,
    sequence: &'a Sequence,
    /// The sequence's first row in the batch.
    first: usize,
    kv_head: usize,
    /// Counted row by row, over the query heads that share the key head.
    queries: Range<usize>,
    /// The runs of the groups that the indexer chose, or none if the queries see every token.
    groups: &'a [u32],
}

impl Item<'_> {
    /// # Safety
    ///
    /// Nothing else may use these queries' parts of `out` meanwhile.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S, scratch: &mut [f32], out: Grid<'_>) {
        let op = self.heads.op;
        let (group, stride, count) = (op.heads / op.kv.heads, value_stride(op), self.queries.len());
        let locate = |index: usize| {
            let query = self.queries.start + index;
            (self.first + query / group, self.kv_head * group + query % group)
        };
        let (queries, rest) = scratch.split_at_mut(count * query_stride(op));
        let (sums, room) = rest.split_at_mut(count * stride);
        // Chosen groups are attended to as if they were the whole sequence.
        let size = op.indexer.as_ref().map_or(1, |indexer| indexer.run());
        let skipped = self.groups.last().map_or(0, |&last| (last as usize + 1 - self.groups.len()) * size);
        sums.fill(0.0);
        let softmaxes = &mut [Softmax { from: 0, to: 0, largest: f32::MIN, total: 0.0 }; ITEM_QUERIES][..count];
        for (index, query) in queries.chunks_mut(query_stride(op)).enumerate() {
            let ((row, head), query) = (locate(index), &mut query[..op.kv.key_dim]);
            let position = self.sequence.position + row - self.first;
            self.heads.query(row, head, query);
            scale(query, op.scale * op.temperature.map_or(1.0, |it| it.at(self.sequence.rope_position(position))));
            let softmax = &mut softmaxes[index];
            softmax.to = position + 1 - skipped;
            softmax.from = op.first_seen(softmax.to - 1);
            if op.images.bidirectional {
                softmax.to = self.sequence.last_seen(position) + 1;
            }
            if let Some(sinks) = &op.sinks {
                (softmax.largest, softmax.total) = (sinks[head], 1.0);
            }
        }

        let seen = softmaxes[count - 1].to;
        let (block_table, pages) = (self.sequence.block_table(op.window), seen.div_ceil(PAGE_TOKENS));
        for index in softmaxes[0].from / PAGE_TOKENS..pages {
            let start = index * PAGE_TOKENS;
            let [block, next] = if self.groups.is_empty() {
                [index, (index + 1).min(pages - 1)].map(|at| self.cache.block(op, block_table.page(at), self.kv_head))
            } else if size == PAGE_TOKENS {
                let page = |at: usize| block_table.page(self.groups[at] as usize);
                [index, (index + 1).min(pages - 1)].map(|at| self.cache.block(op, page(at), self.kv_head))
            } else {
                let groups = &self.groups[start / size..seen.div_ceil(size)];
                [self.cache.gather(op, &self.sequence.pages, self.kv_head, groups, room); 2]
            };
            let page = Page { op, block, next, start };
            let tiles = queries.chunks(TILE_QUERIES * query_stride(op)).zip(sums.chunks_mut(TILE_QUERIES * stride));
            for ((queries, sums), softmaxes) in tiles.zip(softmaxes.chunks_mut(TILE_QUERIES)) {
                match softmaxes.len() {
                    1 => page.attend::<S, 1>(simd, queries, softmaxes, sums),
                    2 => page.attend::<S, 2>(simd, queries, softmaxes, sums),
                    3 => page.attend::<S, 3>(simd, queries, softmaxes, sums),
                    _ => page.attend::<S, TILE_QUERIES>(simd, queries, softmaxes, sums),
                }
            }
        }

        for (index, sums) in sums.chunks(stride).enumerate() {
            let (row, head) = locate(index);
            // SAFETY: the caller has this query's part to itself.
            let out = unsafe { out.part(row, head * op.kv.value_dim..(head + 1) * op.kv.value_dim) };
            out.copy_from_slice(&sums[..op.kv.value_dim]);
            scale(out, 1.0 / softmaxes[index].total);
            if let Some(gates) = self.heads.gates(row, head) {
                for (out, &gate) in out.iter_mut().zip(gates) {
                    *out *= sigmoid(gate);
                }
            }
        }
    }
}

struct Page<'a> {
    op: &'a Attention,
    block: Block<'a>,
    /// The block to prefetch.
    next: Block<'a>,
    /// The position of the first token.
    start: usize,
}

impl Page<'_> {
    /// Adds this page's weighted values to the sums of `Q` queries in rising order of position.
    #[inline(always)]
    fn attend<S: Simd, const Q: usize>(&self, simd: S, queries: &[f32], softmaxes: &mut [Softmax], sums: &mut [f32]) {
        let Self { op, block, next, .. } = self;
        let slot = |position: usize| position.saturating_sub(self.start).min(PAGE_TOKENS);
        let (tokens, stride) = (slot(softmaxes[Q - 1].to), value_stride(op));
        if slot(softmaxes[0].from) == tokens {
            return;
        }
        let mut scores = [[0.0; PAGE_TOKENS]; Q];
        let scores = scores.as_flattened_mut();
        self.accumulate::<S, Q>(simd, queries, block.keys, next.keys, scores);
        let rows = scores.chunks_mut(PAGE_TOKENS).zip(sums.chunks_mut(stride));
        for ((scores, sums), softmax) in rows.zip(softmaxes) {
            let (from, to) = (slot(softmax.from), slot(softmax.to));
            scores[..from].fill(0.0);
            scores[to..].fill(0.0);
            let scores = &mut scores[from..to];
            for (score, scale) in scores.iter_mut().zip(&block.key_scales[from..]) {
                *score *= scale;
            }
            let largest = max_of(scores, |score| score);
            if largest > softmax.largest {
                let shrink = exp(softmax.largest - largest);
                scale(sums, shrink);
                (softmax.largest, softmax.total) = (largest, softmax.total * shrink);
            }
            for score in scores.iter_mut() {
                *score = weight(*score - softmax.largest);
            }
            softmax.total += sum_of(scores, |weight| weight);
            for (weight, scale) in scores.iter_mut().zip(&block.value_scales[from..]) {
                *weight *= scale;
            }
        }
        self.accumulate::<S, Q>(
            simd,
            scores,
            &block.values[..tokens * stride * op.kv_dtype.bytes()],
            next.values,
            sums,
        );
    }

    #[inline(always)]
    fn accumulate<S: Simd, const Q: usize>(
        &self,
        simd: S,
        factors: &[f32],
        table: &[u8],
        next: &[u8],
        out: &mut [f32],
    ) {
        match self.op.kv_dtype {
            CacheDtype::Fp8 => accumulate::<S, Q, 1>(simd, factors, table, next, out),
            _ => accumulate::<S, Q, 2>(simd, factors, table, next, out),
        }
    }
}

/// `exp`, but zero for weights too small to count, whose products could be subnormal and slow.
#[inline(always)]
pub(super) fn weight(score: f32) -> f32 {
    exp(if score < -50.0 { f32::NEG_INFINITY } else { score })
}

/// `out += factors · table`, where `factors` and `out` have `Q` rows, and rows of `table` are as long as those of
/// `out`. Factors beyond the rows of the table are ignored. Prefetches as much of `next`. A code of one byte is FP8,
/// and one of two an integer.
#[inline(always)]
fn accumulate<S: Simd, const Q: usize, const CODE: usize>(
    simd: S,
    factors: &[f32],
    table: &[u8],
    next: &[u8],
    out: &mut [f32],
) {
    let (stride, width) = (factors.len() / Q, out.len() / Q);
    let depth = table.len() / CODE / width;
    assert!(depth <= stride && width.is_multiple_of(ROW_MULTIPLE));
    let (mut ahead, out) = (next.as_ptr().addr(), out.as_mut_ptr());
    for col in (0..width).step_by(2 * S::LANES) {
        // SAFETY: the two vectors from `col` are within a row, and the assertion bounds the rows and factors.
        unsafe {
            let mut sums = [[simd.splat(0.0); 2]; Q];
            for (query, sums) in sums.iter_mut().enumerate() {
                let from = out.add(query * width + col);
                *sums = [simd.load(from), simd.load(from.add(S::LANES))];
            }
            for row in 0..depth {
                prefetch(ahead);
                ahead += 2 * S::LANES * CODE;
                let from = table.as_ptr().add((row * width + col) * CODE);
                let [low, high] = match CODE {
                    1 => simd.load_e4m3(from),
                    _ => [simd.load_i16(from.cast()), simd.load_i16(from.cast::<i16>().add(S::LANES))],
                };
                for (query, sums) in sums.iter_mut().enumerate() {
                    let factor = simd.splat(*factors.get_unchecked(query * stride + row));
                    *sums = [simd.mul_add(factor, low, sums[0]), simd.mul_add(factor, high, sums[1])];
                }
            }
            for (query, [low, high]) in sums.into_iter().enumerate() {
                let to = out.add(query * width + col);
                simd.store(to, low);
                simd.store(to.add(S::LANES), high);
            }
        }
    }
}
