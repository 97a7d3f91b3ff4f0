//! The parts of `/health` that a measurement reads.

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Health {
    pub status: String,
    pub reason: Option<String>,
    pub remedy: Option<String>,
    pub model: Option<String>,
    pub max_model_len: Option<u32>,
    pub vocab_size: Option<u32>,
    pub workers: Vec<Worker>,
}

#[derive(Deserialize, Serialize)]
pub struct Worker {
    pub id: String,
    pub device: String,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    pub reads: Option<Reads>,
    pub bandwidths: Option<Bandwidths>,
    #[serde(skip_serializing)]
    pub capacity: Option<Capacity>,
    #[serde(skip_serializing)]
    pub work: Option<Work>,
}

#[derive(Deserialize, Serialize)]
pub struct Stage {
    group: String,
    number: u32,
}

#[derive(Deserialize)]
pub struct Capacity {
    pub max_running: u32,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Reads {
    pub dense_bytes: u64,
    pub expert_bytes: u64,
    pub experts: u64,
    pub experts_per_token: u64,
    pub kv_bytes_per_token: u64,
    pub state_bytes_per_sequence: u64,
}

/// Bytes a second.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Bandwidths {
    pub memory: Option<f64>,
    pub bus: Option<f64>,
    pub cpu: Option<f64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Work {
    pub prefill: Phase,
    pub decode: Phase,
    pub lookup_drafts: Drafts,
    pub head_drafts: Drafts,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Drafts {
    pub drafted: f64,
    pub accepted: f64,
}

/// Counters, held as floats since all that is done with them is arithmetic.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Phase {
    pub steps: f64,
    pub tokens: f64,
    pub context_tokens: f64,
    pub experts: Experts,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Experts {
    pub hits: f64,
    pub pulls: f64,
    pub cpu_runs: f64,
    pub pulled_bytes: f64,
    pub cpu_bytes: f64,
}

impl Worker {
    /// Whether it is given requests. The later stages of a group run the same steps and tokens again.
    pub fn takes_requests(&self) -> bool {
        self.stage.as_ref().is_none_or(|stage| stage.number == 1)
    }

    /// What its work adds to that of the whole server.
    pub fn contribution(&self, work: Work) -> Work {
        let experts = |phase: Phase| Phase { experts: phase.experts, ..Phase::default() };
        let later = Work { prefill: experts(work.prefill), decode: experts(work.decode), ..Work::default() };
        if self.takes_requests() { work } else { later }
    }
}

impl Health {
    /// What each worker has done since `earlier`. One whose counters started over counts from zero.
    pub fn work_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = (&'a Worker, Work)> {
        self.workers.iter().filter_map(|worker| {
            let now = worker.work?;
            let then = earlier.workers.iter().find(|other| other.id == worker.id).and_then(|other| other.work);
            let then = then.filter(|then| then.tokens() <= now.tokens()).unwrap_or_default();
            let less = |now: f64, then: f64| (now - then).max(0.0);
            Some((worker, now.zip(then, less)))
        })
    }
}

impl Work {
    /// Without the drafts that were rejected.
    pub fn tokens(&self) -> f64 {
        let Drafts { drafted, accepted } = self.drafts();
        self.prefill.tokens + self.decode.tokens - (drafted - accepted)
    }

    /// From both sources.
    pub fn drafts(&self) -> Drafts {
        self.lookup_drafts.zip(self.head_drafts, |a, b| a + b)
    }

    /// Combines each counter with its like.
    pub fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            prefill: self.prefill.zip(other.prefill, &combine),
            decode: self.decode.zip(other.decode, &combine),
            lookup_drafts: self.lookup_drafts.zip(other.lookup_drafts, &combine),
            head_drafts: self.head_drafts.zip(other.head_drafts, &combine),
        }
    }
}

impl Drafts {
    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self { drafted: combine(self.drafted, other.drafted), accepted: combine(self.accepted, other.accepted) }
    }
}

impl Phase {
    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            steps: combine(self.steps, other.steps),
            tokens: combine(self.tokens, other.tokens),
            context_tokens: combine(self.context_tokens, other.context_tokens),
            experts: Experts {
                hits: combine(self.experts.hits, other.experts.hits),
                pulls: combine(self.experts.pulls, other.experts.pulls),
                cpu_runs: combine(self.experts.cpu_runs, other.experts.cpu_runs),
                pulled_bytes: combine(self.experts.pulled_bytes, other.experts.pulled_bytes),
                cpu_bytes: combine(self.experts.cpu_bytes, other.experts.cpu_bytes),
            },
        }
    }
}

impl Experts {
    /// How often a layer needed an expert. 0 on a device that keeps no count.
    pub fn uses(&self) -> f64 {
        self.hits + self.pulls + self.cpu_runs
    }
}
