//! MLA, its per-head matmuls, and the token indexer that makes it sparse.

use rayon::prelude::*;
use spillway_ir::{Batch, HeadLinear, LatentAttention, PairedRope, Result, Sequence, TokenIndexer};

use super::dense::{Rows, dot, rms_norm, softmax};
use super::{Call, ReferenceOp};

/// Where a token's entry of this width lies in a cache.
fn entry(sequence: &Sequence, position: usize, width: usize) -> std::ops::Range<usize> {
    let token = sequence.cache_slot(position);
    token * width..(token + 1) * width
}

/// A head with its first dimensions turned.
fn rotate(paired: &PairedRope, head: &[f32], position: usize) -> Vec<f32> {
    let mut head = head.to_vec();
    for (index, frequency) in paired.rope.frequencies.iter().enumerate() {
        let (sin, cos) = ((position as f32 * frequency) as f64).sin_cos();
        let [first, second] = paired.pair(index);
        let [a, b] = [first, second].map(|dim| paired.rope.scale as f64 * head[dim] as f64);
        (head[first], head[second]) = ((a * cos - b * sin) as f32, (b * cos + a * sin) as f32);
    }
    head
}

impl ReferenceOp for HeadLinear {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (view, cols) = (self.weights.view(), self.weights.cols);
        let mut weights = vec![0.0; self.weights.rows * cols];
        weights.chunks_mut(cols).enumerate().for_each(|(row, out)| view.decode_row(row, out));
        let multiply = |input: &&[f32]| {
            let head = |row: usize| &input[row / self.head_rows() * self.stride..][..cols];
            weights.chunks(cols).enumerate().map(|(row, weights)| dot(weights, head(row)) as f32).collect()
        };
        Ok(vec![call.rows(self.input).par_iter().map(multiply).collect()])
    }
}

impl ReferenceOp for LatentAttention {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (rank, width, owners) = (self.rank(), self.entry_width(), call.batch.owners());
        let [absorbed, queries, latents] = [self.absorbed, self.queries, self.latents].map(|buf| call.rows(buf));
        let (selections, cache) = (self.selection.map(|buf| call.rows(buf)), call.kept);
        for (&(sequence, position), input) in owners.iter().zip(latents) {
            let key = rotate(&self.rope, &input[rank..], sequence.rope_position(position));
            let latent = rms_norm(&input[..rank], &self.norm, self.eps);
            cache[entry(sequence, position, width)].copy_from_slice(&[latent, key].concat());
        }
        let attend = |(row, &(sequence, position)): (usize, &(&Sequence, usize))| {
            let seen = self.seen(position, selections.as_ref().map(|rows| rows[row]));
            let entries = Vec::from_iter(seen.iter().map(|&past| &cache[entry(sequence, past, width)]));
            let head = |(absorbed, query): (&[f32], &[f32])| {
                let rotary = &query[self.query_dim - self.rope.dims()..];
                let query = [absorbed, &rotate(&self.rope, rotary, sequence.rope_position(position))].concat();
                let scores = Vec::from_iter(entries.iter().map(|entry| self.scale as f64 * dot(&query, entry)));
                let mut result = vec![0.0; rank];
                for (entry, weight) in entries.iter().zip(softmax(&scores)) {
                    result.iter_mut().zip(*entry).for_each(|(result, &value)| *result += weight * value as f64);
                }
                result.into_iter().map(|value| value as f32)
            };
            absorbed[row].chunks(rank).zip(queries[row].chunks(self.query_dim)).flat_map(head).collect()
        };
        Ok(vec![owners.par_iter().enumerate().map(attend).collect()])
    }
}

/// For each token that a row may choose, `max(query · key, 0)` of each head.
pub type Matches = Vec<Vec<f64>>;

/// Stores the rows' keys in `cache`, and calls `then` with each row's index and matches. A row that keeps every token
/// has no matches.
pub fn index_matches<T: Send>(
    op: &TokenIndexer,
    batch: &Batch,
    [queries, keys]: [&[&[f32]]; 2],
    cache: &mut [f32],
    then: impl Fn(usize, Matches) -> T + Sync,
) -> Vec<T> {
    let (dim, owners) = (op.dim(), batch.owners());
    for (&(sequence, position), input) in owners.iter().zip(keys) {
        let mean = input[..dim].iter().map(|&value| value as f64).sum::<f64>() / dim as f64;
        let centred = Vec::from_iter(input[..dim].iter().map(|&value| (value as f64 - mean) as f32));
        let key = Vec::from_iter(rms_norm(&centred, &op.weight, op.eps).iter().zip(&*op.bias).map(|(a, b)| a + b));
        cache[entry(sequence, position, dim)].copy_from_slice(&rotate(
            &op.rope,
            &key,
            sequence.rope_position(position),
        ));
    }
    let matches = |(row, &(sequence, position)): (usize, &(&Sequence, usize))| {
        let turned = queries[row].chunks(dim).map(|query| rotate(&op.rope, query, sequence.rope_position(position)));
        let turned: Rows = turned.collect();
        let of = |past| turned.iter().map(|query| dot(query, &cache[entry(sequence, past, dim)]).max(0.0)).collect();
        then(row, (0..=position).filter(|_| position >= op.budget).map(of).collect())
    };
    owners.par_iter().enumerate().map(matches).collect()
}

/// The tokens with their scores under these weights of the heads, best first.
pub fn ranked_tokens(matches: &Matches, weights: &[f32]) -> Vec<(usize, f64)> {
    let score = |heads: &Vec<f64>| heads.iter().zip(weights).map(|(found, &weight)| found * weight as f64).sum::<f64>();
    // Adding 0 leaves no negative zero, which would lose a tie.
    let mut ranking = Vec::from_iter(matches.iter().map(|heads| score(heads) + 0.0).enumerate());
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranking
}

impl ReferenceOp for TokenIndexer {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (queries, keys) = (call.rows(self.queries), call.rows(self.keys));
        Ok(vec![index_matches(self, call.batch, [&queries, &keys], call.kept, |row, matches| {
            let ranking = ranked_tokens(&matches, &keys[row][self.dim()..]);
            let mut chosen = Vec::from_iter((0..self.budget).map(|rank| ranking.get(rank).map_or(rank, |it| it.0)));
            chosen.sort_unstable();
            chosen.into_iter().map(|position| position as f32).collect()
        })])
    }
}
