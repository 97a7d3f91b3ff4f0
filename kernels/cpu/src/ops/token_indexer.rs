//! The token indexer of DSA. Its keys are cached in f32, as rounding would change which tokens win.

use spillway_ir::{BackendConfig, PAGE_TOKENS, Result, TokenIndexer};

use super::rope::{apply_paired_rope, cos_sin_of};
use super::{CpuOp, Data, Kept, Step, downcast};
use crate::blocks::Blocks;
use crate::math::{add_scaled, rms_norm, sum_of};
use crate::matmul::dots;
use crate::memory::{Grid, Zeroed, block};
use crate::simd::vectorized;

/// The tokens in one item of a row's scoring.
const ITEM_TOKENS: usize = 8 * PAGE_TOKENS;

struct KeyCache {
    keys: Zeroed<f32>,
    pages: usize,
}

impl Blocks for KeyCache {
    fn page(&mut self, id: usize) -> Vec<&mut [u8]> {
        vec![self.keys.part(id, self.pages)]
    }
}

impl CpuOp for TokenIndexer {
    fn scratch_len(&self, _: usize, threads: usize) -> usize {
        threads * self.heads * PAGE_TOKENS
    }

    fn cache_bytes(&self, config: &BackendConfig) -> usize {
        config.pages.saturating_mul(PAGE_TOKENS * self.dim() * size_of::<f32>())
    }

    fn allocate(&self, config: &BackendConfig) -> Result<Kept> {
        Ok(Box::new(KeyCache { keys: Zeroed::new(self.cache_bytes(config) / size_of::<f32>())?, pages: config.pages }))
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        let KeyCache { keys: cache, .. } = downcast(data.kept);
        data.rows.map_all([self.queries, self.keys], self.out, |inputs, out| choose(self, step, cache, inputs, out));
        Ok(())
    }
}

fn choose(op: &TokenIndexer, step: Step<'_>, cache: &mut [f32], [queries, keys]: [&[f32]; 2], out: &mut [f32]) {
    let Step { pool, isa, batch, scratch } = step;
    let (dim, owners) = (op.dim(), batch.owners());
    let cos_sin = Vec::from_iter(batch.rope_positions().map(|position| cos_sin_of(&op.rope.rope, position)));
    for (row, (&(sequence, position), input)) in owners.iter().zip(keys.chunks(dim + op.heads)).enumerate() {
        let key = &mut cache[sequence.cache_slot(position) * dim..][..dim];
        let mean = sum_of(&input[..dim], |value| value) / dim as f32;
        key.iter_mut().zip(input).for_each(|(key, value)| *key = value - mean);
        rms_norm(key, &op.weight, op.eps);
        add_scaled(key, 1.0, &op.bias);
        apply_paired_rope(&op.rope, &cos_sin[row], key);
        out[row * op.budget..][..op.budget].iter_mut().enumerate().for_each(|(at, out)| *out = at as f32);
    }

    let tokens = |row: usize| owners[row].1 + 1;
    let choosing = Vec::from_iter((0..owners.len()).filter(|&row| tokens(row) > op.budget));
    let (cache, scratch, out) = (&*cache, Grid::new(scratch, op.heads * PAGE_TOKENS), Grid::new(out, op.budget));
    // A few rows at a time bound the memory for scores, and leave every thread something to rank.
    for rows in choosing.chunks(4 * pool.threads()) {
        let turned = Vec::from_iter(rows.iter().map(|&row| {
            let mut own = queries[row * op.heads * dim..][..op.heads * dim].to_vec();
            own.chunks_mut(dim).for_each(|query| apply_paired_rope(&op.rope, &cos_sin[row], query));
            own
        }));
        let most = rows.iter().map(|&row| tokens(row)).max().unwrap_or(0);
        let mut scores = vec![0.0; rows.len() * most];
        let grid = Grid::new(&mut scores, most);
        pool.run(rows.len() * most.div_ceil(ITEM_TOKENS), |item, thread| {
            let (index, row) = (item % rows.len(), rows[item % rows.len()]);
            let span = block(item / rows.len(), ITEM_TOKENS, tokens(row));
            // SAFETY: a thread runs one item at a time, and these tokens of this row belong to this item.
            let (matches, scores) = unsafe { (scratch.row(thread), grid.part(index, span.clone())) };
            let weights = &keys[row * (dim + op.heads) + dim..][..op.heads];
            for (first, scores) in span.step_by(PAGE_TOKENS).zip(scores.chunks_mut(PAGE_TOKENS)) {
                let page = &cache[owners[row].0.cache_slot(first) * dim..][..scores.len() * dim];
                dots(isa, page, &turned[index], dim, matches, PAGE_TOKENS);
                vectorized!(isa, |_| for (matches, weight) in matches.chunks(PAGE_TOKENS).zip(weights) {
                    scores.iter_mut().zip(matches).for_each(|(score, found)| *score += weight * found.max(0.0));
                })
            }
        });
        pool.run(rows.len(), |index, _| {
            let (scores, mut ranking) = (&scores[index * most..], Vec::from_iter(0..tokens(rows[index])));
            let (best, ..) =
                ranking.select_nth_unstable_by(op.budget, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            best.sort_unstable();
            // SAFETY: each row belongs to one item.
            unsafe { out.row(rows[index]) }.iter_mut().zip(best).for_each(|(out, position)| *out = *position as f32);
        });
    }
}
