//! Prompt lookup (n-gram) drafts: where the text's end has occurred before, what followed then.

use std::collections::HashMap;

/// Earlier occurrences of a pair of tokens that are compared, newest first.
const CANDIDATES: usize = 16;
/// A match this long is followed without looking for a better one.
pub const LONG_MATCH: usize = 8;

#[derive(Default)]
pub struct PromptLookup {
    /// Where each pair of tokens last ended, and for each end, the one before it with the same pair, or 0.
    latest: HashMap<(u32, u32), u32>,
    earlier: Vec<u32>,
    /// How many of the last tokens also stand just before `next`.
    pub length: usize,
    next: usize,
}

impl PromptLookup {
    /// Catches up with `tokens`. `record` hears, of each prediction, the length of its match and whether it came true.
    pub fn follow(&mut self, tokens: &[u32], mut record: impl FnMut(usize, bool)) {
        for end in self.earlier.len()..=tokens.len() {
            let Some(&[first, last]) = tokens[..end].last_chunk() else {
                self.earlier.push(0);
                continue;
            };
            if self.length > 0 {
                let was_right = tokens[self.next] == last;
                record(self.length, was_right);
                (self.length, self.next) = (if was_right { self.length + 1 } else { 0 }, self.next + 1);
            }
            self.earlier.push(self.latest.insert((first, last), end as u32).unwrap_or(0));
        }
        if self.length < LONG_MATCH {
            let older = |&end: &usize| Some(self.earlier[end] as usize).filter(|&end| end > 0);
            for end in std::iter::successors(Some(tokens.len()), older).skip(1).take(CANDIDATES) {
                let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(4 * LONG_MATCH);
                let length = pairs.take_while(|(a, b)| a == b).count();
                if length > self.length {
                    (self.length, self.next) = (length, end);
                }
            }
        }
    }

    /// What followed the match. Where that runs into the text's end, it repeats.
    pub fn propose(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        tokens[self.next..].iter().copied().cycle().take(if self.length > 0 { count } else { 0 }).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn proposal(tokens: &[u32]) -> Vec<u32> {
        let mut lookup = PromptLookup::default();
        lookup.follow(tokens, |_, _| ());
        lookup.propose(tokens, 3)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_newest() {
        assert_eq!(proposal(&[9, 1, 2, 3, 4, 5, 1, 2, 6, 9, 1, 2]), [3, 4, 5]);
        assert_eq!(proposal(&[1, 2, 3, 1, 2, 6, 7, 1, 2]), [6, 7, 1]);
        assert_eq!(proposal(&[1, 2, 1, 2]), [1, 2, 1]);
        assert!(proposal(&[1, 2, 3, 2]).is_empty() && proposal(&[]).is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_match_is_real_and_a_repeated_pair_is_never_missed(tokens in vec(0..4u32, 0..60), stride in 1..5usize) {
            let mut lookup = PromptLookup::default();
            for known in (0..=tokens.len()).step_by(stride).map(|end| &tokens[..end]) {
                lookup.follow(known, |_, _| ());
                let repeated = known.windows(2).rev().skip(1).any(|pair| known.ends_with(pair));
                prop_assert_eq!(lookup.length >= 2, repeated);
                prop_assert!(lookup.length == 0 || known.ends_with(&known[lookup.next - lookup.length..lookup.next]));
            }
        }
    }
}
