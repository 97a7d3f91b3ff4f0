//! Lets a kernel's later candidates challenge the first that passed its self-test.
//!
//! Noise only ever adds time. A challenger is therefore judged by its median against the holder's best, must win by a
//! margin, and must do so twice. A process that shares the device can slow every round of a step, but not evenly, so
//! uneven times displace nobody and are not remembered.

use std::sync::Arc;

use spillway_backend::{Op, Program, Result};

use super::self_test::Trials;
use super::shrink;
use super::stopwatch::{self, Laps, STEPS};
use super::verdicts::{Verdict, Verdicts};
use crate::probe::alone;

/// An op whose rows are all narrower takes no longer than its launches.
const NARROWEST: usize = 1024;
/// A gain counts from this share of the holder's time, and from this many nanoseconds for each op.
const MARGIN: f64 = 0.15;
const LEAST_GAIN: u64 = 3000;
/// Two times of one step agree within this factor, and [`LEAST_GAIN`].
const SPREAD: f64 = 1.25;

pub struct Contest<'a> {
    pub trials: Trials<'a>,
    pub first: &'static str,
    /// The later candidates that are neither unsuited nor disabled.
    pub rivals: Vec<&'static str>,
}

/// The winner, and why each of the others lost.
type Outcome = (&'static str, Vec<(&'static str, String)>);

impl Contest<'_> {
    /// A remembered winner must pass its self-test as a new one must. What cannot be timed stays with the first.
    pub fn settle(mut self, verdicts: &mut Verdicts) -> Result<Outcome> {
        let is_wide = |op: &Op| alone(op.clone()).buffers.iter().any(|buffer| buffer.width >= NARROWEST);
        let shapes =
            Vec::from_iter(self.trials.shapes.iter().copied().filter(|(op, _)| !op.needs_cpu() && is_wide(op)));
        if self.rivals.is_empty() || shapes.is_empty() {
            return Ok((self.first, Vec::new()));
        }
        let field = [&[self.first], &self.rivals[..]].concat();
        let (key, sizes) = (shapes[0].0.key(), Vec::from_iter(shapes.iter().map(|(op, _)| shrink::shape(op))));
        let question = format!("{}.{} {} {}", key.op, key.format, field.join(","), sizes.join(";"));
        if let Some(outcome) = verdicts.get(&question).and_then(|verdict| recall(verdict, &field))
            && (outcome.0 == self.first || self.trials.fault(outcome.0)?.is_none())
        {
            return Ok(outcome);
        }

        let program = |&(op, count): &(&Op, usize)| Ok((Arc::new(alone(shrink::at_scale(op)?)), count as u64));
        let programs = shapes.iter().map(program).collect::<Result<Vec<_>>>()?;
        let Some(((winner, losers), calm)) = self.race(&programs)? else { return Ok((self.first, Vec::new())) };
        let reasons = losers.iter().map(|(variant, reason)| (variant.to_string(), reason.clone()));
        if calm {
            verdicts.keep(question, Verdict { winner: winner.into(), losers: reasons.collect() });
        }
        Ok((winner, losers))
    }

    /// Also returns whether all times were even.
    fn race(&mut self, programs: &[(Arc<Program>, u64)]) -> Result<Option<(Outcome, bool)>> {
        let ops = programs.iter().map(|(_, count)| count).sum();
        let Ok(laps) = self.time(programs, self.first) else { return Ok(None) };
        if laps.iter().any(|lap| lap.best == 0) {
            return Ok(None);
        }
        let (mut calm, mut holder, mut losers) = (agree(&laps, &laps, ops), (self.first, laps), Vec::new());
        for rival in self.rivals.clone() {
            let (mut result, mut wins) = (self.time(programs, rival), false);
            if result.as_ref().is_ok_and(|laps| beats(laps, &holder.1, ops)) {
                let again = self.time(programs, holder.0);
                let is_sure = again.is_ok_and(|again| agree(&holder.1, &again, ops));
                result = self.time(programs, rival);
                wins = is_sure && result.as_ref().is_ok_and(|laps| beats(laps, &holder.1, ops));
                calm &= wins;
            }
            calm &= result.iter().all(|laps| agree(laps, laps, ops));
            match result {
                Ok(laps) if wins => match self.trials.fault(rival)? {
                    Some(fault) => losers.push((rival, Err(fault))),
                    None => {
                        let (variant, laps) = std::mem::replace(&mut holder, (rival, laps));
                        losers.push((variant, Ok(laps)));
                    }
                },
                other => losers.push((rival, other.map_err(|error| format!("failed: {error}")))),
            }
        }
        let caveat = if calm { "" } else { "; the times were uneven, so the next start takes them again" };
        let reason = |result: std::result::Result<Laps, String>| match result {
            Ok(laps) => describe(&laps, &holder.1, ops) + caveat,
            Err(fault) => fault,
        };
        let losers = losers.into_iter().map(|(variant, result)| (variant, reason(result)));
        Ok(Some(((holder.0, losers.collect()), calm)))
    }

    /// The sum over all the model's ops of this kernel.
    fn time(&self, programs: &[(Arc<Program>, u64)], variant: &'static str) -> Result<Laps> {
        let (mut sums, choices) = (Laps::default(), self.trials.choices(variant));
        for (program, count) in programs {
            for (sum, lap) in sums.iter_mut().zip(stopwatch::time(self.trials.device, program, &choices)?) {
                sum.best += count * lap.best;
                sum.median += count * lap.median;
                sum.kernels.extend(lap.kernels);
            }
        }
        Ok(sums)
    }
}

/// `None` unless the verdict is on exactly this field.
fn recall(verdict: &Verdict, field: &[&'static str]) -> Option<Outcome> {
    let winner = *field.iter().find(|&&variant| variant == verdict.winner)?;
    let others = field.iter().filter(|&&variant| variant != winner);
    Some((winner, others.map(|&variant| Some((variant, verdict.losers.get(variant)?.clone()))).collect::<Option<_>>()?))
}

/// Whether the best and the median times of two timings, or of one twice, are all alike.
fn agree(first: &Laps, second: &Laps, ops: u64) -> bool {
    let limit = |best: u64| (SPREAD * best as f64) as u64 + LEAST_GAIN * ops;
    first.iter().zip(second).all(|(a, b)| a.median.max(b.median) <= limit(a.best.min(b.best)))
}

/// Whether its clear gains in a usual request outweigh all its losses. A step that launches the same kernels is a tie.
fn beats(challenger: &Laps, holder: &Laps, ops: u64) -> bool {
    let (mut gains, mut losses) = (0, 0);
    for ((new, old), (_, times)) in challenger.iter().zip(holder).zip(STEPS) {
        if new.kernels != old.kernels {
            let gain = old.best.saturating_sub(new.median);
            let is_clear = gain as f64 >= MARGIN * old.best as f64 && gain >= LEAST_GAIN * ops;
            gains += if is_clear { times * gain } else { 0 };
            losses += times * new.best.saturating_sub(old.best);
        }
    }
    gains > losses
}

fn describe(loser: &Laps, winner: &Laps, ops: u64) -> String {
    let micros = |nanoseconds: u64| nanoseconds as f64 / 1e3 / ops as f64;
    let steps = loser.iter().zip(winner).zip(STEPS).map(|((lost, won), (step, _))| {
        format!("{:.1} against {:.1} µs for {step}", micros(lost.best), micros(won.best))
    });
    let verdict = if beats(winner, loser, ops) { "slower" } else { "no clear gain" };
    format!("{verdict}: {}", Vec::from_iter(steps).join(", "))
}
