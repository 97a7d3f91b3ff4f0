//! The step loop, with continuous batching: changes go in, steps run, reports come out. It knows no thread or socket,
//! and only the time that it is given.

mod admission;
mod chunk_size;
mod chunked_prefill;
mod drafting;
mod encoder;
mod micro_batch;
mod offload;
mod request;
mod stats;
mod step;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use spillway_ir::{Backend, BackendConfig, CachePool, Error, KernelTime, Result, SampledToken, Strategy};
use spillway_models::Vision;
use spillway_proto::change::Kind;
use spillway_proto::{Change, Report, Update};

use self::chunk_size::ChunkSize;
use self::encoder::Encoder;
pub use self::request::NOT_FINITE_REMEDY;
use self::request::RunningRequest;
pub use self::stats::{StepStats, experts as expert_counters, residency};
use crate::kv_cache::{IdPool, KvCacheManager, PrefixTiers};
use crate::logits::GrammarCompiler;
use crate::spec_decode::{DraftConfig, DraftLength, HeadTime, StepShape};

#[derive(Debug, Clone)]
pub struct Limits {
    pub backend_config: BackendConfig,
    pub prefill_tokens: usize,
    /// The longest prompt plus output. It fits in the KV cache.
    pub context: usize,
    /// Rows of the embedding.
    pub vocabulary: usize,
    /// Ids that may be sampled: the vocabulary without its padding.
    pub unpadded_vocab: usize,
    /// Whether the model has recurrent state.
    pub recurrent: bool,
    /// The sliding windows of the model's layers, each of which is a cache group.
    pub windows: Vec<usize>,
    pub reuses_prefixes: bool,
    pub drafting: DraftConfig,
    /// Set if the back end has a vision tower.
    pub vision: Option<Vision>,
    /// With more than one, the back end is a pipeline. It takes that many steps at once, and tokens only by their ids.
    pub stages: usize,
}

impl Limits {
    /// Those that a request has blocks in.
    pub fn pools(&self) -> impl Iterator<Item = CachePool> {
        let groups = [None].into_iter().chain(self.windows.iter().copied().map(Some));
        groups.map(CachePool::Pages).chain(self.recurrent.then_some(CachePool::States))
    }
}

/// A step that is launched and not yet collected.
struct InFlight {
    /// The request id and position of each sample request. `None` once that request has left.
    recipients: Vec<Option<(u64, usize)>>,
    /// `None` if it prefills.
    shape: Option<StepShape>,
}

pub struct Engine<'a> {
    backend: &'a mut dyn Backend,
    limits: Limits,
    /// In rising order of rank.
    running: Vec<RunningRequest>,
    cache: KvCacheManager,
    tiers: Option<&'a mut PrefixTiers>,
    /// A copy to or from the tiers has failed, so no step may follow.
    copy_failure: Option<Error>,
    token_slots: IdPool,
    compiler: Option<GrammarCompiler>,
    encoder: Encoder,
    budget: usize,
    /// Set where steps are shortened by their measured time.
    chunk_size: Option<ChunkSize>,
    /// Prompt tokens launched since the time was last told, unless the engine has been idle.
    prefilled: usize,
    draining: bool,
    in_flight: VecDeque<InFlight>,
    /// The answers of the oldest of them, if drafts that came after had to be waited for.
    collected_early: VecDeque<Vec<SampledToken>>,
    draft_length: DraftLength,
    /// Times the head within a step, and what it has measured since the time was last told.
    stopwatch: Box<dyn Fn() -> Duration>,
    head_time: HeadTime,
    /// Those of the head's passes in the last step, if the back end is profiling.
    head_kernel_times: Vec<KernelTime>,
    /// The head has drafted from logits that were not finite.
    head_failed: bool,
    /// The time as last told, and the shape of the step that has ended since, if the next follows it at once.
    now: Duration,
    to_time: Option<StepShape>,
    last_change: u64,
    updates: Vec<Update>,
    stats: StepStats,
}

impl<'a> Engine<'a> {
    /// No step may be in flight on the back end.
    pub fn new(backend: &'a mut dyn Backend, limits: Limits) -> Self {
        Self {
            stats: StepStats::new(backend.stats()),
            backend,
            running: Vec::new(),
            cache: KvCacheManager::new(&limits),
            tiers: None,
            copy_failure: None,
            token_slots: IdPool::new(limits.backend_config.sequences),
            compiler: None,
            encoder: Encoder::default(),
            budget: limits.prefill_tokens,
            chunk_size: None,
            prefilled: 0,
            draining: false,
            in_flight: VecDeque::new(),
            collected_early: VecDeque::new(),
            draft_length: DraftLength::default(),
            stopwatch: Box::new(|| Duration::ZERO),
            head_time: HeadTime::default(),
            head_kernel_times: Vec::new(),
            head_failed: false,
            now: Duration::ZERO,
            to_time: None,
            last_change: 0,
            updates: Vec::new(),
            limits,
        }
    }

