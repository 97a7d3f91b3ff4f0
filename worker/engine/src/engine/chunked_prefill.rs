//! Chunked prefill: how a step's token budget is divided between requests.
//!
//! Prompt tokens are divided between tenants by max-min fairness. A tenant's oldest prompt gets half of its share, and
//! the rest goes to its shortest first. So the oldest always advances, and a short prompt passes a long one.

use std::cmp::Reverse;

use spillway_ir::{LogitsProcessing, PAGE_TOKENS, Result};

use super::Engine;

/// While another request decodes, or is about to, one prompt gets a step's budget divided by this. Their tokens then
/// come that much more often.
const PREFILL_SHARES: usize = 4;

struct Prompt<'a> {
    tenant: &'a str,
    remaining: usize,
}

impl Engine<'_> {
    /// The most rows that each request may add to the next step.
    pub(super) fn schedule_rows(&mut self) -> Result<Vec<usize>> {
        let mut members = self.candidates()?;
        self.limit_adjustments(&mut members);
        let (prefilling, decoding): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|&index| self.running[index].is_prefilling());
        let mut rows = vec![0; self.running.len()];
        for index in decoding {
            rows[index] = self.running[index].rows_ready().min(1 + self.running[index].drafts.len());
        }

        let prompt = |&index: &usize| {
            let request = &self.running[index];
            Prompt { tenant: &request.tenant, remaining: request.rows_ready() }
        };
        let prompts = Vec::from_iter(prefilling.iter().map(prompt));
        let mut budget =
            self.budget.min(self.limits.backend_config.max_num_batched_tokens - rows.iter().sum::<usize>());
        if let Some(chunk_size) = &mut self.chunk_size {
            budget = chunk_size.limit(budget, prompts.iter().map(|prompt| prompt.remaining).sum());
        }
        let share = (budget / PREFILL_SHARES).max(PAGE_TOKENS);
        let any_decodes = self.running.iter().any(|request| !request.is_prefilling() && request.rows_ready() > 0);
        let max_each =
            if any_decodes || prompts.iter().any(|prompt| prompt.remaining <= share) { share } else { budget };
        for (index, granted) in prefilling.iter().zip(divide(budget, max_each, &prompts)) {
            rows[*index] = granted;
        }
        self.keep_images_whole(&prefilling, &mut rows);
        Ok(rows)
    }

    /// A chunk that would end within the bidirectional image that it starts with takes all of that. Where the step has
    /// no room for the excess, the other prompts wait.
    fn keep_images_whole(&self, prefilling: &[usize], rows: &mut [usize]) {
        let max = self.limits.backend_config.max_num_batched_tokens;
        for &index in prefilling {
            let Some(whole) = self.running[index].rows_to_finish_image(rows[index]) else { continue };
            rows[index] = whole;
            if rows.iter().sum::<usize>() > max {
                prefilling.iter().for_each(|&other| rows[other] = 0);
                rows[index] = whole.min(max - rows.iter().sum::<usize>());
            }
        }
    }

    /// The requests that are ready, but for those that wait for another to compute their prefix.
    fn candidates(&mut self) -> Result<Vec<usize>> {
        let mut members: Vec<usize> = Vec::new();
        for index in 0..self.running.len() {
            let Some(request) = self.running.get_mut(index) else { break };
            if !request.has_slot || request.deferred || !request.logits_processors.is_ready() {
                continue;
            }
            if request.awaits_prefix {
                request.match_prefix(&mut self.cache);
                self.reserve(index)?;
            }
            let Some((earlier, [request, ..])) = self.running.split_at_mut_checked(index) else { break };
            if !request.has_images_ready() {
                continue;
            }
            let mut leaders = members.iter().map(|&member| &earlier[member]).filter(|it| it.is_prefilling());
            request.awaits_prefix =
                self.limits.reuses_prefixes && !request.has_started() && leaders.any(|it| request.should_await(it));
            if !request.awaits_prefix {
                members.push(index);
            }
        }
        Ok(members)
    }

    /// If a step has no room for the penalties and biases of all `members`, they take turns.
    fn limit_adjustments(&mut self, members: &mut Vec<usize>) {
        let mut room = LogitsProcessing::max_adjustments(&self.limits.backend_config, self.limits.unpadded_vocab);
        members.sort_by_key(|&index| Reverse(self.running[index].steps_left_out));
        members.retain(|&index| {
            let request = &mut self.running[index];
            let left = room.checked_sub(request.logits_processors.adjustments());
            room = left.unwrap_or(room);
            request.steps_left_out = if left.is_some() { 0 } else { request.steps_left_out + 1 };
            left.is_some()
        });
        members.sort_unstable();
    }
}

/// The rows of each prompt. The prompts are in order of age.
fn divide(mut budget: usize, max_each: usize, prompts: &[Prompt]) -> Vec<usize> {
    let wanted = |index: usize| prompts[index].remaining.min(max_each);
    let mut tenants: Vec<Vec<usize>> = Vec::new();
    for (index, prompt) in prompts.iter().enumerate() {
        match tenants.iter_mut().find(|own| prompts[own[0]].tenant == prompt.tenant) {
            Some(own) => own.push(index),
            None => tenants.push(vec![index]),
        }
    }
    // Every share is then at least one row.
    tenants.truncate(budget);
    // What a tenant leaves of its share goes to those that want more.
    tenants.sort_by_cached_key(|own| own.iter().copied().map(wanted).sum::<usize>());
    let mut rows = vec![0; prompts.len()];
    for (sharers, mut own) in (1..=tenants.len()).rev().zip(tenants) {
        let (share, oldest) = (budget / sharers, own[0]);
        rows[oldest] = wanted(oldest).min(share.div_ceil(2));
        let mut left = share - rows[oldest];
        own.sort_by_key(|&index| prompts[index].remaining);
        for index in own {
            let more = left.min(wanted(index) - rows[index]);
            rows[index] += more;
            left -= more;
        }
        budget -= share - left;
    }
    rows
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn no_row_is_wasted_the_oldest_advances_and_each_tenant_has_its_share(
            prompts in vec((0..4usize, 1..600usize), 1..12),
            (budget, max_each) in (1..600usize, 1..600usize),
        ) {
            let names = ["a", "b", "c", "d"];
            let prompts = Vec::from_iter(prompts.into_iter().map(|(key, remaining)| Prompt { tenant: names[key], remaining }));
            let rows = divide(budget, max_each, &prompts);
            let wanted = Vec::from_iter(prompts.iter().map(|prompt| prompt.remaining.min(max_each)));
            prop_assert!(rows[0] > 0 && rows.iter().zip(&wanted).all(|(rows, wanted)| rows <= wanted));
            prop_assert_eq!(rows.iter().sum::<usize>(), budget.min(wanted.iter().sum()));

            let total = |of: &[usize], name: &str| -> usize {
                prompts.iter().zip(of).filter(|(prompt, _)| prompt.tenant == name).map(|(_, rows)| rows).sum()
            };
            let share = budget / names.iter().filter(|name| total(&wanted, name) > 0).count();
            prop_assert!(names.iter().all(|name| total(&rows, name) >= total(&wanted, name).min(share)));
        }
    }
}
