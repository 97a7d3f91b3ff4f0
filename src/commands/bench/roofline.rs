//! A memory-bandwidth roofline: the least time in which the hardware could run the decode steps that were measured.

use serde::Serialize;

use super::health::{Bandwidths, Phase, Reads};

/// Means over the decode steps.
#[derive(Debug, Serialize)]
pub struct Roofline {
    pub device_bytes_per_step: f64,
    pub missed_bytes_per_step: f64,
    /// Steps a second, which is tokens a second for each stream. `None` if a bandwidth is unknown.
    pub decode_tok_s: Option<f64>,
}

impl Roofline {
    /// From the mean over a model's stages to a step that passes all of them.
    pub fn through(self, stages: f64) -> Self {
        Self {
            device_bytes_per_step: self.device_bytes_per_step * stages,
            missed_bytes_per_step: self.missed_bytes_per_step * stages,
            decode_tok_s: self.decode_tok_s.map(|rate| rate / stages),
        }
    }
}

/// A step reads its bytes from the device's memory, and then the bus and the CPU together work off its misses.
/// `None` if no worker decoded.
pub fn roofline(workers: impl Iterator<Item = (Reads, Bandwidths, Phase)>) -> Option<Roofline> {
    let (mut steps, mut device, mut missed, mut seconds) = (0.0, 0.0, 0.0, Some(0.0));
    for (reads, bandwidths, decode) in workers.filter(|(.., decode)| decode.steps > 0.0) {
        let (read, moved) = (device_bytes(&reads, &decode), decode.experts.pulled_bytes + decode.experts.cpu_bytes);
        (steps, device, missed) = (steps + decode.steps, device + read, missed + moved);
        seconds = seconds.and_then(|so_far| {
            let missing = if moved > 0.0 { moved / (bandwidths.bus? + bandwidths.cpu?) } else { 0.0 };
            Some(so_far + read / bandwidths.memory? + missing)
        });
    }
    (steps > 0.0).then(|| Roofline {
        device_bytes_per_step: device / steps,
        missed_bytes_per_step: missed / steps,
        decode_tok_s: seconds.map(|seconds| steps / seconds),
    })
}

fn device_bytes(reads: &Reads, decode: &Phase) -> f64 {
    let mut experts = decode.experts.uses();
    if experts == 0.0 && reads.experts > 0 {
        // The device keeps no count, so take the streams to choose evenly and independently. For one, that is exact.
        let passed_over = 1.0 - reads.experts_per_token as f64 / reads.experts as f64;
        experts = decode.steps * reads.experts as f64 * (1.0 - passed_over.powf(decode.tokens / decode.steps));
    }
    decode.steps * reads.dense_bytes as f64
        + experts * reads.expert_bytes as f64
        + decode.context_tokens * reads.kv_bytes_per_token as f64
        + decode.tokens * reads.state_bytes_per_sequence as f64
}

#[cfg(test)]
mod tests {
    use super::{super::health::Experts, *};

    const READS: Reads = Reads {
        dense_bytes: 1000,
        expert_bytes: 100,
        experts: 8,
        experts_per_token: 4,
        kv_bytes_per_token: 2,
        state_bytes_per_sequence: 30,
    };
    const GPU: Bandwidths = Bandwidths { memory: Some(14_700.0), bus: Some(400.0), cpu: Some(1600.0) };

    #[test]
    fn misses_add_their_time_on_the_bus_and_the_cpu() {
        let experts = Experts { hits: 20.0, pulls: 5.0, cpu_runs: 15.0, pulled_bytes: 500.0, cpu_bytes: 1500.0 };
        let decode = Phase { steps: 10.0, tokens: 10.0, context_tokens: 200.0, experts };
        let found = roofline([(READS, GPU, decode)].into_iter()).unwrap();
        assert_eq!((found.device_bytes_per_step, found.missed_bytes_per_step), (1470.0, 200.0));
        assert_eq!(found.decode_tok_s, Some(5.0));
        let unknown = Bandwidths { cpu: None, ..GPU };
        assert_eq!(roofline([(READS, unknown, decode)].into_iter()).unwrap().decode_tok_s, None);
    }

    #[test]
    fn two_streams_share_dense_weights_and_some_experts() {
        let decode = Phase { steps: 10.0, tokens: 20.0, ..Phase::default() };
        let cpu = Bandwidths { memory: Some(16_600.0), ..Bandwidths::default() };
        let idle = (READS, Bandwidths::default(), Phase::default());
        let found = roofline([(READS, cpu, decode), idle].into_iter()).unwrap();
        assert_eq!((found.device_bytes_per_step, found.decode_tok_s), (1000.0 + 600.0 + 60.0, Some(10.0)));
        assert!(roofline([idle].into_iter()).is_none());
    }
}
