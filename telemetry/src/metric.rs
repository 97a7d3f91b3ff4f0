//! Every metric: its name, labels, help and buckets.
//!
//! Record one as `metrics::counter!(metric::MIGRATIONS, "cause" => "drain").increment(1)`. That looks the series up, so
//! keep the handle where it is used for every token or step. A label takes only the values listed here, and a `model`
//! only what [`model`] returns.

use std::sync::{Mutex, OnceLock, PoisonError};

use metrics::Label;

use crate::Role;

const MAX_MODELS: usize = 64;
const MAX_MODEL_CHARS: usize = 128;

const WAITS: &[f64] = &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120., 300.];
const GAPS: &[f64] = &[0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10., 30.];

const OUTCOMES: &[&str] = &["ok", "cancelled", "invalid", "overloaded", "unavailable", "failed"];
const DRAFTERS: &[&str] = &["lookup", "head"];
const TIERS: &[&str] = &["ram", "disk"];
const HEALTHS: &[&str] = &["loading", "ok", "degraded", "unavailable"];

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

pub(crate) struct Family {
    pub name: &'static str,
    pub kind: Kind,
    /// `None` if every role has it, with its name as a label.
    role: Option<Role>,
    help: &'static str,
    by_model: bool,
    /// The label that follows `model`, and its values.
    label: Option<(&'static str, &'static [&'static str])>,
}

macro_rules! families {
    (@has) => { false };
    (@has $model:ident) => { true };
    (@label) => { None };
    (@label $label:literal $values:expr) => { Some(($label, $values)) };
    (@role All) => { None };
    (@role $role:ident) => { Some(Role::$role) };
    ($($role:ident {$(
        #[doc = $help:literal]
        $constant:ident = $name:literal, $kind:expr $(, by $model:ident)? $(, $label:literal in $values:expr)?;
    )*})*) => {
        $($(#[doc = $help] pub const $constant: &str = $name;)*)*
        pub(crate) const FAMILIES: &[Family] = &[$($(Family {
            name: $name,
            kind: $kind,
            role: families!(@role $role),
            help: $help.trim_ascii(),
            by_model: families!(@has $($model)?),
            label: families!(@label $($label $values)?),
        },)*)*];
    };
}

families! {
    All {
        /// Lines that were not printed because nobody read them in time.
        LOG_LINES_DROPPED = "spillway_log_lines_dropped_total", Kind::Counter;
    }
    Gateway {
        /// Time from a request's arrival to its first token.
        TIME_TO_FIRST_TOKEN = "spillway_time_to_first_token_seconds", Kind::Histogram(WAITS);
        /// Time from one token of a request to the next.
        TIME_BETWEEN_TOKENS = "spillway_time_between_tokens_seconds", Kind::Histogram(GAPS);
        /// Requests that have ended.
        REQUESTS = "spillway_requests_total", Kind::Counter, by model, "outcome" in OUTCOMES;
        /// Tokens in prompts, cached ones included.
        PROMPT_TOKENS = "spillway_prompt_tokens_total", Kind::Counter;
        /// Tokens in prompts that a worker had cached.
        CACHED_PROMPT_TOKENS = "spillway_cached_prompt_tokens_total", Kind::Counter;
        /// Tokens generated.
        GENERATED_TOKENS = "spillway_generated_tokens_total", Kind::Counter;
        /// Requests that are queued or running.
        ACTIVE_REQUESTS = "spillway_active_requests", Kind::Gauge;
        /// Requests submitted again because the scheduler was lost.
        RESUBMISSIONS = "spillway_resubmissions_total", Kind::Counter;
    }
    Scheduler {
        /// Requests that wait for a worker.
        QUEUED_REQUESTS = "spillway_queued_requests", Kind::Gauge, by model;
        /// Requests in a worker's batch.
        RUNNING_REQUESTS = "spillway_running_requests", Kind::Gauge, by model;
        /// Time that a request waited for a worker.
        QUEUE_WAIT = "spillway_queue_wait_seconds", Kind::Histogram(WAITS);
        /// Workers that are attached or expected.
        WORKERS = "spillway_workers", Kind::Gauge, by model, "health" in HEALTHS;
        /// Groups of workers that split a model by layers. Each is as healthy as its worst stage.
        GROUPS = "spillway_groups", Kind::Gauge, by model, "health" in HEALTHS;
        /// Requests taken from a worker that was lost or was draining, to resume on another.
        MIGRATIONS = "spillway_migrations_total", Kind::Counter, "cause" in &["lost", "drain"];
        /// Requests queued again to make room in a KV cache.
        PREEMPTIONS = "spillway_preemptions_total", Kind::Counter;
        /// 1 while this scheduler serves, and 0 while it stands by.
        LEADER = "spillway_leader", Kind::Gauge;
    }
    Worker {
        /// Pages of the KV cache.
        KV_PAGES = "spillway_kv_pages", Kind::Gauge, "state" in &["running", "cached", "free"];
        /// Prompt tokens looked up in the prefix cache.
        PREFIX_QUERIED_TOKENS = "spillway_prefix_queried_tokens_total", Kind::Counter;
        /// Prompt tokens found in the prefix cache.
        PREFIX_HIT_TOKENS = "spillway_prefix_hit_tokens_total", Kind::Counter;
        /// Bytes of evicted prefixes that are kept.
        PREFIX_TIER_BYTES = "spillway_prefix_tier_bytes", Kind::Gauge, "tier" in TIERS;
        /// Bytes of evicted prefixes that requests have taken back.
        PREFIX_RESTORED_BYTES = "spillway_prefix_restored_bytes_total", Kind::Counter, "tier" in TIERS;
        /// Tiles of images whose rows were needed.
        IMAGE_TILES = "spillway_image_tiles_total", Kind::Counter, "source" in &["tower", "cache"];
        /// Experts that were in device memory when needed.
        EXPERT_HITS = "spillway_expert_hits_total", Kind::Counter;
        /// Experts that were not in device memory when needed.
        EXPERT_MISSES = "spillway_expert_misses_total", Kind::Counter, "served_by" in &["bus", "cpu"];
        /// Bytes of experts pulled over the bus.
        PCIE_BYTES = "spillway_pcie_bytes_total", Kind::Counter;
        /// Bytes of experts that the CPU computed in the device's stead.
        CPU_EXPERT_BYTES = "spillway_cpu_expert_bytes_total", Kind::Counter;
        /// Bytes of experts that were read from disk, as neither cache had them.
        EXPERT_DISK_BYTES = "spillway_expert_disk_bytes_total", Kind::Counter;
        /// Operations that run on a slower kernel because a faster one failed.
        KERNEL_FALLBACKS = "spillway_kernel_fallbacks", Kind::Gauge;
        /// 1 for the worker's present health, and 0 for the others.
        WORKER_HEALTH = "spillway_worker_health", Kind::Gauge, "health" in HEALTHS;
        /// Steps run.
        STEPS = "spillway_steps_total", Kind::Counter, "phase" in &["prefill", "decode"];
        /// Tokens drafted for speculative decoding.
        DRAFTED_TOKENS = "spillway_drafted_tokens_total", Kind::Counter, "source" in DRAFTERS;
        /// Drafted tokens that were accepted.
        ACCEPTED_DRAFTS = "spillway_accepted_drafts_total", Kind::Counter, "source" in DRAFTERS;
    }
}

static ROLE: OnceLock<Role> = OnceLock::new();
static MODELS: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

/// The `model` label for a name on model metadata, or for "" where the model is not known. Never pass a client's text.
/// The first call for a name starts its series at zero, so call it as soon as the model is known.
pub fn model(name: &str) -> &'static str {
    let plain = |letter: char| if letter.is_control() || matches!(letter, '"' | '\\') { '_' } else { letter };
    let label = || name.chars().take(MAX_MODEL_CHARS).map(plain);
    let mut models = MODELS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = models.iter().find(|known| known.chars().eq(label())) {
        return known;
    }
    if models.len() >= MAX_MODELS {
        return "other";
    }
    let label = &*label().collect::<String>().leak();
    models.push(label);
    own_families().filter(|family| family.by_model).for_each(|family| family.start(label));
    label
}

/// Describes the role's metrics to the recorder, and starts each at zero.
pub(crate) fn declare(role: Role) {
    ROLE.get_or_init(|| role);
    own_families().for_each(|family| family.start(""));
}

/// Sets the role's gauges to zero, for a scheduler that no longer leads.
pub fn clear_gauges() {
    let models = MODELS.lock().unwrap_or_else(PoisonError::into_inner);
    for family in own_families().filter(|family| matches!(family.kind, Kind::Gauge)) {
        let series = models.iter().chain(&[""]).flat_map(|model| family.series(model));
        series.for_each(|labels| metrics::gauge!(family.name, labels).set(0));
    }
}

fn own_families() -> impl Iterator<Item = &'static Family> {
    FAMILIES.iter().filter(|family| ROLE.get().is_some_and(|own| family.role.is_none_or(|role| role == *own)))
}

/// Keeps the roles' series of one family apart in a scrape that holds them all.
pub(crate) fn role_label() -> Option<Label> {
    ROLE.get().map(|role| Label::new("role", role.name()))
}

impl Family {
    /// The labels of each of a model's series.
    fn series(&self, model: &'static str) -> Vec<Vec<Label>> {
        let mut common = Vec::from_iter(self.by_model.then(|| Label::new("model", model)));
        common.extend(role_label().filter(|_| self.role.is_none()));
        let Some((key, values)) = self.label else { return vec![common] };
        values.iter().map(|value| [&common[..], &[Label::new(key, *value)]].concat()).collect()
    }

    fn start(&self, model: &'static str) {
        let Self { name, help, .. } = *self;
        for labels in self.series(model) {
            match self.kind {
                Kind::Counter => drop(metrics::counter!(description: help, name, labels)),
                Kind::Gauge => drop(metrics::gauge!(description: help, name, labels)),
                Kind::Histogram(_) => drop(metrics::histogram!(description: help, name, labels)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn model_labels_are_plain_and_few() {
        assert_eq!(model("a\"b\\\n} 1/é"), "a_b__} 1/é");
        assert_eq!(model(&"é".repeat(1000)).chars().count(), MAX_MODEL_CHARS);
        let labels: std::collections::HashSet<_> = (0..1000).map(|number| model(&number.to_string())).collect();
        assert_eq!(labels.len(), MAX_MODELS - 2 + 1);
        assert_eq!((model("0"), model("999")), ("0", "other"));
    }

    #[test]
    fn the_manual_names_every_metric() {
        let manual = include_str!("../../docs/monitoring.md");
        for Family { name, label, .. } in FAMILIES {
            let row = manual.lines().find(|row| row.starts_with(&format!("| `{name}`"))).expect(name);
            assert!(label.iter().flat_map(|label| label.1).all(|value| row.contains(value)), "{row}");
        }
    }
}
