//! Which expert each slot of the RAM tier holds, and which slot is to be given up next.

use std::ops::Range;

use spillway_ir::Error;

use super::layout::{TierClass, TierLayout};

/// Steps in which an expert's uses decay to half.
const HALF_LIFE_STEPS: f32 = 64.0;
/// The weight of a use grows instead of all scores shrinking, until it is this large.
const MAX_USE_WEIGHT: f32 = 1e12;

#[derive(Debug, Clone, Copy, Default)]
pub struct Slot {
    pub expert: Option<usize>,
    /// Reads into it that have yet to end.
    pub reads: u32,
    /// Those who use its bytes, or wait for them.
    pub leases: u32,
    /// A device may read it at any time.
    pub is_locked: bool,
}

#[derive(Clone)]
pub struct Tables {
    pub slots: Vec<Slot>,
    /// What it is worth to keep each expert. A use adds to it (LFU with decay), and a GPU sets it by its own counts.
    pub scores: Vec<f32>,
    slot_of: Vec<Option<usize>>,
    use_weight: f32,
    /// For each class, the cache slots that have never been used.
    unused: Vec<Range<usize>>,
    /// Counts the transit slots taken, which go round.
    turn: usize,
    /// Set for good, since a read that was given up may still write its slot.
    pub(super) failure: Option<Error>,
    pub(super) reads_ended: u64,
}

impl Tables {
    pub(super) fn new(layout: &TierLayout, experts: usize) -> Self {
        Self {
            slots: vec![Slot::default(); layout.slot_count()],
            scores: vec![0.0; experts],
            slot_of: vec![None; experts],
            use_weight: 1.0,
            unused: layout.classes.iter().map(|class| class.cache.clone()).collect(),
            turn: 0,
            failure: None,
            reads_ended: 0,
        }
    }

    pub fn slot_of(&self, expert: usize) -> Option<usize> {
        self.slot_of[expert]
    }

    pub(super) fn count_use(&mut self, expert: usize) {
        self.scores[expert] += self.use_weight;
    }

    /// Ages all uses by a step.
    pub fn decay(&mut self) {
        self.use_weight *= HALF_LIFE_STEPS.recip().exp2();
        if self.use_weight > MAX_USE_WEIGHT {
            let weight = std::mem::replace(&mut self.use_weight, 1.0);
            self.scores.iter_mut().for_each(|score| *score /= weight);
        }
    }

    /// Of a slot's expert. An empty slot's is the lowest.
    pub fn score(&self, slot: usize) -> f32 {
        self.slots[slot].expert.map_or(-1.0, |expert| self.scores[expert])
    }

    fn is_idle(&self, slot: usize) -> bool {
        matches!(self.slots[slot], Slot { reads: 0, leases: 0, is_locked: false, .. })
    }

    /// The idle one of these slots with the lowest score.
    pub fn victim(&self, slots: impl Iterator<Item = usize>) -> Option<usize> {
        slots.filter(|&slot| self.is_idle(slot)).min_by(|&a, &b| self.score(a).total_cmp(&self.score(b)))
    }

    /// A slot for an expert of the class at `index`: one of the cache if it is to be admitted and one can be had.
    pub(super) fn find_slot(&mut self, (index, class): (usize, &TierClass), admits: bool) -> Option<usize> {
        let cached = admits.then(|| self.unused[index].next().or_else(|| self.victim(class.cache.clone())));
        cached.flatten().or_else(|| {
            let in_turn = (1..=class.transit.len()).map(|ahead| (self.turn + ahead) % class.transit.len());
            self.turn = in_turn.into_iter().find(|&turn| self.is_idle(class.transit.start + turn))?;
            Some(class.transit.start + self.turn)
        })
    }

    /// An expert has one slot at most, so it leaves any other.
    pub fn assign(&mut self, slot: usize, expert: Option<usize>) {
        if let Some(evicted) = std::mem::replace(&mut self.slots[slot].expert, expert) {
            self.slot_of[evicted] = None;
        }
        if let Some(left) = expert.and_then(|expert| self.slot_of[expert].replace(slot)) {
            self.slots[left].expert = None;
        }
    }
}
