//! The worker's metrics, taken from its reports and its status.

use metrics::{Counter, Gauge, counter, gauge};
use spillway_proto::{Health, Report};
use spillway_telemetry::metric;

/// A counter's name, its label if it has one, and where a report gives its total.
type CounterSpec = (&'static str, Option<(&'static str, &'static str)>, fn(&Report) -> Option<u64>);

const COUNTERS: [CounterSpec; 13] = [
    (metric::PREFIX_QUERIED_TOKENS, None, |report| Some(report.cache?.prompt_tokens)),
    (metric::PREFIX_HIT_TOKENS, None, |report| Some(report.cache?.cached_tokens)),
    (metric::EXPERT_HITS, None, |report| Some(report.experts?.hits)),
    (metric::EXPERT_MISSES, Some(("served_by", "bus")), |report| Some(report.experts?.pulls)),
    (metric::EXPERT_MISSES, Some(("served_by", "cpu")), |report| Some(report.experts?.cpu_runs)),
    (metric::PCIE_BYTES, None, |report| Some(report.experts?.pulled_bytes)),
    (metric::CPU_EXPERT_BYTES, None, |report| Some(report.experts?.cpu_bytes)),
    (metric::STEPS, Some(("phase", "prefill")), |report| Some(report.work?.prefill?.steps)),
    (metric::STEPS, Some(("phase", "decode")), |report| Some(report.work?.decode?.steps)),
    (metric::DRAFTED_TOKENS, Some(("source", "lookup")), |report| Some(report.work?.lookup_drafts?.drafted)),
    (metric::DRAFTED_TOKENS, Some(("source", "head")), |report| Some(report.work?.head_drafts?.drafted)),
    (metric::ACCEPTED_DRAFTS, Some(("source", "lookup")), |report| Some(report.work?.lookup_drafts?.accepted)),
    (metric::ACCEPTED_DRAFTS, Some(("source", "head")), |report| Some(report.work?.head_drafts?.accepted)),
];

/// Follows one stream's reports. Their totals start over with each stream, and the counters must not.
pub struct WorkerMetrics {
    /// Each with the total that it has counted.
    counters: [(Counter, u64); COUNTERS.len()],
    /// Running, cached and free.
    pages: [Gauge; 3],
    capacity: u32,
    pub disk_read_bytes: Counter,
}

impl WorkerMetrics {
    /// `start` has the totals from before the stream.
    pub fn new(capacity: u32, start: &Report) -> Self {
        let counter = |(name, label, total): CounterSpec| (counter!(name, label.as_slice()), total(start).unwrap_or(0));
        let pages = ["running", "cached", "free"].map(|state| gauge!(metric::KV_PAGES, "state" => state));
        let disk_read_bytes = counter!(metric::EXPERT_DISK_BYTES);
        let worker_metrics = Self { counters: COUNTERS.map(counter), pages, capacity, disk_read_bytes };
        worker_metrics.set_pages(0, 0);
        worker_metrics
    }

    pub fn observe(&mut self, report: &Report) {
        for ((counter, counted), (.., total)) in self.counters.iter_mut().zip(COUNTERS) {
            if let Some(total) = total(report) {
                counter.increment(total.saturating_sub(std::mem::replace(counted, total)));
            }
        }
        if let Some(cache) = report.cache {
            self.set_pages(cache.running_pages, cache.cached_pages);
        }
    }

    fn set_pages(&self, running: u32, cached: u32) {
        let counts = [running, cached, self.capacity.saturating_sub(running + cached)];
        self.pages.iter().zip(counts).for_each(|(gauge, count)| gauge.set(count));
    }
}

/// Requests and cached prefixes end with the stream.
impl Drop for WorkerMetrics {
    fn drop(&mut self) {
        self.set_pages(0, 0);
    }
}

pub fn health(now: Health) {
    for health in [Health::Loading, Health::Ok, Health::Degraded, Health::Unavailable] {
        gauge!(metric::WORKER_HEALTH, "health" => health.label()).set(u8::from(health == now));
    }
}
