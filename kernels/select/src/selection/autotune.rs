//! The autotuner: times a kernel's later candidates against the first that passed its self-test.
//!
//! Noise only ever adds time. A candidate is therefore judged by its median against the current choice's best, must win
//! by a margin, and must do so twice. A process that shares the device can slow every round of a step, but not evenly,
//! so uneven times displace nobody and are not remembered.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use spillway_ir::{Op, Program, Result};

use super::Reason;
use super::self_test::{SelfTests, signature};
use super::timer::{self, STEPS, Timings};
use super::tuning_cache::{TunedChoice, TuningCache};

/// An op whose rows are all narrower takes no longer than its launches.
const MIN_TIMED_WIDTH: usize = 1024;
/// A gain counts from this share of the current choice's time, and from this many nanoseconds for each op.
const MARGIN: f64 = 0.15;
const MIN_GAIN: u64 = 3000;
/// Two times of one step agree within this factor, and [`MIN_GAIN`].
const SPREAD: f64 = 1.25;

pub struct Autotuner<'a> {
    pub self_tests: SelfTests<'a>,
    pub first: &'static str,
    /// The later candidates that are neither unsuited nor disabled.
    pub later_candidates: Vec<&'static str>,
}

/// The winner, and why each of the others lost.
type Outcome = (&'static str, Vec<(&'static str, Reason)>);

impl Autotuner<'_> {
    /// A remembered winner must pass its self-test as a new one must. What cannot be timed stays with the first.
    pub fn tune(mut self, tuning_cache: &mut TuningCache) -> Result<Outcome> {
        let is_wide = |op: &Op| op.operands().iter().any(|operand| operand.buffer.width >= MIN_TIMED_WIDTH);
        let shapes = Vec::from_iter(
            self.self_tests
                .shapes
                .iter()
                .copied()
                .filter(|(run, _)| !run.iter().any(Op::needs_cpu) && run.iter().any(is_wide)),
        );
        if self.later_candidates.is_empty() || shapes.is_empty() {
            return Ok((self.first, Vec::new()));
        }
        let variants = [&[self.first], &self.later_candidates[..]].concat();
        let (key, mut digest) = (&self.self_tests.key, DefaultHasher::new());
        shapes.iter().for_each(|(run, _)| signature(run).hash(&mut digest));
        let cache_key = format!("{}.{} {} {:016x}", key.op, key.format, variants.join(","), digest.finish());
        if let Some(outcome) = tuning_cache.get(&cache_key).and_then(|choice| recall(choice, &variants))
            && (outcome.0 == self.first || self.self_tests.fault(outcome.0)?.is_none())
        {
            return Ok(outcome);
        }

        let program = |&(run, count): &(&[Op], usize)| Ok((timer::program(run)?, count as u64));
        let programs = shapes.iter().map(program).collect::<Result<Vec<_>>>()?;
        let Some(((winner, losers), stable)) = self.benchmark(&programs)? else { return Ok((self.first, Vec::new())) };
        let reasons = losers.iter().map(|(variant, reason)| (variant.to_string(), reason.clone()));
        if stable {
            tuning_cache.keep(cache_key, TunedChoice { winner: winner.into(), losers: reasons.collect() });
        }
        Ok((winner, losers))
    }

    /// Also returns whether all times were stable.
    fn benchmark(&mut self, programs: &[(Arc<Program>, u64)]) -> Result<Option<(Outcome, bool)>> {
        let ops = programs.iter().map(|(_, count)| count).sum();
        let Ok(timings) = self.time(programs, self.first) else { return Ok(None) };
        if timings.iter().any(|timing| timing.best == 0) {
            return Ok(None);
        }
        let (mut stable, mut current, mut losers) = (agree(&timings, &timings, ops), (self.first, timings), Vec::new());
        for candidate in self.later_candidates.clone() {
            let (mut result, mut wins) = (self.time(programs, candidate), false);
            if result.as_ref().is_ok_and(|timings| beats(timings, &current.1, ops)) {
                let again = self.time(programs, current.0);
                let is_sure = again.is_ok_and(|again| agree(&current.1, &again, ops));
                result = self.time(programs, candidate);
                wins = is_sure && result.as_ref().is_ok_and(|timings| beats(timings, &current.1, ops));
                stable &= wins;
            }
            stable &= result.iter().all(|timings| agree(timings, timings, ops));
            match result {
                Ok(timings) if wins => match self.self_tests.fault(candidate)? {
                    Some(fault) => losers.push((candidate, Err(fault))),
                    None => {
                        let (variant, timings) = std::mem::replace(&mut current, (candidate, timings));
                        losers.push((variant, Ok(timings)));
                    }
                },
                other => losers.push((candidate, other.map_err(Reason::from))),
            }
        }
        let caveat = if stable { "" } else { "; the times were uneven, so the next start takes them again" };
        let reason = |result: std::result::Result<Timings, Reason>| match result {
            Ok(timings) => describe(&timings, &current.1, ops, caveat),
            Err(fault) => fault,
        };
        let losers = losers.into_iter().map(|(variant, result)| (variant, reason(result)));
        Ok(Some(((current.0, losers.collect()), stable)))
    }

    /// The sum over all the model's ops of this kernel.
    fn time(&self, programs: &[(Arc<Program>, u64)], variant: &'static str) -> Result<Timings> {
        let (mut sums, choices) = (Timings::default(), self.self_tests.choices(variant));
        for (program, count) in programs {
            for (sum, timing) in sums.iter_mut().zip(timer::time(self.self_tests.device, program, &choices)?) {
                sum.best += count * timing.best;
                sum.median += count * timing.median;
                sum.kernels.extend(timing.kernels);
            }
        }
        Ok(sums)
    }
}

