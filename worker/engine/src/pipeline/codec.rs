//! Batches and their sampled tokens, to and from their messages.

use spillway_ir::{
    Batch, ImageSpan, LogitAdjustment, LogitsProcessing, SampleRequest, SampledToken, Sampling, Sequence, Snapshot,
    Token, WindowTable,
};
use spillway_proto::{
    self as proto, Alternative, Step, StepImageSpan, StepLogitsProcessing, StepOutput, StepSampleRequest, StepSequence,
    StepSnapshot, StepWindowTable,
};

pub fn step(batch: &Batch, backed_pages: usize) -> Step {
    let token = |token: &Token| match *token {
        Token::Id(id) => i64::from(id),
        Token::Slot(token_slot) => -1 - i64::from(token_slot),
    };
    let window_table = |&WindowTable { window, first, ref pages }| StepWindowTable {
        window: window as u64,
        first: first as u32,
        pages: pages.clone(),
    };
    let image = |&ImageSpan { start, len, columns, merge }| {
        let [start, len, columns, merge] = [start, len, columns, merge].map(|value| value as u32);
        StepImageSpan { start, len, columns, merge }
    };
    let sequence =
        |&Sequence { rows, position, rope_offset, ref images, ref pages, ref window_tables, state_from, state_to }| {
            StepSequence {
                rows: rows as u32,
                position: position as u32,
                rope_offset,
                images: images.iter().map(image).collect(),
                pages: pages.clone(),
                window_tables: window_tables.iter().map(window_table).collect(),
                state_from,
                state_to,
            }
        };
    let sample_request = |&SampleRequest {
                              row,
                              sampling: Sampling { temperature, top_k, top_p, seed },
                              forced,
                              token_slot,
                              top_logprobs,
                          }| {
        StepSampleRequest {
            row: row as u32,
            temperature,
            top_k,
            top_p,
            seed,
            forced,
            token_slot,
            top_logprobs: top_logprobs as u32,
        }
    };
    let processing =
        |LogitsProcessing { sample_request, adjustments, allowed, min_p }: &LogitsProcessing| StepLogitsProcessing {
            sample_request: *sample_request as u32,
            ids: adjustments.iter().map(|adjustment| adjustment.id).collect(),
            penalties: adjustments.iter().map(|adjustment| adjustment.penalty).collect(),
            biases: adjustments.iter().map(|adjustment| adjustment.bias).collect(),
            allowed: allowed.clone().unwrap_or_default(),
            min_p: *min_p,
        };
    let snapshot =
        |&Snapshot { sequence, rows, slot }| StepSnapshot { sequence: sequence as u32, rows: rows as u32, slot };
    let Batch { drafting, tokens, sequences, sample_requests, logits_processing, snapshots, image_rows } = batch;
    Step {
        drafting: *drafting,
        tokens: tokens.iter().map(token).collect(),
        sequences: sequences.iter().map(sequence).collect(),
        sample_requests: sample_requests.iter().map(sample_request).collect(),
        logits_processing: logits_processing.iter().map(processing).collect(),
        snapshots: snapshots.iter().map(snapshot).collect(),
        backed_pages: backed_pages as u32,
        image_values: image_rows.iter().map(|part| part.len() as u64).collect(),
    }
}

