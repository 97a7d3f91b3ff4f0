//! Adaptive draft length: the depth that gives the most tokens a second, by recent acceptance rates and step times.

use std::collections::BTreeMap;

use super::prompt_lookup::LONG_MATCH;

/// After this many steps with drafts, plain ones are timed again. After as many without, drafts get a trial.
const PERIOD: u32 = 128;
/// Plain steps in a row that it takes to time them, since the first does not run ahead.
const PLAIN_RUN: u32 = 3;
/// A smaller gain could be noise.
const MIN_GAIN: f64 = 1.03;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftSource {
    Mtp,
    /// With the length of its match.
    PromptLookup(usize),
}

/// A step in which every request decodes.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepShape {
    pub sequences: usize,
    pub drafts: usize,
    pub ran_head: bool,
}

/// Recent drafts that were accepted, and all recent ones whose predecessors were.
#[derive(Clone, Copy)]
struct Acceptance(f64, f64);

impl Acceptance {
    fn decay(&mut self, factor: f64) {
        *self = Self(self.0 * factor, self.1 * factor);
    }
}

pub struct DraftLength {
    /// The head's, then those of ever longer matches.
    acceptance: [Acceptance; 5],
    /// Seconds of a plain step, by its sequences.
    plain: BTreeMap<usize, f64>,
    /// A step's time in plain steps, by its sequences, whether the head ran, and its depth. The first of each kind only
    /// makes an empty entry, since a GPU captures a graph in it.
    costs: BTreeMap<(usize, bool, usize), Option<f64>>,
    /// Steps since plain ones were timed, and plain steps in a row.
    untimed: u32,
    plain_run: u32,
}

impl Default for DraftLength {
    fn default() -> Self {
        let acceptance = [0.7, 0.3, 0.4, 0.6, 0.85].map(|chance| Acceptance(4.0 * chance, 4.0));
        Self { acceptance, plain: BTreeMap::new(), costs: BTreeMap::new(), untimed: 0, plain_run: 0 }
    }
}

impl DraftSource {
    /// Where the acceptance rate is of a draft that follows this many accepted ones.
    fn acceptance(self, accepted: usize) -> usize {
        match self {
            Self::Mtp => 0,
            Self::PromptLookup(length) => match length + accepted {
                ..=2 => 1,
                3 => 2,
                4..LONG_MATCH => 3,
                _ => 4,
            },
        }
    }
}

impl DraftLength {
    pub fn record(&mut self, source: DraftSource, accepted: bool) {
        let acceptance = &mut self.acceptance[source.acceptance(0)];
        acceptance.decay(0.98);
        *acceptance = Acceptance(acceptance.0 + f64::from(u8::from(accepted)), acceptance.1 + 1.0);
    }

    pub fn time(&mut self, StepShape { sequences, drafts, ran_head }: StepShape, seconds: f64) {
        if drafts == 0 {
            self.plain_run += 1;
            if self.plain_run > 1 {
                let plain = self.plain.entry(sequences).or_insert(seconds);
                *plain += 0.3 * (seconds.min(2.0 * *plain) - *plain);
            }
            if self.plain_run >= PLAIN_RUN {
                self.untimed = 0;
            }
            return;
        }
        let (depth, trial) = (drafts.div_ceil(sequences), self.plain_run >= PERIOD);
        let key = (sequences, ran_head, depth);
        (self.plain_run, self.untimed) = (0, self.untimed + 1);
        // What was measured long ago, or only once on a busy machine, gives way.
        if trial || self.untimed == PERIOD {
            self.costs.iter_mut().filter(|&(&other, _)| trial || other != key).for_each(|(_, cost)| *cost = None);
            self.acceptance[DraftSource::Mtp.acceptance(0)].decay(if trial { 0.25 } else { 1.0 });
        }
        let Some(plain) = self.plain.get(&sequences) else { return };
        // As if every sequence had drafted to this depth.
        let extra = (seconds / plain - 1.0) * (depth * sequences) as f64 / drafts as f64;
        let found = 1.0 + extra.clamp(0.01 * depth as f64, 2.0 * depth as f64);
        let update = |cost: &mut Option<f64>| *cost = Some(cost.map_or(found, |cost| cost + 0.2 * (found - cost)));
        self.costs.entry(key).and_modify(update).or_insert(None);
    }

    /// The best depth up to `most`, and how many times faster than plain steps it should be.
    pub fn choose(&self, source: DraftSource, sequences: usize, most: usize) -> (usize, f64) {
        let mut best = (0, MIN_GAIN);
        if self.untimed >= PERIOD || !self.plain.contains_key(&sequences) {
            return best;
        }
        let (mut chance, mut tokens) = (1.0, 1.0);
        for depth in 1..=most {
            let Acceptance(accepted, drafted) = self.acceptance[source.acceptance(depth - 1)];
            chance *= accepted / drafted;
            tokens += chance;
            let gain = tokens / self.cost(sequences, source == DraftSource::Mtp, depth);
            if gain > best.1 {
                best = (depth, gain);
            }
        }
        if best.0 == 0 && self.plain_run >= PERIOD { (most.min(1), best.1) } else { best }
    }

    /// A depth that has not been timed costs in proportion to the nearest that has.
    fn cost(&self, sequences: usize, ran_head: bool, depth: usize) -> f64 {
        let timed = self.costs.range((sequences, ran_head, 0)..(sequences, ran_head, usize::MAX));
        let nearest = timed.filter_map(|(key, cost)| Some((key.2, (*cost)?))).min_by_key(|(at, _)| at.abs_diff(depth));
        let (at, cost) = nearest.unwrap_or((1, 1.2));
        1.0 + (cost - 1.0) * depth as f64 / at as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean depth over the later half of 2,000 steps, where a draft adds `price` to a step of 1.
    fn settled(draft_length: &mut DraftLength, accepted_of_ten: usize, price: f64) -> f64 {
        let mut outcomes = (0..).map(|count: usize| count * 7 % 10 < accepted_of_ten);
        let depths = Vec::from_iter((0..2000).map(|_| {
            let (drafts, _) = draft_length.choose(DraftSource::Mtp, 1, 7);
            for accepted in outcomes.by_ref().take(drafts) {
                draft_length.record(DraftSource::Mtp, accepted);
                if !accepted {
                    break;
                }
            }
            draft_length.time(StepShape { sequences: 1, drafts, ran_head: drafts > 0 }, 1.0 + price * drafts as f64);
            drafts
        }));
        depths[1000..].iter().sum::<usize>() as f64 / 1000.0
    }

    #[test]
    fn depth_follows_what_drafts_gain_and_cost_and_comes_back_from_zero() {
        let draft_length = &mut DraftLength::default();
        assert!(settled(draft_length, 10, 0.1) > 6.5);
        assert!(settled(draft_length, 9, 1.2) < 0.02, "misses cost more than drafts save");
        assert!((1.5..3.5).contains(&settled(draft_length, 7, 0.25)));
        assert!(settled(draft_length, 0, 0.25) < 0.02, "nothing is accepted");
        assert!(settled(draft_length, 10, 0.1) > 6.5);
    }
}
