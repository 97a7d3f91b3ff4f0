//! The LM head and sampling, for a bounded number of rows at a time.

use std::slice::from_ref;

use spillway_ir::{Result, Sample, SampledToken};

use super::dense::{matmul_inputs, multiply};
use super::sampler::answer;
use super::{CpuOp, Data, Step};
use crate::integer;
use crate::math::{scale, soft_cap};
use crate::memory::{Grid, carve, whole_lines};
use crate::simd::vectorized;

/// Sample requests whose logits exist at once.
const CHUNK_REQUESTS: usize = 24;

impl CpuOp for Sample {
    fn scratch_len(&self, rows: usize, threads: usize) -> usize {
        let sample_requests = rows.min(CHUNK_REQUESTS);
        let rounded = integer::scratch_len([self.head.format], sample_requests, self.head.cols);
        whole_lines(sample_requests * self.head.cols)
            + whole_lines(sample_requests * self.head.rows)
            + rounded.max(threads * self.vocabulary)
    }

    fn run(&self, step: Step<'_>, mut data: Data<'_>) -> Result<()> {
        *data.answers = sample(self, step, data.rows.of(self.input));
        Ok(())
    }
}

fn sample(op: &Sample, step: Step<'_>, input: &[f32]) -> Vec<SampledToken> {
    let Step { pool, isa, batch, scratch } = step;
    let (width, ids) = (op.head.cols, op.head.rows);
    let positions: Vec<usize> = batch.positions().collect();
    let mut answers = vec![SampledToken { token: 0, logprob: f32::NAN, top: Vec::new() }; batch.sample_requests.len()];
    for (chunk, (sample_requests, answers)) in
        batch.sample_requests.chunks(CHUNK_REQUESTS).zip(answers.chunks_mut(CHUNK_REQUESTS)).enumerate()
    {
        let mut scratch = &mut *scratch;
        let (rows, logits) =
            (carve(&mut scratch, sample_requests.len() * width), carve(&mut scratch, sample_requests.len() * ids));
        for (row, sample_request) in rows.chunks_mut(width).zip(sample_requests) {
            row.copy_from_slice(&input[sample_request.row * width..][..width]);
        }
        let inputs = matmul_inputs(pool, isa, from_ref(&op.head), rows, scratch);
        multiply(pool, isa, from_ref(&op.head), inputs, logits, |_, _, logits| {
            scale(logits, op.scale);
            if let Some(cap) = op.softcap {
                vectorized!(isa, |_| logits.iter_mut().for_each(|logit| *logit = soft_cap(*logit, cap)));
            }
        });
        let (answers, scratch) = (Grid::new(answers, 1), Grid::new(scratch, op.vocabulary));
        pool.run(sample_requests.len(), |index, thread| {
            // SAFETY: each answer belongs to one item, and a thread runs one item at a time.
            let (out, scratch) = unsafe { (answers.row(index), scratch.row(thread)) };
            let (sample_request, logits) = (&sample_requests[index], &logits[index * ids..][..ids]);
            let processing = batch.processing(chunk * CHUNK_REQUESTS + index);
            out[0] = vectorized!(isa, |_| answer(
                sample_request,
                processing,
                positions[sample_request.row],
                logits,
                scratch
            ));
        });
    }
    answers
}
