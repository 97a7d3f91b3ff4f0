//! The sampler: from one row of logits to a token, in time linear in the vocabulary.

use spillway_ir::{LogitsProcessing, SampleRequest, SampledToken, Sampling, gumbel};

use crate::math::{exp, max_of, sum_of};

/// More than [`gumbel`] ever returns, which is `ln 2³³`.
const MAX_GUMBEL: f32 = 23.0;
/// Logits that are passed over together when none is large enough.
const RUN: usize = 32;
/// Logits that share a bound on the noise that they need to be sampled.
const GUMBEL_RUN: usize = 256;

/// Answers a sample request. `scratch` has one value for each id that may be sampled.
#[inline(always)]
pub fn answer(
    sample_request: &SampleRequest,
    processing: Option<&LogitsProcessing>,
    position: usize,
    logits: &[f32],
    scratch: &mut [f32],
) -> SampledToken {
    if max_of(logits, |logit| if logit.is_finite() { 0.0 } else { 1.0 }) > 0.0 {
        return SampledToken { token: sample_request.forced.unwrap_or(0), logprob: f32::NAN, top: Vec::new() };
    }
    let largest = max_of(logits, |logit| logit);
    let log_total = mass(logits, largest, 1.0).ln() as f32;
    let logprob = |id: u32| logits[id as usize] - largest - log_total;

    let unpadded = &logits[..scratch.len()];
    let token = match sample_request.forced {
        Some(token) => token,
        None => {
            let processed = processing.map(|processing| apply_logits_processors(processing, unpadded));
            let min_p = processing.map_or(0.0, |processing| processing.min_p);
            sample_token(&sample_request.sampling, min_p, position, processed.as_deref().unwrap_or(unpadded), scratch)
        }
    };
    let mut top = Vec::new();
    if sample_request.top_logprobs > 0 {
        let floor = kth_largest(unpadded, sample_request.top_logprobs, scratch);
        for_at_least(unpadded, floor, |id, logit| {
            let place = top.partition_point(|&(_, other)| other >= logit);
            top.insert(place, (id, logit));
            top.truncate(sample_request.top_logprobs);
        });
        top.iter_mut().for_each(|(id, value)| *value = logprob(*id));
    }
    SampledToken { token, logprob: logprob(token), top }
}