/// Without `samples`, it has no sample requests. Its image rows travel apart. It is not checked: a back end does that.
pub fn batch(step: &Step, samples: bool) -> Batch {
    let token = |&token: &i64| match u32::try_from(token) {
        Ok(id) => Token::Id(id),
        Err(_) => Token::Slot(u32::try_from(!token).unwrap_or(u32::MAX)),
    };
    let window_table = |&StepWindowTable { window, first, ref pages }| WindowTable {
        window: window as usize,
        first: first as usize,
        pages: pages.clone(),
    };
    let image = |&StepImageSpan { start, len, columns, merge }| {
        let [start, len, columns, merge] = [start, len, columns, merge].map(|value| value as usize);
        ImageSpan { start, len, columns, merge }
    };
    let sequence = |&StepSequence {
                        rows,
                        position,
                        rope_offset,
                        ref images,
                        ref pages,
                        ref window_tables,
                        state_from,
                        state_to,
                    }| Sequence {
        rows: rows as usize,
        position: position as usize,
        rope_offset,
        images: images.iter().map(image).collect(),
        pages: pages.clone(),
        window_tables: window_tables.iter().map(window_table).collect(),
        state_from,
        state_to,
    };
    let sample_request =
        |&StepSampleRequest { row, temperature, top_k, top_p, seed, forced, token_slot, top_logprobs }| {
            let sampling = Sampling { temperature, top_k, top_p, seed };
            SampleRequest { row: row as usize, sampling, forced, token_slot, top_logprobs: top_logprobs as usize }
        };
    let processing =
        |StepLogitsProcessing { sample_request, ids, penalties, biases, allowed, min_p }: &StepLogitsProcessing| {
            LogitsProcessing {
                sample_request: *sample_request as usize,
                adjustments: ids
                    .iter()
                    .zip(penalties)
                    .zip(biases)
                    .map(|((&id, &penalty), &bias)| LogitAdjustment { id, penalty, bias })
                    .collect(),
                allowed: (!allowed.is_empty()).then(|| allowed.clone()),
                min_p: *min_p,
            }
        };
    let snapshot =
        |&StepSnapshot { sequence, rows, slot }| Snapshot { sequence: sequence as usize, rows: rows as usize, slot };
    Batch {
        drafting: step.drafting,
        tokens: step.tokens.iter().map(token).collect(),
        sequences: step.sequences.iter().map(sequence).collect(),
        sample_requests: step.sample_requests.iter().filter(|_| samples).map(sample_request).collect(),
        logits_processing: step.logits_processing.iter().filter(|_| samples).map(processing).collect(),
        snapshots: step.snapshots.iter().map(snapshot).collect(),
        image_rows: Vec::new(),
    }
}

pub fn output(sampled: Vec<SampledToken>) -> StepOutput {
    let token = |SampledToken { token, logprob, top }| {
        let top = top.into_iter().map(|(id, logprob)| Alternative { id, logprob }).collect();
        proto::Token { index: 0, id: token, logprob, top }
    };
    StepOutput { tokens: sampled.into_iter().map(token).collect() }
}

pub fn sampled(answers: StepOutput) -> Vec<SampledToken> {
    let sampled = |proto::Token { id, logprob, top, .. }| {
        let top = top.into_iter().map(|Alternative { id, logprob }| (id, logprob)).collect();
        SampledToken { token: id, logprob, top }
    };
    answers.tokens.into_iter().map(sampled).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_a_batch_comes_back() {
        let sampling = Sampling { temperature: 0.5, top_k: 9, top_p: 0.25, seed: u64::MAX };
        let adjustments = vec![LogitAdjustment { id: 14, penalty: 1.5, bias: -2.0 }];
        let whole = Batch {
            drafting: true,
            tokens: vec![Token::Id(0), Token::Id(u32::MAX), Token::Slot(0), Token::Slot(7)],
            sequences: vec![Sequence {
                rows: 4,
                position: 70,
                rope_offset: -3,
                images: vec![ImageSpan { start: 20, len: 21, columns: 22, merge: 23 }],
                pages: vec![5, 6],
                window_tables: vec![WindowTable { window: 3, first: 1, pages: vec![19] }],
                state_from: 1,
                state_to: 2,
            }],
            sample_requests: vec![SampleRequest {
                row: 3,
                sampling,
                forced: Some(0),
                token_slot: Some(11),
                top_logprobs: 12,
            }],
            logits_processing: vec![
                LogitsProcessing { sample_request: 13, adjustments, allowed: Some(vec![0, 15]), min_p: 0.125 },
                LogitsProcessing::default(),
            ],
            snapshots: vec![Snapshot { sequence: 16, rows: 17, slot: 18 }],
            image_rows: Vec::new(),
        };
        let sent = step(&whole, 0);
        assert_eq!(batch(&sent, true), whole);
        assert_eq!(batch(&sent, false), Batch { sample_requests: Vec::new(), logits_processing: Vec::new(), ..whole });
    }
}
