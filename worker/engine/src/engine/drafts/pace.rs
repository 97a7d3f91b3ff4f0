//! How deep to draft: as deep as gives the most tokens a second, by what drafts have lately cost and gained.

use std::collections::BTreeMap;

use super::lookup::SURE_LENGTH;

/// After this many steps with drafts, plain ones are timed again. After as many without, drafts get a trial.
const PERIOD: u32 = 128;
/// Plain steps in a row that it takes to time them, since the first does not run ahead.
const PLAIN_RUN: u32 = 3;
/// A smaller gain could be noise.
const MIN_GAIN: f64 = 1.03;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Head,
    /// With the length of its match.
    Lookup(usize),
}

/// A step in which every request decodes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape {
    pub streams: usize,
    pub drafts: usize,
    pub ran_head: bool,
}

/// Recent drafts that were accepted, and all recent ones whose predecessors were.
#[derive(Clone, Copy)]
struct Odds(f64, f64);

impl Odds {
    fn fade(&mut self, factor: f64) {
        *self = Self(self.0 * factor, self.1 * factor);
    }
}

pub struct Pace {
    /// The head's, then those of ever longer matches.
    odds: [Odds; 5],
    /// Seconds of a plain step, by its streams.
    plain: BTreeMap<usize, f64>,
    /// A step's time in plain steps, by its streams, whether the head ran, and its depth. The first of each kind only
    /// makes an empty entry, since a GPU captures a graph in it.
    costs: BTreeMap<(usize, bool, usize), Option<f64>>,
    /// Steps since plain ones were timed, and plain steps in a row.
    untimed: u32,
    plain_run: u32,
}

impl Default for Pace {
    fn default() -> Self {
        let odds = [0.7, 0.3, 0.4, 0.6, 0.85].map(|chance| Odds(4.0 * chance, 4.0));
        Self { odds, plain: BTreeMap::new(), costs: BTreeMap::new(), untimed: 0, plain_run: 0 }
    }
}

impl Source {
    /// Where the odds are of a draft that follows this many accepted ones.
    fn odds(self, accepted: usize) -> usize {
        match self {
            Self::Head => 0,
            Self::Lookup(length) => match length + accepted {
                ..=2 => 1,
                3 => 2,
                4..SURE_LENGTH => 3,
                _ => 4,
            },
        }
    }
}

impl Pace {
    pub fn judge(&mut self, source: Source, accepted: bool) {
        let odds = &mut self.odds[source.odds(0)];
        odds.fade(0.98);
        *odds = Odds(odds.0 + f64::from(u8::from(accepted)), odds.1 + 1.0);
    }

    pub fn time(&mut self, Shape { streams, drafts, ran_head }: Shape, seconds: f64) {
        if drafts == 0 {
            self.plain_run += 1;
            if self.plain_run > 1 {
                let plain = self.plain.entry(streams).or_insert(seconds);
                *plain += 0.3 * (seconds.min(2.0 * *plain) - *plain);
            }
            if self.plain_run >= PLAIN_RUN {
                self.untimed = 0;
            }
            return;
        }
        let (depth, trial) = (drafts.div_ceil(streams), self.plain_run >= PERIOD);
        let key = (streams, ran_head, depth);
        (self.plain_run, self.untimed) = (0, self.untimed + 1);
        // What was measured long ago, or only once on a busy machine, gives way.
        if trial || self.untimed == PERIOD {
            self.costs.iter_mut().filter(|&(&other, _)| trial || other != key).for_each(|(_, cost)| *cost = None);
            self.odds[Source::Head.odds(0)].fade(if trial { 0.25 } else { 1.0 });
        }
        let Some(plain) = self.plain.get(&streams) else { return };
        // As if every stream had drafted to this depth.
        let extra = (seconds / plain - 1.0) * (depth * streams) as f64 / drafts as f64;
        let found = 1.0 + extra.clamp(0.01 * depth as f64, 2.0 * depth as f64);
        let update = |cost: &mut Option<f64>| *cost = Some(cost.map_or(found, |cost| cost + 0.2 * (found - cost)));
        self.costs.entry(key).and_modify(update).or_insert(None);
    }

    /// The best depth up to `most`, and how many times faster than plain steps it should be.
    pub fn choose(&self, source: Source, streams: usize, most: usize) -> (usize, f64) {
        let mut best = (0, MIN_GAIN);
        if self.untimed >= PERIOD || !self.plain.contains_key(&streams) {
            return best;
        }
        let (mut chance, mut tokens) = (1.0, 1.0);
        for depth in 1..=most {
            let Odds(accepted, drafted) = self.odds[source.odds(depth - 1)];
            chance *= accepted / drafted;
            tokens += chance;
            let gain = tokens / self.cost(streams, source == Source::Head, depth);
            if gain > best.1 {
                best = (depth, gain);
            }
        }
        if best.0 == 0 && self.plain_run >= PERIOD { (most.min(1), best.1) } else { best }
    }

    /// A depth that has not been timed costs in proportion to the nearest that has.
    fn cost(&self, streams: usize, ran_head: bool, depth: usize) -> f64 {
        let timed = self.costs.range((streams, ran_head, 0)..(streams, ran_head, usize::MAX));
        let nearest = timed.filter_map(|(key, cost)| Some((key.2, (*cost)?))).min_by_key(|(at, _)| at.abs_diff(depth));
        let (at, cost) = nearest.unwrap_or((1, 1.2));
        1.0 + (cost - 1.0) * depth as f64 / at as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean depth over the later half of 2,000 steps, where a draft adds `price` to a step of 1.
    fn settled(pace: &mut Pace, accepted_of_ten: usize, price: f64) -> f64 {
        let mut verdicts = (0..).map(|count: usize| count * 7 % 10 < accepted_of_ten);
        let depths = Vec::from_iter((0..2000).map(|_| {
            let (drafts, _) = pace.choose(Source::Head, 1, 7);
            for accepted in verdicts.by_ref().take(drafts) {
                pace.judge(Source::Head, accepted);
                if !accepted {
                    break;
                }
            }
            pace.time(Shape { streams: 1, drafts, ran_head: drafts > 0 }, 1.0 + price * drafts as f64);
            drafts
        }));
        depths[1000..].iter().sum::<usize>() as f64 / 1000.0
    }

    #[test]
    fn depth_follows_what_drafts_gain_and_cost_and_comes_back_from_zero() {
        let pace = &mut Pace::default();
        assert!(settled(pace, 10, 0.1) > 6.5);
        assert!(settled(pace, 9, 1.2) < 0.02, "misses cost more than drafts save");
        assert!((1.5..3.5).contains(&settled(pace, 7, 0.25)));
        assert!(settled(pace, 0, 0.25) < 0.02, "nothing is accepted");
        assert!(settled(pace, 10, 0.1) > 6.5);
    }
}