/// An id that is not allowed falls below every floor.
fn apply_logits_processors(processing: &LogitsProcessing, logits: &[f32]) -> Vec<f32> {
    let mut processed = logits.to_vec();
    processing
        .adjustments
        .iter()
        .for_each(|adjustment| processed[adjustment.id as usize] = adjustment.apply(logits[adjustment.id as usize]));
    for (run, word) in processed.chunks_mut(32).zip(processing.allowed.iter().flatten()) {
        for (bit, logit) in run.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
    processed
}

#[inline(always)]
fn sample_token(sampling: &Sampling, min_p: f32, position: usize, logits: &[f32], scratch: &mut [f32]) -> u32 {
    let Sampling { temperature, top_k, top_p, seed } = *sampling;
    let largest = max_of(logits, |logit| logit);
    let mut greedy = u32::MAX;
    for_at_least(logits, largest, |id, _| greedy = greedy.min(id));
    if temperature <= 0.0 {
        return greedy;
    }
    let mut floor = if top_k == 0 { f32::MIN } else { kth_largest(logits, top_k as usize, scratch) };
    if top_p < 1.0 {
        let kept = gather(logits, floor, scratch);
        floor = nucleus_floor(kept, largest, temperature, top_p);
    }
    floor = floor.max(largest + temperature * min_p.ln());
    let score = |id, logit: f32| logit / temperature + gumbel(seed, position, id);
    let mut best = (score(greedy, largest), greedy);
    let noise = Uniforms::new(seed, position);
    for (index, run) in logits.chunks(GUMBEL_RUN).enumerate() {
        let top = max_of(run, |logit| logit);
        if top < floor || top / temperature + MAX_GUMBEL < best.0 {
            continue;
        }
        // Noise is at most −ln u, so only a small u can lift a logit to the best score. The slack covers rounding.
        let slack = 0.01 + 4.0 * f32::EPSILON * best.0.abs();
        let limit = (exp(top / temperature - best.0 + slack).min(1.0) * u32::MAX as f32) as u32;
        for (id, &logit) in ((index * GUMBEL_RUN) as u32..).zip(run) {
            if noise.bits(id) <= limit && logit >= floor {
                let score = score(id, logit);
                if score > best.0 || score == best.0 && id < best.1 {
                    best = (score, id);
                }
            }
        }
    }
    best.1
}

/// The uniform u behind [`gumbel`], times 2³², without the logarithms that make that function slow.
struct Uniforms(u64);

impl Uniforms {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

    #[inline(always)]
    fn new(seed: u64, position: usize) -> Self {
        Self(Self::mix(seed).wrapping_add(((position as u64) << 32 | 1).wrapping_mul(Self::STEP)))
    }

    #[inline(always)]
    fn mix(mut x: u64) -> u64 {
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    #[inline(always)]
    fn bits(&self, id: u32) -> u32 {
        (Self::mix(self.0.wrapping_add(u64::from(id).wrapping_mul(Self::STEP))) >> 32) as u32
    }
}

/// The sum of `exp((logit − largest) / temperature)`.
#[inline(always)]
fn mass(logits: &[f32], largest: f32, temperature: f32) -> f64 {
    let mut total = 0.0;
    for logits in logits.chunks(512) {
        total += f64::from(sum_of(
            logits,
            #[inline(always)]
            |logit| exp((logit - largest) / temperature),
        ));
    }
    total
}

#[inline(always)]
fn any_at_least(logits: &[f32], floor: f32) -> bool {
    logits.iter().fold(false, |any, &logit| any | (logit >= floor))
}

/// Visits the ids whose logit reaches `floor`, in order.
#[inline(always)]
fn for_at_least(logits: &[f32], floor: f32, mut visit: impl FnMut(u32, f32)) {
    for (index, run) in logits.chunks(RUN).enumerate() {
        if any_at_least(run, floor) {
            let ids = ((index * RUN) as u32..).zip(run);
            ids.filter(|&(_, &logit)| logit >= floor).for_each(|(id, &logit)| visit(id, logit));
        }
    }
}

/// Copies the logits that reach `floor` to the front of `scratch`.
#[inline(always)]
fn gather<'a>(logits: &[f32], floor: f32, scratch: &'a mut [f32]) -> &'a mut [f32] {
    let mut len = 0;
    for_at_least(logits, floor, |_, logit| {
        scratch[len] = logit;
        len += 1;
    });
    &mut scratch[..len]
}

/// Moves the `rank` largest values to the front, and returns the one that follows them.
fn partition(values: &mut [f32], rank: usize) -> f32 {
    *values.select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1
}

/// The k-th largest logit, or less than any if there are no more than k.
#[inline(always)]
fn kth_largest(logits: &[f32], k: usize, scratch: &mut [f32]) -> f32 {
    if k >= logits.len() {
        return f32::MIN;
    }
    let (mut floor, mut len) = (f32::NEG_INFINITY, 0);
    for run in logits.chunks(RUN) {
        if any_at_least(run, floor) {
            scratch[len..][..run.len()].copy_from_slice(run);
            len += run.len();
            if len >= 4 * k + 8 * RUN {
                (floor, len) = (partition(&mut scratch[..len], k - 1).next_up(), k);
            }
        }
    }
    partition(&mut scratch[..len], k - 1).max(f32::MIN)
}

