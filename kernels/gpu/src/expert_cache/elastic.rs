//! Which slots of the expert cache make room for each elastic KV page, and for an elastic step's activations.

use std::ops::Range;

use super::map::{Map, SlotClass};
use crate::compile::abi::NONE;
use crate::compile::shared::Ptr;
use crate::runtime::arena::aligned;

/// The slots that a step borrows: the last of the largest class, which no KV page ever takes.
#[derive(Debug, Clone)]
pub struct Loan {
    pub slots: Range<usize>,
    pub start: Ptr<u8>,
}

impl Loan {
    /// Their experts cross the bus twice, in the step and after it. So a loan is at most half of what the class lacks,
    /// which one more step would stream, and half of what it has.
    pub fn new(map: &Map, bytes: usize) -> Option<Self> {
        let class = map.classes.iter().filter(|class| class.is_elastic).max_by_key(|class| class.size())?;
        let max_slots = map.elastic.kept_by(class).min(class.slots.min(class.experts - class.slots) / 2);
        // The padding leaves room to align the start.
        let slots = Some((bytes + aligned(1)).div_ceil(class.bytes)).filter(|&slots| slots <= max_slots)?;
        let (first, end) = (class.slots - slots, class.first_slot + class.slots);
        Some(Self { slots: end - slots..end, start: class.start.at(aligned(first * class.bytes)) })
    }
}

#[derive(Debug, Default)]
pub struct ElasticPages {
    /// Each page's address, in the order in which they are taken. There are fewer than were asked for if the cache is
    /// too small.
    pub pages: Vec<u64>,
    /// For each slot, how many elastic pages it takes to lose it; [`NONE`] if it is never lost.
    pub taken_at: Vec<u32>,
}

impl ElasticPages {
    /// Classes give in proportion to their size, each from its start.
    pub fn new(classes: &[SlotClass], pages: usize, page_bytes: usize) -> Self {
        let slots = classes.iter().map(|class| class.slots).sum();
        let (mut elastic, mut given) =
            (Self { pages: Vec::new(), taken_at: vec![NONE; slots] }, vec![0; classes.len()]);
        while elastic.pages.len() < pages {
            let share = |index: usize| (given[index] + page_bytes) as f64 / classes[index].size() as f64;
            let able = (0..classes.len()).filter(|&index| classes[index].is_elastic && share(index) <= 1.0);
            let Some(index) = able.min_by(|&a, &b| share(a).total_cmp(&share(b))) else { break };
            let (class, from) = (&classes[index], given[index]);
            given[index] += page_bytes;
            elastic.pages.push(class.start.at(from).0);
            let lost = from.div_ceil(class.bytes)..given[index].div_ceil(class.bytes);
            elastic.taken_at[class.first_slot..][lost].fill(elastic.pages.len() as u32);
        }
        elastic
    }

    /// The slots that a class has left when every elastic page is in use.
    pub fn kept_by(&self, class: &SlotClass) -> usize {
        self.taken_at[class.first_slot..][..class.slots].iter().filter(|&&from| from == NONE).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::compile::shared::Ptr;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_elastic_page_overlaps_no_other_and_only_slots_that_are_lost(
            shapes in prop::collection::vec((1..40usize, 0..12usize), 1..4),
            (wanted, page_bytes) in (0..30usize, 1..50usize),
        ) {
            let (mut first_slot, mut start, mut classes) = (0, Ptr::new(0), Vec::new());
            for (bytes, slots) in shapes {
                classes.push(SlotClass { is_elastic: true, bytes, experts: slots, first_slot, slots, start });
                (first_slot, start) = (first_slot + slots, start.at(slots * bytes));
            }
            let elastic = ElasticPages::new(&classes, wanted, page_bytes);
            prop_assert_eq!(elastic.pages.len(), wanted.min(classes.iter().map(|class| class.size() / page_bytes).sum()));
            let owners = classes.iter().flat_map(|class| (0..class.size()).map(|at| class.first_slot + at / class.bytes));
            let mut owners: Vec<_> = owners.map(Some).collect();
            for (count, &page) in (1..).zip(&elastic.pages) {
                for owner in &mut owners[page as usize..][..page_bytes] {
                    prop_assert!(owner.take().is_some_and(|slot| elastic.taken_at[slot] <= count));
                }
            }
            prop_assert!(classes.iter().all(|class| elastic.taken_at[class.first_slot..][..class.slots].is_sorted()));
        }
    }
}
