//! Whether a kernel's numbers are the reference's.

use spillway_ir::{LogitsProcessing, Program, SampleRequest, SampledToken, Sampling};

use crate::reference::Logits;

/// The relative error that a row may have.
pub fn tolerance(program: &Program) -> f64 {
    if program.is_whole() { 2.5e-2 } else { program.ops.iter().map(|op| op.tolerance()).fold(0.0, f64::max) }
}

/// The error of a row, relative to what the op contributed on top of `base`. NaN if a value is not finite.
pub fn row_error(found: &[f32], wanted: &[f32], base: Option<&[f32]>) -> f64 {
    let length = |squares: f64| (squares / wanted.len() as f64).sqrt();
    let (mut error, mut contribution, mut whole) = (0.0, 0.0, 0.0);
    for (index, (&found, &wanted)) in found.iter().zip(wanted).enumerate() {
        let (miss, part) = (found as f64 - wanted as f64, wanted as f64 - base.map_or(0.0, |base| base[index] as f64));
        error += miss * miss;
        contribution += part * part;
        whole += wanted as f64 * wanted as f64;
    }
    if !error.is_finite() {
        return f64::NAN;
    }
    // A contribution far smaller than the sum it joins is lost to f32 rounding.
    let size = length(contribution) + 1e-3 * length(whole) + f64::MIN_POSITIVE;
    // One wrong value hardly shows in the length of a wide row, so each is also held to 16 times the tolerance.
    let single = |(&found, &wanted): (&f32, &f32)| (found - wanted).abs() as f64 / (size + wanted.abs() as f64) / 16.0;
    found.iter().zip(wanted).map(single).fold(length(error) / size, f64::max)
}

/// The largest error among an answer's log-probabilities, relative to the logits' size, or what is wrong with its ids.
pub fn sample_error(
    found: &SampledToken,
    logits: &Logits,
    (sample_request, processing): (&SampleRequest, Option<&LogitsProcessing>),
    position: usize,
    tolerance: f64,
) -> Result<f64, String> {
    let wanted = logits.answer(sample_request, processing, position);
    // One logit may be off by several times what a row of them is.
    let size = 3.0 * (logits.values.iter().map(|value| value * value).sum::<f64>() / logits.values.len() as f64).sqrt();
    let slack = size * tolerance;
    let is_unpadded = |id: u32| (id as usize) < logits.ranked.len();

    let could_win = |logits, min_p| could_win(found.token, logits, &sample_request.sampling, min_p, position, slack);
    let processed = processing.map(|processing| (processing, logits.processed(processing)));
    let near_tie = || match &processed {
        _ if !is_unpadded(found.token) => false,
        Some((processing, processed)) => processing.allows(found.token) && could_win(processed, processing.min_p),
        None => could_win(logits, 0.0),
    };
    if found.token != wanted.token && (sample_request.forced.is_some() || !near_tie()) {
        return Err(format!("token {} instead of {} for {sample_request:?}", found.token, wanted.token));
    }
    let listed_well = |rank: usize| {
        let (id, wanted_id) = (found.top[rank].0, wanted.top[rank].0);
        let near = id == wanted_id || is_unpadded(id) && (logits.value(id) - logits.value(wanted_id)).abs() < slack;
        near && found.top[..rank].iter().all(|&(earlier, _)| earlier != id)
    };
    if found.top.len() != wanted.top.len() || !(0..found.top.len()).all(listed_well) {
        return Err(format!("likeliest ids {:?} instead of {:?}", found.top, wanted.top));
    }
    let logprobs = found.top.iter().copied().chain([(found.token, found.logprob)]);
    Ok(logprobs.map(|(id, logprob)| (logprob as f64 - logits.logprob(id)).abs() / (size + 0.1)).fold(0.0, worse))
}

/// The larger error, where NaN is the largest.
pub fn worse(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// Whether logits that differ by less than `slack` could have sampled this id.
fn could_win(id: u32, logits: &Logits, sampling: &Sampling, min_p: f32, position: usize, slack: f64) -> bool {
    let share = if sampling.top_p < 1.0 { (slack / sampling.temperature as f64) as f32 } else { 0.0 };
    let factor = (slack / sampling.temperature as f64).exp() as f32;
    let at_most = logits.kept(&Sampling { top_p: sampling.top_p + share, ..*sampling }, min_p / factor);
    let at_least = logits.kept(&Sampling { top_p: sampling.top_p - share, ..*sampling }, (min_p * factor).max(0.0));
    let maybe_kept = at_most.last().is_some_and(|&last| logits.value(id) > logits.value(last) - slack);
    let best_dropped = logits.ranked.get(at_least.len()).map_or(f64::NEG_INFINITY, |&id| logits.value(id));
    let mut surely_kept = at_least.iter().filter(|&&rival| logits.value(rival) > best_dropped + slack);
    let score = logits.score(id, sampling, position);
    maybe_kept && surely_kept.all(|&rival| score > logits.score(rival, sampling, position) - slack)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_judged_by_what_the_op_added() {
        let (base, wanted) = ([10.0; 4], [10.1; 4]);
        assert!(row_error(&base, &wanted, None) < 0.011);
        assert!(row_error(&base, &wanted, Some(&base)) > 0.9, "an op that added nothing passed");
        assert!(row_error(&[10.1, f32::NAN, 10.1, 10.1], &wanted, None).is_nan());
        assert_eq!(row_error(&[0.0], &[0.0], None), 0.0);
    }

    #[test]
    fn one_lost_value_shows_in_a_wide_row() {
        let wanted = vec![1.0; 16_384];
        let mut found = wanted.clone();
        found[9] = 0.0;
        assert!(row_error(&found, &wanted, None) > 0.03);
    }

    #[test]
    fn another_token_passes_only_at_a_near_tie() {
        let logits = Logits::new(vec![1.0, 2.0, 1.9999, 0.0, 2.0], 4);
        let sample_request =
            SampleRequest { row: 0, sampling: Sampling::GREEDY, forced: None, token_slot: None, top_logprobs: 0 };
        let compare = |token, sample_request: &SampleRequest| {
            sample_error(
                &SampledToken { token, logprob: logits.logprob(token) as f32, top: vec![] },
                &logits,
                (sample_request, None),
                0,
                5e-4,
            )
        };
        assert!(compare(1, &sample_request).is_ok() && compare(2, &sample_request).is_ok());
        assert!(compare(0, &sample_request).is_err());
        assert!(compare(4, &sample_request).is_err(), "padding was sampled");
        assert!(compare(2, &SampleRequest { forced: Some(1), ..sample_request }).is_err());
    }
}
