//! The indexer of sparse attention: which groups of tokens a row attends to.
//!
//! A page holds each token's index key, but in place of a group's last token the key of the whole group, if it has one.

use std::ops::Range;

use spillway_ir::{Batch, Indexer, PAGE_TOKENS, Sequence};

use super::rope::{Heads, apply_rope, cos_sin_at};
use super::sequences;
use crate::math::{add_scaled, dot, rms_norm, scale};
use crate::memory::{Grid, block};
use crate::pool::Pool;
use crate::simd::{Isa, vectorized};

/// The keys in one item of a row's scoring.
const ITEM_KEYS: usize = 256;

fn place(indexer: &Indexer, sequence: &Sequence, position: usize) -> Range<usize> {
    let token = sequence.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
    token * indexer.dim..(token + 1) * indexer.dim
}

pub fn store_keys(heads: &Heads<'_>, indexer: &Indexer, batch: &Batch, keys: &mut [f32]) {
    let (op, mut cos_sin) = (heads.op, vec![0.0; 2 * heads.op.rope.frequencies.len()]);
    let pooled = if indexer.by_head { 1 } else { indexer.group };
    for (first, sequence) in sequences(batch) {
        for (row, position) in (first..first + sequence.rows).zip(sequence.position..) {
            let mut key = heads.input[(row + 1) * op.input_width() - indexer.dim..][..indexer.dim].to_vec();
            if (position + 1).is_multiple_of(pooled) {
                let start = position + 1 - pooled;
                (start..position).for_each(|other| add_scaled(&mut key, 1.0, &keys[place(indexer, sequence, other)]));
                scale(&mut key, 1.0 / pooled as f32);
                rms_norm(&mut key, &indexer.norm.key, indexer.norm.eps);
                cos_sin_at(op, sequence.rope_axes(start), &mut cos_sin);
                apply_rope(&cos_sin, &mut key);
            }
            keys[place(indexer, sequence, position)].copy_from_slice(&key);
        }
    }
}

/// For each choice of each row, the [runs](Indexer::run) that it attends to in rising order, with the unfinished one
/// last. A row that sees every token has none.
pub fn choose(
    pool: &mut Pool,
    isa: Isa,
    heads: &Heads<'_>,
    indexer: &Indexer,
    batch: &Batch,
    keys: &[f32],
) -> Vec<Vec<Vec<u32>>> {
    let owners: Vec<_> = batch.sequences.iter().flat_map(|owner| std::iter::repeat_n(owner, owner.rows)).collect();
    let (positions, choices) = (Vec::from_iter(batch.positions()), indexer.choices());
    let complete: Vec<usize> = positions.iter().map(|&position| indexer.rivals(position)).collect();
    let item_groups = if indexer.by_head { ITEM_KEYS.div_ceil(indexer.group) } else { ITEM_KEYS };
    let choosing: Vec<usize> = (0..owners.len()).filter(|&row| complete[row] > indexer.budget).collect();
    let mut chosen = vec![Vec::new(); owners.len()];
    // A few rows at a time bound the memory for scores, and leave every thread something to rank.
    for rows in choosing.chunks(4 * pool.threads()) {
        let max = rows.iter().map(|&row| complete[row]).max().unwrap_or(0);
        let (mut scores, items) = (vec![0.0; rows.len() * max * choices], max.div_ceil(item_groups));
        let grid = Grid::new(&mut scores, max * choices);
        pool.run(rows.len() * items, |item, _| {
            let row = rows[item % rows.len()];
            let (groups, mut queries) =
                (block(item / rows.len(), item_groups, complete[row]), vec![0.0; indexer.heads * indexer.dim]);
            // SAFETY: these groups of this row belong to this item.
            let scores = unsafe { grid.part(item % rows.len(), groups.start * choices..groups.end * choices) };
            vectorized!(isa, |_| {
                for (head, query) in queries.chunks_mut(indexer.dim).enumerate() {
                    heads.rotated(
                        row,
                        heads.op.index_start() + head * indexer.dim,
                        Some((&indexer.norm.query, indexer.norm.eps)),
                        query,
                    );
                }
                for (scores, group) in scores.chunks_mut(choices).zip(groups) {
                    let key = |token: usize| &keys[place(indexer, owners[row], group * indexer.group + token)];
                    if indexer.by_head {
                        scores.fill(f32::MIN);
                        for token in 0..indexer.group {
                            for (score, query) in scores.iter_mut().zip(queries.chunks(indexer.dim)) {
                                *score = dot(query, key(token)).max(*score);
                            }
                        }
                    } else {
                        for query in queries.chunks(indexer.dim) {
                            scores[0] += dot(query, key(indexer.group - 1)).max(0.0);
                        }
                    }
                }
            })
        });
        let lists = Grid::new(&mut chosen, 1);
        pool.run(rows.len(), |item, _| {
            let (row, scores) = (rows[item], &scores[item * max * choices..]);
            let choose = |choice: usize| {
                let (mut groups, runs) = (Vec::from_iter(0..complete[row]), indexer.group / indexer.run());
                let score = |group: usize| scores[group * choices + choice];
                groups.select_nth_unstable_by(indexer.budget, |&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
                groups.truncate(indexer.budget);
                groups.sort_unstable();
                let own = complete[row] * runs..=(positions[row] / indexer.run()).max(complete[row] * runs);
                let best = groups.into_iter().flat_map(|group| group * runs..(group + 1) * runs);
                Vec::from_iter(best.chain(own).map(|run| run as u32))
            };
            let best = Vec::from_iter((0..choices).map(choose));
            // SAFETY: each row belongs to one item.
            unsafe { lists.row(row)[0] = best };
        });
    }
    chosen
}
