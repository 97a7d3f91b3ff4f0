//! The cost model of H2D fetches and of the CPU, as measured while serving.

use super::latency::Latency;
use crate::compile::abi::Costs;

/// What each token after the first adds to an expert on the CPU, as a share of reading it. In decode it is only the
/// first guess.
const CPU_EXTRA_TOKEN: f32 = 0.2;
/// Nanoseconds that neither side's clock sees: from posting a job to the CPU, and from its end to the device.
const HANDOFF: f32 = 5000.0;
const FILL_SHARE: f32 = 1.0 / 8.0;

/// Running totals of bytes and the time they took.
#[derive(Debug, Clone, Copy, Default)]
pub struct TimedBytes {
    pub bytes: u64,
    pub nanoseconds: u64,
}

/// Nanoseconds for a byte.
#[derive(Debug, Clone, Copy)]
pub struct Rate {
    pub now: f32,
    best: f32,
    seen: TimedBytes,
}

impl Rate {
    pub fn new(guess: f32) -> Self {
        Self { now: guess, best: guess, seen: TimedBytes::default() }
    }

    /// Takes in one step. A path that went unused drifts back to its best, so that a bad spell does not bar it for
    /// good.
    pub fn observe(&mut self, timed_bytes: TimedBytes, weight: f32) {
        let (bytes, time) = (timed_bytes.bytes - self.seen.bytes, timed_bytes.nanoseconds - self.seen.nanoseconds);
        self.seen = timed_bytes;
        if bytes == 0 {
            self.now += 0.1 * weight * (self.best - self.now);
            return;
        }
        self.now += weight * (time as f32 / bytes as f32 - self.now);
        self.best = self.best.min(self.now);
    }
}

pub struct Rates {
    /// Copies by the device's copy engine, measured while loading.
    pub copy: f32,
    pub fetch: Latency,
    pub cpu_in_decode: Latency,
    pub cpu_in_prefill: Rate,
}

impl Rates {
    pub fn new(copy: f32, cpu_threads: usize) -> Self {
        let cpu = 1.0 / (6.0 * cpu_threads.clamp(1, 8) as f32);
        Self {
            copy,
            fetch: Latency::new([copy, 0.0]),
            cpu_in_decode: Latency::new([cpu, CPU_EXTRA_TOKEN * cpu]),
            cpu_in_prefill: Rate::new(cpu),
        }
    }

    pub fn costs(&self, now: u32) -> Costs {
        let [fetch_start, fetch_byte, hit_byte] = self.fetch.terms();
        let [cpu_start, cpu_byte, cpu_extra_byte] = self.cpu_in_decode.terms();
        Costs {
            fetch_start,
            fetch_byte,
            hit_byte,
            cpu_start: cpu_start + HANDOFF,
            cpu_byte,
            cpu_extra_byte,
            fill_share: FILL_SHARE,
            now,
        }
    }
}

/// An expert's bytes, counted again in part for each further token.
pub fn cpu_work(bytes: usize, tokens: usize) -> f32 {
    bytes as f32 * (1.0 + CPU_EXTRA_TOKEN * tokens.saturating_sub(1) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_follows_a_slowdown_and_is_tried_again_when_unused() {
        let (mut rate, mut timed_bytes) = (Rate::new(0.01), TimedBytes::default());
        for _ in 0..60 {
            timed_bytes = TimedBytes { bytes: timed_bytes.bytes + 1000, nanoseconds: timed_bytes.nanoseconds + 500 };
            rate.observe(timed_bytes, 0.1);
        }
        assert!((rate.now - 0.5).abs() < 0.01, "{}", rate.now);
        (0..800).for_each(|_| rate.observe(timed_bytes, 0.1));
        assert!(rate.now < 0.011, "{}", rate.now);
    }
}