/// The smallest logit that top-p keeps, found by halving the candidates, which are reordered.
#[inline(always)]
fn nucleus_floor(mut candidates: &mut [f32], largest: f32, temperature: f32, top_p: f32) -> f32 {
    let limit = f64::from(top_p) * mass(candidates, largest, temperature);
    let (mut floor, mut above) = (largest, 0.0);
    while !candidates.is_empty() {
        let middle = candidates.len() / 2;
        let pivot = partition(candidates, middle);
        let (larger, rest) = candidates.split_at_mut(middle);
        let before = above + mass(larger, largest, temperature);
        if before < limit {
            (floor, above) = (pivot, before + mass(&[pivot], largest, temperature));
            candidates = &mut rest[1..];
        } else {
            candidates = larger;
        }
    }
    floor
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Noise;

    /// The IR's definition, at any cost.
    fn sample_slowly(Sampling { temperature, top_k, top_p, seed }: Sampling, position: usize, logits: &[f32]) -> u32 {
        let mut sorted = logits.to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let kth = sorted[if top_k == 0 { usize::MAX } else { top_k as usize }.min(logits.len()) - 1];
        let weight = |&logit: &f32| f64::from((logit - sorted[0]) / temperature).exp();
        let total: f64 = sorted.iter().filter(|&&logit| logit >= kth).map(weight).sum();
        let above = |logit: f32| sorted.iter().take_while(|&&other| other > logit).map(weight).sum::<f64>();
        let kept = |logit| logit == sorted[0] || logit >= kth && above(logit) < f64::from(top_p) * total;
        let ids = (0..).zip(logits).filter(|&(_, &logit)| kept(logit));
        let scores = ids.map(|(id, logit)| (id, logit / temperature + gumbel(seed, position, id)));
        scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).unwrap().0
    }

    #[test]
    fn samples_and_lists_follow_the_definition_with_ties() {
        let mut noise = Noise::default();
        for seed in 0..720 {
            let case = seed as usize;
            let (vocabulary, levels) = ([1, 37, 700][case % 3], [3.0, 1e4][case / 3 % 2]);
            let logits: Vec<f32> =
                noise.values(vocabulary + 2).iter().map(|x| (x * levels).round() * 6.0 / levels).collect();
            let (top_k, top_p) = ([0, 1, 20, 5000][case / 6 % 4], [0.0, 0.31, 0.93, 1.0][case / 24 % 4]);
            let sampling = Sampling { temperature: [0.4, 1.0, 9.0][case / 96 % 3], top_k, top_p, seed };
            let sample_request = SampleRequest { row: 0, sampling, forced: None, token_slot: None, top_logprobs: 5 };
            let found = answer(&sample_request, None, case, &logits, &mut vec![0.0; vocabulary]);
            assert_eq!(found.token, sample_slowly(sampling, case, &logits[..vocabulary]), "{sampling:?}");

            let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            let mut ids: Vec<u32> = (0..vocabulary as u32).collect();
            ids.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
            assert_eq!(found.top.iter().map(|entry| entry.0).collect::<Vec<_>>(), ids[..vocabulary.min(5)]);
            for (id, logprob) in found.top.into_iter().chain([(found.token, found.logprob)]) {
                assert!((logits[id as usize] - log_total - logprob).abs() < 1e-5);
            }
        }
    }

    #[test]
    fn skipping_ids_by_their_uniform_changes_no_sample() {
        let mut noise = Noise::default();
        for seed in 0..120 {
            let (case, position) = (seed as usize, seed as usize * 7919);
            let (spread, offset) = ([0.1, 3.0, 15.0][case % 3], [0.0, -3e6][case / 3 % 2]);
            let logits: Vec<f32> = noise.values(20_000).iter().map(|x| x * spread + offset).collect();
            let temperature = [1.0, 0.01, 30.0, 1e-38][case / 6 % 4];
            let scores = (0..).zip(&logits).map(|(id, logit)| (id, logit / temperature + gumbel(seed, position, id)));
            let wanted = scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).unwrap().0;
            let sampling = Sampling { temperature, top_k: 0, top_p: 1.0, seed };
            assert_eq!(
                sample_token(&sampling, 0.0, position, &logits, &mut vec![0.0; logits.len()]),
                wanted,
                "{sampling:?}"
            );
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_spoils_the_answer() {
        let sample_request =
            SampleRequest { row: 0, sampling: Sampling::GREEDY, forced: None, token_slot: None, top_logprobs: 1 };
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let found = answer(&sample_request, None, 0, &[1.0, 2.0, bad], &mut [0.0; 2]);
            assert!(found.logprob.is_nan() && found.token < 2);
        }
    }
}