    /// Without this, a request with a grammar is refused.
    pub fn with_grammars(self, compiler: GrammarCompiler) -> Self {
        Self { compiler: Some(compiler), ..self }
    }

    /// Without this, the MTP head's time counts as that of verifying its drafts.
    pub fn with_stopwatch(self, stopwatch: impl Fn() -> Duration + 'static) -> Self {
        Self { stopwatch: Box::new(stopwatch), ..self }
    }

    /// Tells it the time since any fixed moment, before each step. By it, it judges what drafts and prompt tokens
    /// cost, and gives elastic pages back to the expert cache.
    pub fn set_time(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.now, now));
        let head_time = std::mem::take(&mut self.head_time);
        if let Some(shape) = self.to_time.take() {
            self.draft_length.time(shape, elapsed.as_secs_f64(), head_time);
        }
        // A GPU's steps are short already, and one that streams its experts does so once a step, however short.
        if !self.backend.runs_ahead() && self.limits.backend_config.experts.strategy == Strategy::Resident {
            self.chunk_size.get_or_insert_default().time(self.prefilled, elapsed);
        }
        self.prefilled = 0;
        self.cache.set_time(now);
        let saved = self.save_evicted();
        if let Err(error) = saved.and_then(|()| self.cache.shrink_elastic(&mut |it| self.backend.set_elastic_pages(it)))
        {
            tracing::debug!("KV pages could not be given back to the expert cache: {error}");
        }
    }

    /// Whether only a change could bring work.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.in_flight.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.draining && self.is_idle()
    }

    pub fn apply(&mut self, change: Change) {
        self.last_change = change.number;
        match change.kind {
            Some(Kind::Admit(admit)) => self.admit(admit),
            Some(Kind::Cancel(cancel)) => self.cancel(cancel.request_id),
            Some(Kind::Preempt(preempt)) => {
                if let Some(index) = self.find(preempt.request_id) {
                    self.preempt(index);
                }
            }
            Some(Kind::Budget(budget)) => {
                self.budget = (budget.prefill_tokens as usize).clamp(1, self.limits.prefill_tokens);
            }
            Some(Kind::Drain(_)) => self.draining = true,
            Some(Kind::Peers(_)) | None => {}
        }
    }

    /// Finishes one step, if there is work, and says what has happened since the last report.
    pub fn step(&mut self) -> Result<Report> {
        self.head_kernel_times.clear();
        self.poll_grammars();
        self.running.iter_mut().for_each(|request| request.find_slot(&mut self.cache));
        self.advance_restores()?;
        let encoded = self.encode_images()?;
        if self.limits.stages > 1 {
            self.fill_stages()?;
        } else {
            self.fill_device()?;
        }
        self.collect()?;
        if self.limits.stages > 1 {
            self.refill_first_stage()?;
        }
        self.save_evicted()?;
        // The tower's time says nothing of what prompt tokens and drafts cost.
        self.to_time.take_if(|_| encoded);
        if self.is_idle() || encoded {
            self.prefilled = 0;
        }
        let events = self.cache.take_events();
        let prefixes = |cached| events.iter().filter(|events| *events.1 == cached).map(|events| *events.0).collect();
        Ok(Report {
            last_change: self.last_change,
            free_pages: self.cache.available() as u32,
            updates: std::mem::take(&mut self.updates),
            experts: Some(stats::experts(self.backend.stats())),
            work: Some(self.stats.work()),
            cache: Some(self.stats.cache_use(self.cache.counts())),
            prefixes_added: prefixes(true),
            prefixes_dropped: prefixes(false),
            residency: self.backend.take_residency().as_deref().map(stats::residency),
        })
    }

    /// Of the experts that the back end has read from disk since it was loaded.
    pub fn disk_read_bytes(&self) -> u64 {
        self.backend.stats().disk_read_bytes
    }

    /// Whether the head has drafted from logits that were not finite since this was last asked.
    pub fn take_head_failure(&mut self) -> bool {
        std::mem::take(&mut self.head_failed)
    }

    /// Those of the last step and of its drafts, if the back end is profiling.
    pub fn kernel_times(&self) -> Vec<KernelTime> {
        let of_head = |time: &KernelTime| KernelTime { name: format!("draft: {}", time.name), ..*time };
        self.head_kernel_times.iter().map(of_head).chain(self.backend.kernel_times()).collect()
    }

    /// Drops every request, and leaves the back end with no step in flight and no elastic page.
    pub fn close(self) -> Result<()> {
        self.in_flight.iter().skip(self.collected_early.len()).try_for_each(|_| self.backend.collect().map(drop))?;
        self.backend.set_elastic_pages(0)
    }
}
