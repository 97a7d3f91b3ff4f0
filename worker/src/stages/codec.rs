//! Batches and their answers, to and from their messages.

use spillway_backend::{Batch, Nudge, Pick, Picked, Sampling, Sequence, Shaping, Snapshot, Token};
use spillway_proto::{self as proto, Alternative, Answers, Step, StepPick, StepSequence, StepShaping, StepSnapshot};

pub fn step(batch: &Batch, backed_pages: usize) -> Step {
    let token = |token: &Token| match *token {
        Token::Id(id) => i64::from(id),
        Token::Lane(lane) => -1 - i64::from(lane),
    };
    let sequence = |&Sequence { rows, position, ref pages, state_from, state_to }| StepSequence {
        rows: rows as u32,
        position: position as u32,
        pages: pages.clone(),
        state_from,
        state_to,
    };
    let pick = |&Pick { row, sampling: Sampling { temperature, top_k, top_p, seed }, forced, lane, top_logprobs }| {
        StepPick { row: row as u32, temperature, top_k, top_p, seed, forced, lane, top_logprobs: top_logprobs as u32 }
    };
    let shaping = |Shaping { pick, nudges, allowed, min_p }: &Shaping| StepShaping {
        pick: *pick as u32,
        ids: nudges.iter().map(|nudge| nudge.id).collect(),
        penalties: nudges.iter().map(|nudge| nudge.penalty).collect(),
        biases: nudges.iter().map(|nudge| nudge.bias).collect(),
        allowed: allowed.clone().unwrap_or_default(),
        min_p: *min_p,
    };
    let snapshot =
        |&Snapshot { sequence, rows, slot }| StepSnapshot { sequence: sequence as u32, rows: rows as u32, slot };
    let Batch { drafting, tokens, sequences, picks, shapings, snapshots } = batch;
    Step {
        drafting: *drafting,
        tokens: tokens.iter().map(token).collect(),
        sequences: sequences.iter().map(sequence).collect(),
        picks: picks.iter().map(pick).collect(),
        shapings: shapings.iter().map(shaping).collect(),
        snapshots: snapshots.iter().map(snapshot).collect(),
        backed_pages: backed_pages as u32,
    }
}

/// Without `draws`, it has no picks. It is not checked: a back end does that.
pub fn batch(step: &Step, draws: bool) -> Batch {
    let token = |&token: &i64| match u32::try_from(token) {
        Ok(id) => Token::Id(id),
        Err(_) => Token::Lane(u32::try_from(!token).unwrap_or(u32::MAX)),
    };
    let sequence = |&StepSequence { rows, position, ref pages, state_from, state_to }| Sequence {
        rows: rows as usize,
        position: position as usize,
        pages: pages.clone(),
        state_from,
        state_to,
    };
    let pick = |&StepPick { row, temperature, top_k, top_p, seed, forced, lane, top_logprobs }| {
        let sampling = Sampling { temperature, top_k, top_p, seed };
        Pick { row: row as usize, sampling, forced, lane, top_logprobs: top_logprobs as usize }
    };
    let shaping = |StepShaping { pick, ids, penalties, biases, allowed, min_p }: &StepShaping| Shaping {
        pick: *pick as usize,
        nudges: ids
            .iter()
            .zip(penalties)
            .zip(biases)
            .map(|((&id, &penalty), &bias)| Nudge { id, penalty, bias })
            .collect(),
        allowed: (!allowed.is_empty()).then(|| allowed.clone()),
        min_p: *min_p,
    };
    let snapshot =
        |&StepSnapshot { sequence, rows, slot }| Snapshot { sequence: sequence as usize, rows: rows as usize, slot };
    Batch {
        drafting: step.drafting,
        tokens: step.tokens.iter().map(token).collect(),
        sequences: step.sequences.iter().map(sequence).collect(),
        picks: step.picks.iter().filter(|_| draws).map(pick).collect(),
        shapings: step.shapings.iter().filter(|_| draws).map(shaping).collect(),
        snapshots: step.snapshots.iter().map(snapshot).collect(),
    }
}

pub fn answers(picked: Vec<Picked>) -> Answers {
    let token = |Picked { token, logprob, top }| {
        let top = top.into_iter().map(|(id, logprob)| Alternative { id, logprob }).collect();
        proto::Token { index: 0, id: token, logprob, top }
    };
    Answers { tokens: picked.into_iter().map(token).collect() }
}

pub fn picked(answers: Answers) -> Vec<Picked> {
    let picked = |proto::Token { id, logprob, top, .. }| {
        let top = top.into_iter().map(|Alternative { id, logprob }| (id, logprob)).collect();
        Picked { token: id, logprob, top }
    };
    answers.tokens.into_iter().map(picked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_a_batch_comes_back() {
        let sampling = Sampling { temperature: 0.5, top_k: 9, top_p: 0.25, seed: u64::MAX };
        let nudges = vec![Nudge { id: 14, penalty: 1.5, bias: -2.0 }];
        let whole = Batch {
            drafting: true,
            tokens: vec![Token::Id(0), Token::Id(u32::MAX), Token::Lane(0), Token::Lane(7)],
            sequences: vec![Sequence { rows: 4, position: 70, pages: vec![5, 6], state_from: 1, state_to: 2 }],
            picks: vec![Pick { row: 3, sampling, forced: Some(0), lane: Some(11), top_logprobs: 12 }],
            shapings: vec![Shaping { pick: 13, nudges, allowed: Some(vec![0, 15]), min_p: 0.125 }, Shaping::default()],
            snapshots: vec![Snapshot { sequence: 16, rows: 17, slot: 18 }],
        };
        let sent = step(&whole, 0);
        assert_eq!(batch(&sent, true), whole);
        assert_eq!(batch(&sent, false), Batch { picks: Vec::new(), shapings: Vec::new(), ..whole });
    }
}