/// `None` unless the choice was among exactly these variants.
fn recall(choice: &TunedChoice, variants: &[&'static str]) -> Option<Outcome> {
    let winner = *variants.iter().find(|&&variant| variant == choice.winner)?;
    let others = variants.iter().filter(|&&variant| variant != winner);
    Some((winner, others.map(|&variant| Some((variant, choice.losers.get(variant)?.clone()))).collect::<Option<_>>()?))
}

/// Whether the best and the median times of two timings, or of one twice, are all alike.
fn agree(first: &Timings, second: &Timings, ops: u64) -> bool {
    let limit = |best: u64| (SPREAD * best as f64) as u64 + MIN_GAIN * ops;
    first.iter().zip(second).all(|(a, b)| a.median.max(b.median) <= limit(a.best.min(b.best)))
}

/// Whether its clear gains in a usual request outweigh all its losses. A step that launches the same kernels is a tie.
fn beats(candidate: &Timings, current: &Timings, ops: u64) -> bool {
    let (mut gains, mut losses) = (0, 0);
    for ((new, old), (_, times)) in candidate.iter().zip(current).zip(STEPS) {
        if new.kernels != old.kernels {
            let gain = old.best.saturating_sub(new.median);
            let is_clear = gain as f64 >= MARGIN * old.best as f64 && gain >= MIN_GAIN * ops;
            gains += if is_clear { times * gain } else { 0 };
            losses += times * new.best.saturating_sub(old.best);
        }
    }
    gains > losses
}

fn describe(loser: &Timings, winner: &Timings, ops: u64, caveat: &str) -> Reason {
    let micros = |nanoseconds: u64| nanoseconds as f64 / 1e3 / ops as f64;
    let steps = loser.iter().zip(winner).zip(STEPS).map(|((lost, won), (step, _))| {
        format!("{:.1} against {:.1} µs for {step}", micros(lost.best), micros(won.best))
    });
    let times = Vec::from_iter(steps).join(", ") + caveat;
    if beats(winner, loser, ops) { Reason::Slower(times) } else { Reason::NoClearGain(times) }
}
