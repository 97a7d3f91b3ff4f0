//! The latency of a layer's experts on the device or on the CPU, as a constant plus a rate for each of two sizes.
//!
//! It is fitted online by non-negative least squares, over exponentially weighted moments. A decode job is so small
//! that a mean rate would not do: on the CPU, the constant is about as long as one expert.

use std::array::from_fn;

use crate::compile::abi::Moments;

/// The jobs after which one's weight in the moments has halved.
const HALF_LIFE_JOBS: f64 = 500.0;
/// A path that went unused for this many steps drifts back to its best, so that a bad spell does not bar it for good.
const IDLE_STEPS: u32 = 8;
const DRIFT: f64 = 0.01;
/// Sweeps of coordinate descent in a step. Each step starts from the last one's fit.
const SWEEPS: usize = 16;

/// One value for the constant, and for each size.
type Terms = [f64; 3];

fn dot(a: Terms, b: Terms) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

impl Moments {
    /// Those of one job.
    pub fn of(bytes: [usize; 2], t: u64) -> Self {
        let [x, y] = bytes.map(|bytes| bytes.div_ceil(1024) as u64);
        Self::from_array([1, x, y, x * x, x * y, y * y, t, x * t, y * t])
    }

    pub fn from_array([jobs, x, y, xx, xy, yy, t, xt, yt]: [u64; 9]) -> Self {
        Self { jobs, x, y, xx, xy, yy, t, xt, yt }
    }

    pub fn to_array(self) -> [u64; 9] {
        [self.jobs, self.x, self.y, self.xx, self.xy, self.yy, self.t, self.xt, self.yt]
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Latency {
    /// Nanoseconds, and nanoseconds for a KiB.
    fit: Terms,
    best: Terms,
    /// The normal equations: `gram · fit = times`.
    gram: [Terms; 3],
    times: Terms,
    seen: Moments,
    idle_steps: u32,
}

impl Latency {
    /// From a guess of the nanoseconds for a byte of each size.
    pub fn new(rates: [f32; 2]) -> Self {
        let fit = [0.0, 1024.0 * f64::from(rates[0]), 1024.0 * f64::from(rates[1])];
        Self { fit, best: fit, gram: [[0.0; 3]; 3], times: [0.0; 3], seen: Moments::default(), idle_steps: 0 }
    }

    /// The constant in nanoseconds, and the nanoseconds for a byte of each size.
    pub fn terms(&self) -> [f32; 3] {
        [self.fit[0], self.fit[1] / 1024.0, self.fit[2] / 1024.0].map(|term| term as f32)
    }

    /// Takes in the running sums after a step.
    pub fn observe(&mut self, sums: Moments) {
        let (now, before) = (sums.to_array(), self.seen.to_array());
        let [jobs, x, y, xx, xy, yy, t, xt, yt] = from_fn(|i| now[i].wrapping_sub(before[i]) as f64);
        if jobs == 0.0 {
            self.idle_steps = self.idle_steps.saturating_add(1);
            if self.idle_steps >= IDLE_STEPS {
                self.fit = from_fn(|i| self.fit[i] + DRIFT * (self.best[i] - self.fit[i]));
                self.gram = self.gram.map(|row| row.map(|moment| (1.0 - DRIFT) * moment));
                self.times = self.gram.map(|row| dot(row, self.fit));
            }
            return;
        }
        (self.seen, self.idle_steps) = (sums, 0);
        let kept = (-jobs / HALF_LIFE_JOBS).exp2();
        let follow = |moments: Terms, sums: Terms| from_fn(|i| kept * moments[i] + sums[i]);
        let gram = [[jobs, x, y], [x, xx, xy], [y, xy, yy]];
        self.gram = from_fn(|row| follow(self.gram[row], gram[row]));
        self.times = follow(self.times, [t, xt, yt]);
        // The first size leads, so that it takes the blame where jobs are too alike to tell the terms apart.
        for term in [1, 0, 2].into_iter().cycle().take(3 * SWEEPS) {
            let row = self.gram[term];
            if row[term] > f64::EPSILON {
                self.fit[term] = (self.fit[term] + (self.times[term] - dot(row, self.fit)) / row[term]).max(0.0);
            }
        }
        let recent_jobs = self.gram[0];
        if dot(self.fit, recent_jobs) < dot(self.best, recent_jobs) {
            self.best = self.fit;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPERT: usize = 3 << 20;

    /// Runs steps of 40 jobs, whose times are off by up to a fifth.
    fn run(latency: &mut Latency, steps: usize, [start, first, further]: [f32; 3], max_experts: usize) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sums = latency.seen.to_array();
        for _ in 0..steps {
            for _ in 0..40 {
                let bytes = [random.usize(1..=max_experts), random.usize(0..3)].map(|count| count * EXPERT);
                let time = (start + first * bytes[0] as f32 + further * bytes[1] as f32) * (0.8 + 0.4 * random.f32());
                let job = Moments::of(bytes, time as u64).to_array();
                sums = from_fn(|i| sums[i].wrapping_add(job[i]));
            }
            latency.observe(Moments::from_array(sums));
        }
    }

    fn assert_near(found: f32, wanted: f32) {
        assert!((found / wanted - 1.0).abs() < 0.15, "{found} is not {wanted}");
    }

    #[test]
    fn the_fit_finds_each_term_and_follows_a_change_though_the_sums_wrap() {
        let mut latency = Latency { seen: Moments::from_array([u64::MAX - 1000; 9]), ..Latency::new([0.02, 0.0]) };
        for (steps, wanted) in [(20, [30_000.0, 0.009, 0.004]), (120, [50_000.0, 0.02, 0.01])] {
            run(&mut latency, steps, wanted, 6);
            latency.terms().into_iter().zip(wanted).for_each(|(found, wanted)| assert_near(found, wanted));
        }
    }

    #[test]
    fn jobs_of_one_size_give_its_time_and_no_free_bytes() {
        let mut latency = Latency::new([0.02, 0.0]);
        run(&mut latency, 500, [12_000.0, 0.02, 0.0], 1);
        let [start, byte, _] = latency.terms();
        assert_near(start + byte * EXPERT as f32, 12_000.0 + 0.02 * EXPERT as f32);
        assert!(byte > 0.015, "{byte}");
    }

    #[test]
    fn a_path_that_was_slow_is_tried_again_when_unused() {
        let mut latency = Latency::new([0.01, 0.0]);
        run(&mut latency, 60, [0.0, 0.5, 0.0], 6);
        assert_near(latency.terms()[1], 0.5);
        (0..800).for_each(|_| latency.observe(latency.seen));
        assert_near(latency.terms()[1], 0.01);
    }
}
