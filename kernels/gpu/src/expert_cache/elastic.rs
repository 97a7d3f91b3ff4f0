//! Which slots of the expert cache make room for each KV page that it can lend.

use super::map::Class;
use crate::abi::NONE;

#[derive(Debug, Default)]
pub struct Loans {
    /// Each page's address, in the order of lending. There are fewer than were asked for if the cache is too small.
    pub pages: Vec<u64>,
    /// For each slot, how many lent pages it takes to lose it; [`NONE`] if it is never lost.
    pub lent_from: Vec<u32>,
}

impl Loans {
    /// Classes give in proportion to their size, each from its start.
    pub fn new(classes: &[Class], pages: usize, page_bytes: usize) -> Self {
        let slots = classes.iter().map(|class| class.slots).sum();
        let (mut loans, mut given) = (Self { pages: Vec::new(), lent_from: vec![NONE; slots] }, vec![0; classes.len()]);
        while loans.pages.len() < pages {
            let share = |index: usize| (given[index] + page_bytes) as f64 / classes[index].size() as f64;
            let able = (0..classes.len()).filter(|&index| classes[index].lends && share(index) <= 1.0);
            let Some(index) = able.min_by(|&a, &b| share(a).total_cmp(&share(b))) else { break };
            let (class, from) = (&classes[index], given[index]);
            given[index] += page_bytes;
            loans.pages.push(class.start.at(from).0);
            let lost = from.div_ceil(class.bytes)..given[index].div_ceil(class.bytes);
            loans.lent_from[class.first_slot..][lost].fill(loans.pages.len() as u32);
        }
        loans
    }

    /// The slots that a class has left when every page is lent.
    pub fn kept_by(&self, class: &Class) -> usize {
        self.lent_from[class.first_slot..][..class.slots].iter().filter(|&&from| from == NONE).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::shared::Ptr;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_lent_page_overlaps_no_other_and_only_slots_that_are_lost(
            shapes in prop::collection::vec((1..40usize, 0..12usize), 1..4),
            (wanted, page_bytes) in (0..30usize, 1..50usize),
        ) {
            let (mut first_slot, mut start, mut classes) = (0, Ptr::new(0), Vec::new());
            for (bytes, slots) in shapes {
                classes.push(Class { lends: true, bytes, experts: slots, first_slot, slots, start });
                (first_slot, start) = (first_slot + slots, start.at(slots * bytes));
            }
            let loans = Loans::new(&classes, wanted, page_bytes);
            prop_assert_eq!(loans.pages.len(), wanted.min(classes.iter().map(|class| class.size() / page_bytes).sum()));
            let owners = classes.iter().flat_map(|class| (0..class.size()).map(|at| class.first_slot + at / class.bytes));
            let mut owners: Vec<_> = owners.map(Some).collect();
            for (count, &page) in (1..).zip(&loans.pages) {
                for owner in &mut owners[page as usize..][..page_bytes] {
                    prop_assert!(owner.take().is_some_and(|slot| loans.lent_from[slot] <= count));
                }
            }
            prop_assert!(classes.iter().all(|class| loans.lent_from[class.first_slot..][..class.slots].is_sorted()));
        }
    }
}
