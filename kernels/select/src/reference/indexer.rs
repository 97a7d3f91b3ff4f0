//! Which tokens a row of sparse attention sees.

use rayon::prelude::*;
use spillway_ir::{Attention, Batch, Indexer, PAGE_TOKENS};

use super::attention::rotate;
use super::dense::{Rows, add, dot};
use super::runs;

/// The groups that compete in one of a row's choices, with their scores, best first.
pub type Ranking = Vec<(usize, f64)>;

/// Gives the rankings of each row. `keys` holds the indexer's key of each token of each page.
pub fn rank(
    op: &Attention,
    indexer: &Indexer,
    batch: &Batch,
    inputs: &[&[f32]],
    keys: &mut [f32],
) -> Vec<Vec<Ranking>> {
    let (dim, group, mut rankings) = (indexer.dim, if indexer.by_head { 1 } else { indexer.group }, Vec::new());
    for (sequence, inputs) in runs(batch, inputs) {
        let entry = |position: usize| {
            (sequence.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS) * dim
        };
        for (position, input) in (sequence.position..).zip(inputs) {
            keys[entry(position)..][..dim].copy_from_slice(&input[input.len() - dim..]);
        }
        let pool = |first: usize| {
            let mut mean = vec![0.0; dim];
            (first..first + group)
                .for_each(|position| add(&mut mean, 1.0 / group as f64, &keys[entry(position)..][..dim]));
            rotate(op, &mean, Some((&indexer.norm.key, indexer.norm.eps)), sequence.rope_axes(first))
        };
        let pooled: Rows = (0..(sequence.position + sequence.rows) / group).map(|index| pool(index * group)).collect();
        rankings.par_extend(inputs.par_iter().enumerate().map(|(row, input)| {
            let (position, heads) =
                (sequence.position + row, input[op.index_start()..].chunks(dim).take(indexer.heads));
            let queries: Rows = heads
                .map(|query| {
                    rotate(op, query, Some((&indexer.norm.query, indexer.norm.eps)), sequence.rope_axes(position))
                })
                .collect();
            let score = |key: &Vec<f32>| queries.iter().map(|query| dot(query, key).max(0.0)).sum::<f64>();
            let keys = &pooled[..indexer.rivals(position) * indexer.group / group];
            if !indexer.by_head {
                return vec![ranked(keys.iter().map(score))];
            }
            let best =
                |query: &[f32], keys: &[Vec<f32>]| keys.iter().map(|key| dot(query, key)).fold(f64::MIN, f64::max);
            queries.iter().map(|query| ranked(keys.chunks(indexer.group).map(|keys| best(query, keys)))).collect()
        }));
    }
    rankings
}

fn ranked(scores: impl Iterator<Item = f64>) -> Ranking {
    let mut ranking: Ranking = scores.enumerate().collect();
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranking
}

/// The positions that the token at `position` sees.
pub fn seen(indexer: &Indexer, ranking: &Ranking, position: usize) -> Vec<usize> {
    let best =
        ranking.iter().take(indexer.budget).flat_map(|(group, _)| group * indexer.group..(group + 1) * indexer.group);
    best.chain(ranking.len() * indexer.group..=position).collect()
}
