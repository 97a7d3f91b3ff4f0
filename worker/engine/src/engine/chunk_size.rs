//! Adaptive chunked prefill for a CPU. A new request cannot join a step that has begun, and a full one takes seconds.
//!
//! A step of one page costs at least what every step does, which is to read the weights. A step may last twice as long
//! as the quickest, so that no more than half its time goes to that, even where experts are read from disk.

use std::time::Duration;

use spillway_ir::PAGE_TOKENS;

/// No step is shortened that takes less than this.
const TARGET_STEP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ChunkSize {
    /// Unset until a step first cannot hold all that there is to prefill.
    rows: Option<usize>,
    quickest: Option<Duration>,
}

impl ChunkSize {
    /// How many of the `allowed` prompt tokens a step should take, with `remaining` of them waiting.
    pub fn limit(&mut self, allowed: usize, remaining: usize) -> usize {
        if remaining > allowed {
            self.rows.get_or_insert(PAGE_TOKENS);
        }
        self.rows.map_or(allowed, |rows| rows.min(allowed))
    }

    /// Learns from a step with this many prompt tokens.
    pub fn time(&mut self, rows: usize, elapsed: Duration) {
        if self.rows.is_none() || rows < PAGE_TOKENS {
            return;
        }
        let quickest = self.quickest.map_or(elapsed, |quickest| quickest.min(elapsed));
        let growth = TARGET_STEP.max(2 * quickest).as_secs_f64() / elapsed.as_secs_f64().max(1e-6);
        let pages = (rows as f64 * growth / PAGE_TOKENS as f64).round() as usize;
        (self.rows, self.quickest) = (Some(pages.max(1).saturating_mul(PAGE_TOKENS)), Some(quickest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that a long prompt settles at, where a step costs these seconds in any case and for each page.
    fn settled(fixed: f64, per_page: f64) -> usize {
        let mut size = ChunkSize::default();
        for _ in 0..10 {
            let rows = size.limit(512, 4000);
            size.time(rows, Duration::from_secs_f64(fixed + per_page * (rows / PAGE_TOKENS) as f64));
        }
        size.limit(512, 4000)
    }

    #[test]
    fn steps_shrink_only_where_they_are_slow_and_little_is_lost_by_it() {
        assert_eq!(settled(0.02, 0.6), 128, "bound by arithmetic");
        assert_eq!(settled(0.01, 0.05), 512, "quick");
        assert_eq!(settled(9.0, 0.6), 512, "bound by reading experts from disk");
    }

    #[test]
    fn prompts_that_fit_in_a_step_are_not_cut_to_take_a_measurement() {
        let mut size = ChunkSize::default();
        size.time(500, Duration::from_secs(5));
        assert_eq!([size.limit(512, 512), size.limit(512, 513)], [512, 64]);
    }
}
