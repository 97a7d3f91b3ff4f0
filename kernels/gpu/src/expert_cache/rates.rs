//! The cost model of H2D fetches and of the CPU, as measured while serving.

use super::latency::Latency;
use crate::compile::abi::Costs;

/// What each token after the first adds to an expert on the CPU, as a share of reading it, until that has been
/// measured.
const CPU_EXTRA_TOKEN: f32 = 0.2;
/// Nanoseconds that neither side's clock sees: from posting a job to the CPU, and from its end to the device.
const HANDOFF: f32 = 5000.0;
const FILL_SHARE: f32 = 1.0 / 8.0;

pub struct Rates {
    /// Copies by the device's copy engine, measured while loading.
    pub copy: f32,
    pub fetch: Latency,
    pub cpu_in_decode: Latency,
    pub cpu_in_prefill: Latency,
}

impl Rates {
    pub fn new(copy: f32, cpu_threads: usize) -> Self {
        let cpu = 1.0 / (6.0 * cpu_threads.clamp(1, 8) as f32);
        let on_cpu = Latency::new([cpu, CPU_EXTRA_TOKEN * cpu]);
        Self { copy, fetch: Latency::new([copy, 0.0]), cpu_in_decode: on_cpu, cpu_in_prefill: on_cpu }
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
