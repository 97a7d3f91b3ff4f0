//! The reference sampler: from a row's logits to a sampled token.

use rayon::prelude::*;
use spillway_ir::{LogitsProcessing, Result, Sample, SampleRequest, SampledToken, Sampling, gumbel};

use super::dense::project;
use super::{Call, ReferenceOp, Rows};

pub struct Logits {
    /// One for each row of the head, padding included.
    pub values: Vec<f64>,
    /// The ids that are not padding, best first.
    pub ranked: Vec<u32>,
    /// `ln Σ exp(value)`; NaN if a value is not finite.
    pub log_total: f64,
}

impl Logits {
    pub fn of(op: &Sample, inputs: &[&[f32]]) -> Vec<Self> {
        let capped = |logit: f64| op.softcap.map_or(logit, |cap| cap as f64 * (logit / cap as f64).tanh());
        let scale = |row: Vec<f32>| row.iter().map(|&product| capped(op.scale as f64 * product as f64)).collect();
        project(&op.head, inputs).into_par_iter().map(|row| Self::new(scale(row), op.vocabulary)).collect()
    }

    pub fn new(values: Vec<f64>, vocabulary: usize) -> Self {
        let mut ranked: Vec<u32> = (0..vocabulary as u32).collect();
        // Adding zero makes −0 equal to 0.
        ranked.sort_by(|&a, &b| (values[b as usize] + 0.0).total_cmp(&(values[a as usize] + 0.0)));
        let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_total = largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln();
        let finite = values.iter().all(|value| value.is_finite());
        Self { values, ranked, log_total: if finite { log_total } else { f64::NAN } }
    }

    pub fn value(&self, id: u32) -> f64 {
        self.values[id as usize]
    }

    pub fn logprob(&self, id: u32) -> f64 {
        self.value(id) - self.log_total
    }

    /// The logits that the sampler sees: adjusted, and with only the allowed ids ranked.
    pub fn processed(&self, processing: &LogitsProcessing) -> Self {
        let mut values = self.values.clone();
        processing.adjustments.iter().for_each(|adjustment| {
            values[adjustment.id as usize] = adjustment.apply(self.value(adjustment.id) as f32) as f64
        });
        let mut processed = Self::new(values, self.ranked.len());
        processed.ranked.retain(|&id| processing.allows(id));
        processed
    }

    /// The ids that the filters keep, best first.
    pub fn kept(&self, sampling: &Sampling, min_p: f32) -> &[u32] {
        let down_to = |id: u32| self.ranked.partition_point(|&other| self.value(other) >= self.value(id)).max(1);
        if sampling.temperature == 0.0 {
            return &self.ranked[..down_to(self.ranked[0])];
        }
        let last = (sampling.top_k as usize).checked_sub(1).and_then(|index| self.ranked.get(index));
        let ids = &self.ranked[..last.map_or(self.ranked.len(), |&id| down_to(id))];
        let weight = |id: u32| ((self.value(id) - self.value(ids[0])) / sampling.temperature as f64).exp();
        let share = sampling.top_p as f64 * ids.iter().map(|&id| weight(id)).sum::<f64>();
        let mut held = 0.0;
        let last = ids.iter().find(|&&id| {
            held += weight(id);
            held >= share
        });
        let ids = last.map_or(ids, |&id| &ids[..down_to(id)]);
        &ids[..ids.partition_point(|&id| weight(id) >= min_p as f64).max(1)]
    }

    /// What the sampler maximizes, in units of logits.
    pub fn score(&self, id: u32, sampling: &Sampling, position: usize) -> f64 {
        self.value(id) + sampling.temperature as f64 * gumbel(sampling.seed, position, id) as f64
    }

    pub fn answer(
        &self,
        sample_request: &SampleRequest,
        processing: Option<&LogitsProcessing>,
        position: usize,
    ) -> SampledToken {
        let token = sample_request.forced.unwrap_or_else(|| {
            let processed = processing.map(|processing| self.processed(processing));
            let (seen, min_p) =
                (processed.as_ref().unwrap_or(self), processing.map_or(0.0, |processing| processing.min_p));
            let scored = seen
                .kept(&sample_request.sampling, min_p)
                .iter()
                .map(|&id| (seen.score(id, &sample_request.sampling, position), id));
            scored.max_by(|a, b| (a.0 + 0.0).total_cmp(&(b.0 + 0.0)).then(b.1.cmp(&a.1))).map_or(0, |(_, id)| id)
        });
        let top =
            self.ranked.iter().take(sample_request.top_logprobs).map(|&id| (id, self.logprob(id) as f32)).collect();
        SampledToken { token, logprob: self.logprob(token) as f32, top }
    }
}

impl ReferenceOp for Sample {
    fn reference(&self, call: Call<'_>) -> Result<Vec<Rows>> {
        let (batch, rows) = (call.batch, call.rows(self.input));
        let positions = Vec::from_iter(batch.positions());
        let inputs = Vec::from_iter(batch.sample_requests.iter().map(|request| rows[request.row]));
        for (index, (request, logits)) in batch.sample_requests.iter().zip(Logits::of(self, &inputs)).enumerate() {
            call.answers.push(logits.answer(request, batch.processing(index), positions[request.row]));
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logits(probabilities: &[f64]) -> Logits {
        Logits::new(probabilities.iter().map(|p| p.ln()).collect(), probabilities.len())
    }

    #[test]
    fn filters_follow_their_definition() {
        let logits = logits(&[0.1, 0.4, 0.2, 0.2, 0.1]);
        let kept = |top_k, top_p| logits.kept(&Sampling { temperature: 1.0, top_k, top_p, seed: 0 }, 0.0).to_vec();
        assert_eq!(kept(0, 1.0), [1, 2, 3, 0, 4]);
        assert_eq!(kept(2, 1.0), [1, 2, 3], "a tie with the k-th stays");
        assert_eq!(kept(0, 0.0), [1]);
        assert_eq!(kept(0, 0.45), [1, 2, 3]);
        assert_eq!(kept(3, 0.45), [1], "top-p is a share of what top-k kept");
        let likely = |temperature| logits.kept(&Sampling { temperature, ..Sampling::GREEDY }, 0.4).len();
        assert_eq!([likely(0.5), likely(1.0), likely(2.0)], [1, 3, 5], "min-p comes after temperature");
    }

    #[test]
    fn samples_follow_the_tempered_distribution() {
        let logits = logits(&[0.64, 0.04, 0.16, 0.16]);
        let sampling = Sampling { temperature: 2.0, seed: 5, ..Sampling::GREEDY };
        let sample_request = SampleRequest { row: 0, sampling, forced: None, token_slot: None, top_logprobs: 0 };
        let mut counts = [0.0; 4];
        (0..18_000).for_each(|position| counts[logits.answer(&sample_request, None, position).token as usize] += 1.0);
        for (count, expected) in counts.into_iter().zip([8000.0, 2000.0, 4000.0, 4000.0_f64]) {
            assert!((count - expected).abs() < 4.0 * expected.sqrt(), "{counts:?}");
        }
    }
}
