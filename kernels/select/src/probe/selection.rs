//! Inputs for the ops that choose tokens and that attend to them, for which plain noise will not do.

use spillway_ir::{Batch, Noise, Op, Program, TokenIndexer};

use crate::reference::{Matches, index_matches, ranked_tokens};

/// The lead of the last token kept over the first left out, in units of a score's usual size. Rounding queries and keys
/// to bf16 moves it by a fifth of this.
const CLEAR_LEAD: f64 = 0.018;
const MAX_DRAWS: usize = 4000;

/// `inputs` are those of a lone op, in the order of its operands. `index_keys` is room for an indexer's keys.
pub fn prepare(program: &Program, batch: &Batch, inputs: &mut [Vec<f32>], index_keys: &mut [f32], noise: &mut Noise) {
    match (&program.ops[..], inputs) {
        ([Op::LatentAttention(op)], [_, _, _, selection]) => {
            for (row, position) in selection.chunks_mut(op.budget).zip(batch.positions()) {
                let mut chosen = noise.shuffled(op.budget.max(position + 1));
                chosen[..op.budget].sort_unstable();
                row.iter_mut().zip(chosen).for_each(|(out, position)| *out = position as f32);
            }
        }
        ([Op::TokenIndexer(op)], [queries, keys]) => {
            let (width, seed) = (op.dim() + op.heads, noise.seed());
            let rows = [Vec::from_iter(queries.chunks(op.heads * op.dim())), Vec::from_iter(keys.chunks(width))];
            let weights = index_matches(op, batch, [&rows[0], &rows[1]], index_keys, |row, matches| {
                decisive_weights(op, &matches, &mut Noise::new(seed.wrapping_add(row as u64)))
            });
            keys.chunks_mut(width).zip(weights).for_each(|(row, weights)| row[op.dim()..].copy_from_slice(&weights));
        }
        _ => {}
    }
}

/// Draws the heads' weights until no rounding could change which tokens win. Failing that, they are zeros: all tokens
/// then tie exactly.
fn decisive_weights(op: &TokenIndexer, matches: &Matches, noise: &mut Noise) -> Vec<f32> {
    let squares: f64 = matches.iter().flatten().map(|found| found * found).sum();
    let usual = (squares / (matches.len() * op.heads) as f64).sqrt();
    let is_decisive = |weights: &Vec<f32>| {
        let length = weights.iter().map(|&weight| f64::from(weight * weight)).sum::<f64>().sqrt();
        match ranked_tokens(matches, weights).get(op.budget - 1..=op.budget) {
            Some([(_, kept), (_, dropped)]) => kept - dropped > CLEAR_LEAD * length * usual,
            _ => true,
        }
    };
    // One row in 16 checks who wins a tie.
    let draws = if noise.below(16) == 0 { 0 } else { MAX_DRAWS };
    (0..draws)
        .map(|_| noise.vector(op.heads, 0.0, 1.0).to_vec())
        .find(is_decisive)
        .unwrap_or_else(|| vec![0.0; op.heads])
}
