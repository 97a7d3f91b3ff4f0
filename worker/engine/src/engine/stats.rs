//! Running totals of the steps, with decode kept apart from prefill.

use std::collections::VecDeque;

use spillway_ir::Stats;
use spillway_proto::{CacheUse, Drafts, ExpertCounters, Phase, Residency, Work};

use crate::spec_decode::DraftSource;

struct Step {
    prefills: bool,
    tokens: u64,
    context_tokens: u64,
}

pub struct StepStats {
    in_flight: VecDeque<Step>,
    /// The back end's totals when the last step ended.
    seen: Stats,
    prefill: Phase,
    decode: Phase,
    lookup_drafts: Drafts,
    head_drafts: Drafts,
    prompt_tokens: u64,
    cached_tokens: u64,
}

impl StepStats {
    pub fn new(seen: Stats) -> Self {
        let zero = Phase { experts: Some(ExpertCounters::default()), ..Phase::default() };
        let (in_flight, lookup_drafts, head_drafts, prompt_tokens, cached_tokens) = Default::default();
        Self { in_flight, seen, prefill: zero, decode: zero, lookup_drafts, head_drafts, prompt_tokens, cached_tokens }
    }

    pub fn drafts(&mut self, source: DraftSource) -> &mut Drafts {
        if source == DraftSource::Mtp { &mut self.head_drafts } else { &mut self.lookup_drafts }
    }

    pub fn started(&mut self, (prompt_tokens, cached_tokens): (usize, usize)) {
        self.prompt_tokens += prompt_tokens as u64;
        self.cached_tokens += cached_tokens as u64;
    }

    pub fn cache_use(&self, pages: [usize; 3]) -> CacheUse {
        let [running_pages, cached_pages, backed_pages] = pages.map(|count| count as u32);
        let Self { prompt_tokens, cached_tokens, .. } = *self;
        CacheUse { running_pages, cached_pages, backed_pages, prompt_tokens, cached_tokens }
    }

    /// `runs` are each sequence's position and rows.
    pub fn launched(&mut self, runs: impl IntoIterator<Item = (usize, usize)>, prefills: bool) {
        let mut step = Step { prefills, tokens: 0, context_tokens: 0 };
        for (position, rows) in runs {
            step.tokens += rows as u64;
            step.context_tokens += (position + rows) as u64;
        }
        self.in_flight.push_back(step);
    }

    /// Charges the oldest step in flight with all that the back end has counted since the one before it.
    pub fn collected(&mut self, stats: Stats) {
        let Some(step) = self.in_flight.pop_front() else { return };
        let seen = std::mem::replace(&mut self.seen, stats);
        let phase = if step.prefills { &mut self.prefill } else { &mut self.decode };
        phase.steps += 1;
        phase.tokens += step.tokens;
        phase.context_tokens += step.context_tokens;
        let experts = phase.experts.get_or_insert_default();
        experts.hits += stats.expert_hits.saturating_sub(seen.expert_hits);
        experts.pulls += stats.expert_fetches.saturating_sub(seen.expert_fetches);
        experts.cpu_runs += stats.expert_cpu_runs.saturating_sub(seen.expert_cpu_runs);
        experts.pulled_bytes += stats.fetched_bytes.saturating_sub(seen.fetched_bytes);
        experts.cpu_bytes += stats.cpu_bytes.saturating_sub(seen.cpu_bytes);
    }

    pub fn work(&self) -> Work {
        Work {
            prefill: Some(self.prefill),
            decode: Some(self.decode),
            lookup_drafts: Some(self.lookup_drafts),
            head_drafts: Some(self.head_drafts),
        }
    }
}

pub fn experts(
    Stats { expert_hits, expert_fetches, expert_cpu_runs, fetched_bytes: pulled_bytes, cpu_bytes, .. }: Stats,
) -> ExpertCounters {
    ExpertCounters { hits: expert_hits, pulls: expert_fetches, cpu_runs: expert_cpu_runs, pulled_bytes, cpu_bytes }
}

pub fn residency(layers: &[Vec<bool>]) -> Residency {
    let width = layers.iter().map(Vec::len).max().unwrap_or(0);
    let mut resident = vec![0; (layers.len() * width).div_ceil(8)];
    for (layer, experts) in layers.iter().enumerate() {
        (layer * width..).zip(experts).for_each(|(bit, &cached)| resident[bit / 8] |= u8::from(cached) << (bit % 8));
    }
    Residency { layers: layers.len() as u32, experts_per_layer: width as u32, resident }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_charged_by_its_own_kind_even_with_the_next_in_flight() {
        let totals = |expert_hits, pulled_bytes| Stats { expert_hits, fetched_bytes: pulled_bytes, ..Stats::default() };
        let mut stats = StepStats::new(totals(5, 50));
        stats.launched([(0, 9)], true);
        stats.launched([(9, 1)], false);
        stats.collected(totals(6, 950));
        stats.launched([(10, 1)], false);
        stats.collected(totals(9, 960));
        stats.collected(totals(13, 960));
        let phase = |steps, tokens, context_tokens, hits, pulled_bytes| {
            let experts = Some(ExpertCounters { hits, pulled_bytes, ..Default::default() });
            Some(Phase { steps, tokens, context_tokens, experts })
        };
        assert_eq!((stats.work().prefill, stats.work().decode), (phase(1, 9, 9, 1, 900), phase(2, 2, 21, 7, 10)));
    }
}
