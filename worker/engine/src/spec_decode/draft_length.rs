//! Adaptive draft length. A draft is kept while its chance of acceptance is above its [price](Prices).
//!
//! Neither drafts nor plain steps are left untried for long, since only steps that run show what they cost.

use std::collections::{BTreeMap, HashSet};

use spillway_ir::MAX_GRAPHED_DRAFT_ROWS;

use super::MAX_DRAFTS;
use super::acceptance::Acceptance;
use super::step_cost::{HeadTime, Prices, StepCost, StepShape};

/// Plain steps before drafts get a trial. Each trial that leads to nothing doubles them.
const MIN_PERIOD: u32 = 16;
/// The most that they grow to, and the steps with drafts after which a plain one is timed.
const MAX_PERIOD: u32 = 512;
/// A trial verifies one draft at any price, and then runs the head in this many more steps.
const TRIAL_STEPS: u32 = 8;

pub struct DraftLength {
    pub acceptance: Acceptance,
    /// By the number of sequences.
    costs: BTreeMap<usize, StepCost>,
    /// The rows of the steps seen, and whether any were drafts. A GPU captures a CUDA graph in the first of each.
    warm: HashSet<(usize, bool)>,
    /// Steps in a row that did not speculate, and that verified drafts.
    idle: u32,
    verifying: u32,
    /// Steps that speculated since the last trial began.
    since_trial: u32,
    trial_left: u32,
    period: u32,
}

impl Default for DraftLength {
    fn default() -> Self {
        Self {
            acceptance: Acceptance::default(),
            costs: BTreeMap::new(),
            warm: HashSet::new(),
            idle: 0,
            verifying: 0,
            since_trial: 0,
            trial_left: 0,
            period: MIN_PERIOD,
        }
    }
}

impl Prices {
    /// Those at which every request drafts this deep.
    pub fn fixed(depth: usize) -> Self {
        Self { row: -1.0, level: -1.0, entry: f64::NEG_INFINITY, max_depth: depth }
    }
}

impl DraftLength {
    /// `None` if the next step is to be plain.
    pub fn prices(&self, sequences: usize) -> Option<Prices> {
        let prices = self.costs.get(&sequences).filter(|_| self.verifying < MAX_PERIOD)?.prices(MAX_DRAFTS);
        Some(match (self.idle >= self.period, self.trial_left) {
            (true, _) => Prices::fixed(1),
            (false, 1..) => Prices { entry: f64::NEG_INFINITY, ..prices },
            (false, 0) => prices,
        })
    }

    /// Takes in a step's time, which includes the head's.
    pub fn time(&mut self, shape: StepShape, seconds: f64, head: HeadTime) {
        let StepShape { sequences, drafts, .. } = shape;
        let is_graphed = drafts == 0 || sequences + drafts <= MAX_GRAPHED_DRAFT_ROWS;
        if is_graphed && self.warm.insert((sequences + drafts, drafts > 0)) {
            return;
        }
        self.verifying = if drafts > 0 { self.verifying + 1 } else { 0 };
        self.trial_left = self.trial_left.saturating_sub(1);
        if drafts + head.levels == 0 {
            self.idle = self.idle.saturating_add(1);
        } else if std::mem::take(&mut self.idle) >= self.period {
            (self.period, self.trial_left, self.since_trial) = ((2 * self.period).min(MAX_PERIOD), TRIAL_STEPS, 0);
            self.acceptance.doubt_head();
            self.costs.entry(sequences).and_modify(StepCost::doubt_drafts);
        } else if self.since_trial < 4 * TRIAL_STEPS {
            self.since_trial += 1;
        } else {
            self.period = MIN_PERIOD;
        }
        // In a pipeline, a step may have ended while the head ran for another.
        let seconds = (seconds - head.seconds).max(0.1 * seconds).max(1e-9);
        match self.costs.get_mut(&sequences) {
            Some(cost) => cost.observe(shape, seconds, head),
            None if drafts == 0 => _ = self.costs.insert(sequences, StepCost::new(sequences, seconds)),
            None => {}
        }
    }
}
