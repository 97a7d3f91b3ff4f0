//! Hands out the ids of KV pages, and of state slots.

/// The id freed last goes out first, so that a light load touches little memory.
pub struct Pool {
    free: Vec<u32>,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).rev().collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    /// Makes `held` at least `count` long, or takes nothing and returns false.
    pub fn grow(&mut self, held: &mut Vec<u32>, count: usize) -> bool {
        let Some(left) = self.free.len().checked_sub(count.saturating_sub(held.len())) else { return false };
        held.extend(self.free.drain(left..).rev());
        true
    }

    pub fn release(&mut self, ids: &[u32]) {
        self.free.extend(ids.iter().rev());
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn every_id_is_free_or_held_once(count in 0..40usize, moves in vec((0..5usize, 0..16usize), 0..60)) {
            let (mut pool, mut holders) = (Pool::new(count), vec![Vec::new(); 5]);
            for (holder, wanted) in moves {
                let (held, free) = (&mut holders[holder], pool.free());
                let before = held.clone();
                if wanted == 0 {
                    pool.release(&std::mem::take(held));
                } else if pool.grow(held, wanted) {
                    prop_assert!(held.starts_with(&before) && held.len() == wanted.max(before.len()));
                } else {
                    prop_assert!(*held == before && wanted > before.len() + free);
                }
                let mut all = [holders.concat(), pool.free.clone()].concat();
                all.sort_unstable();
                prop_assert_eq!(all, Vec::from_iter(0..count as u32));
            }
        }
    }
}
