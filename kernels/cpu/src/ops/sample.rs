//! Logits for the picked rows, a bounded number at a time.

use std::slice::from_ref;

use spillway_backend::{Picked, Sample};

use super::Step;
use super::dense::{multiply, operands};
use super::draw::answer;
use crate::integer;
use crate::memory::{Grid, carve, whole_lines};
use crate::simd::vectorized;

/// Picks whose logits exist at once.
const CHUNK_PICKS: usize = 24;

pub fn scratch_len(op: &Sample, rows: usize, threads: usize) -> usize {
    let picks = rows.min(CHUNK_PICKS);
    let rounded = integer::scratch_len([op.head.format], picks, op.head.cols);
    whole_lines(picks * op.head.cols) + whole_lines(picks * op.head.rows) + rounded.max(threads * op.vocabulary)
}

pub fn sample(op: &Sample, step: Step<'_>, input: &[f32]) -> Vec<Picked> {
    let Step { pool, isa, batch, scratch } = step;
    let (width, ids) = (op.head.cols, op.head.rows);
    let positions: Vec<usize> = batch.positions().collect();
    let mut answers = vec![Picked { token: 0, logprob: f32::NAN, top: Vec::new() }; batch.picks.len()];
    for (chunk, (picks, answers)) in batch.picks.chunks(CHUNK_PICKS).zip(answers.chunks_mut(CHUNK_PICKS)).enumerate() {
        let mut scratch = &mut *scratch;
        let (rows, logits) = (carve(&mut scratch, picks.len() * width), carve(&mut scratch, picks.len() * ids));
        for (row, pick) in rows.chunks_mut(width).zip(picks) {
            row.copy_from_slice(&input[pick.row * width..][..width]);
        }
        let inputs = operands(pool, isa, from_ref(&op.head), rows, scratch);
        multiply(pool, isa, from_ref(&op.head), inputs, logits, |_, _, logits| crate::math::scale(logits, op.scale));
        let (answers, scratch) = (Grid::new(answers, 1), Grid::new(scratch, op.vocabulary));
        pool.run(picks.len(), |index, thread| {
            // SAFETY: each answer belongs to one item, and a thread runs one item at a time.
            let (out, scratch) = unsafe { (answers.row(index), scratch.row(thread)) };
            let (pick, logits) = (&picks[index], &logits[index * ids..][..ids]);
            let shaping = batch.shaping(chunk * CHUNK_PICKS + index);
            out[0] = vectorized!(isa, |_| answer(pick, shaping, positions[pick.row], logits, scratch));
        });
    }
    answers
}
