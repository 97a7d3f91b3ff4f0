//! The expert cache: the host's copy of the routed experts, the device's LFU cache, and the CPU's share of the misses.
//!
//! In a decode step the device looks experts up and applies the eviction policy by itself (`expert_cache_plan.cu`).
//! Other steps are planned
//! in [`prefill`].

mod cpu_offload;
mod elastic;
mod handshake;
mod host_tier;
mod latency;
mod map;
mod pinned_ring;
mod prefill;
mod rates;
mod rebalance;
mod store;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use spillway_cpu::ExpertRunner;
use spillway_ir::{BackendConfig, Choices, Program, Result, Stats, Strategy, Vector, ensure};

use self::cpu_offload::{CpuOffload, Phase};
pub use self::elastic::{ElasticPages, Loan};
pub use self::map::Map;
use self::pinned_ring::PinnedRing;
use self::prefill::Prefill;
use self::rates::Rates;
use self::rebalance::Rebalancing;
pub use self::store::Store;
use crate::compile::abi::{Costs, ElasticArgs, EvictionWindow, FLAG_IDLE, HALF_LIFE, Moments, NONE, Totals};
use crate::compile::shared::{Ptr, to_bytes};
use crate::driver::Event;
use crate::driver::host_memory::Pinned;
use crate::runtime::builder::Content;
use crate::runtime::queue::{LaunchConfig, Queue};

/// Decode steps in which an expert's uses decay to half in its LFU score.
const HALF_LIFE_STEPS: u32 = 64;

pub struct ExpertCache {
    pub map: Arc<Map>,
    /// The device by itself might leave a miss to the CPU, but the config is deterministic or the handshake failed. So
    /// the host plans every step, and streams all misses.
    pub host_plans: bool,
    handshake_failed: bool,
    store: Arc<Store>,
    pinned: Arc<Pinned>,
    cpu_offload: Option<CpuOffload>,
    pinned_ring: PinnedRing,
    prefill: Prefill,
    rebalancing: Rebalancing,
    /// What filling the cache read from disk.
    loaded_bytes: u64,
    rates: Rates,
    clock: u32,
    active_elastic_pages: usize,
    /// For each class, the slots that it has left when every elastic page is in use.
    min_slots: Vec<usize>,
    /// What the device has counted in decode steps.
    totals: Totals,
    /// What the host has counted in the others.
    hits: u64,
    copies: u64,
    copied_bytes: u64,
}

/// The layer and expert that each slot starts with: the first experts of all layers in turn.
fn first_owners(map: &Map) -> impl Iterator<Item = (usize, usize)> {
    let max = map.layers.iter().map(|layer| layer.count).max().unwrap_or(0);
    map.classes.iter().enumerate().flat_map(move |(index, class)| {
        let all = (0..max).flat_map(|expert| (0..map.layers.len()).map(move |layer| (layer, expert)));
        all.filter(move |&(layer, expert)| map.layers[layer].class == index && expert < map.layers[layer].count)
            .take(class.slots)
    })
}

/// What goes from the checkpoint straight to the device: all scales, and the experts themselves if they are resident.
pub fn uploads(program: &Program, map: &Map) -> Vec<(Ptr<u8>, Content)> {
    let mut uploads = Vec::new();
    for layer in &map.layers {
        let scales: Vector = layer.experts(program).iter().flat_map(map::scales_and_biases).collect();
        uploads.push((layer.scales.cast(), Content::Floats(scales)));
    }
    for (slot, (index, expert)) in first_owners(map).enumerate() {
        let layer = &map.layers[index];
        if layer.strategy == Strategy::Resident {
            let mlp = &layer.experts(program)[expert];
            for (matrix, placed) in mlp.matrices().iter().zip(&layer.matrices).skip(mlp.gate.is_none().into()) {
                uploads.push((
                    map.slot_address(layer, slot).at(placed.data.0 as usize),
                    Content::Blob(matrix.data.clone()),
                ));
            }
        }
    }
    uploads
}

impl ExpertCache {
    /// Fills the cache from the store, and starts the CPU's thread if it can ever have work.
    pub fn start(
        queue: &mut Queue,
        config: &BackendConfig,
        choices: &Choices,
        map: Map,
        store: Arc<Store>,
        pinned: Arc<Pinned>,
    ) -> Result<Self> {
        let (wanted, able) = (config.elastic_pages, map.elastic.pages.len());
        ensure!(able == wanted, "the expert cache cannot lend {wanted} pages");
        pinned.flag(map.mailbox.flag).store(FLAG_IDLE, Release);
        let mut pinned_ring = PinnedRing::new(queue, &map, store.clone(), pinned.clone())?;
        let (slot_of, copy) = fill_cache(queue, &map, &store, &mut pinned_ring)?;
        let mut experts = Self {
            rebalancing: Rebalancing::new(slot_of.clone()),
            loaded_bytes: store.read_bytes(),
            prefill: Prefill::new(queue, &map.layers, map.staging.groups, slot_of)?,
            host_plans: false,
            handshake_failed: false,
            active_elastic_pages: 0,
            min_slots: map.classes.iter().map(|class| map.elastic.kept_by(class)).collect(),
            map: Arc::new(map),
            store,
            pinned,
            cpu_offload: None,
            pinned_ring,
            rates: Rates::new(copy, 1),
            // LFU scores start at 0, which is to be long ago.
            clock: 1 << 30,
            totals: Totals::default(),
            hits: 0,
            copies: 0,
            copied_bytes: 0,
        };
        let may_use_cpu = (0..experts.map.layers.len()).any(|layer| experts.decode_may_use_cpu(layer));
        let wants_cpu = may_use_cpu && !config.deterministic;
        experts.handshake_failed = wants_cpu && !handshake::succeeds(queue, &experts.map, &experts.pinned)?;
        experts.host_plans = may_use_cpu && (config.deterministic || experts.handshake_failed);
        if may_use_cpu && !experts.host_plans {
            let runner = ExpertRunner::new(config.cpu_threads, choices.host_variant())?;
            if queue.is_pipeline_stage {
                runner.share_cores();
            }
            experts.rates = Rates::new(copy, runner.threads());
            let Self { map, store, pinned, .. } = &experts;
            experts.cpu_offload = Some(CpuOffload::start(runner, map.clone(), store.clone(), pinned.clone())?);
        }
        Ok(experts)
    }

    pub fn has_unpinned(&self, layer: usize) -> bool {
        let layer = &self.map.layers[layer];
        let is_unpinned = |expert| layer.is_tiered() || !self.store.is_pinned(layer, expert);
        layer.strategy != Strategy::Resident && (0..layer.count).any(is_unpinned)
    }

    pub fn decode_may_use_cpu(&self, index: usize) -> bool {
        let layer = &self.map.layers[index];
        match layer.strategy {
            Strategy::Resident => false,
            Strategy::Offload => self.has_unpinned(index) || self.min_slots[layer.class] < layer.count,
            Strategy::Hybrid | Strategy::Cpu => true,
        }
    }

    /// The addresses of the elastic KV pages that are in use.
    pub fn active_elastic_pages(&self) -> &[u64] {
        &self.map.elastic.pages[..self.active_elastic_pages]
    }

    /// One launch changes every table, in order with the steps.
    pub fn resize_elastic(&mut self, queue: &mut Queue, pages: usize) -> Result<()> {
        let Map { resize_elastic: kernel, elastic_args: args, .. } = *self.map;
        let max = self.map.elastic.pages.len();
        ensure!(pages <= max, "the expert cache can lend {max} pages, not {pages}");
        queue.barrier();
        queue.launch(kernel, LaunchConfig::new([1, 1, 1], 1024, 0), &ElasticArgs { pages: pages as u32, ..args })?;
        queue.barrier();
        self.active_elastic_pages = pages;
        Ok(())
    }

    /// Queues a copy of the cache's table, for [`ExpertCache::read_residency`].
    pub fn snapshot_residency(&self, queue: &mut Queue) -> Result<()> {
        queue.copy(self.map.residency_snapshot, self.map.cache.slot_of, self.store.sources.len())
    }

    /// Which of each layer's experts were cached.
    ///
    /// # Safety
    ///
    /// The last snapshot must have ended.
    pub unsafe fn read_residency(&self) -> Vec<Vec<bool>> {
        // SAFETY: nothing is writing the copy.
        let slots = unsafe { self.pinned.read(self.map.residency_snapshot, self.store.sources.len()) };
        let cached = |layer: &map::Layer| {
            Vec::from_iter(slots[layer.first_expert..][..layer.count].iter().map(|&slot| slot != NONE))
        };
        self.map.layers.iter().map(cached).collect()
    }

    pub fn costs(&self) -> Costs {
        self.rates.costs(self.clock)
    }

    pub fn set_active(&mut self, active: bool) {
        if let Some(cpu_offload) = &mut self.cpu_offload {
            cpu_offload.set_active(active);
        }
    }

    /// Blocks until an event is reached, with the watchdog on the CPU's share.
    pub fn wait(&mut self, queue: &Queue, event: Event) -> Result<()> {
        queue.wait(event, || self.cpu_offload.iter_mut().for_each(CpuOffload::watch))?;
        let checked = self.cpu_offload.as_ref().map_or(Ok(()), CpuOffload::check);
        // The disk's failure says more than the CPU's, which it causes.
        checked.or_else(|error| self.store.check().and(Err(error)))
    }

    /// Takes in what a finished step counted.
    pub fn observe(&mut self, totals: Totals, decode: bool) {
        self.totals = totals;
        self.settle_rebalancing();
        if decode {
            self.clock = self.clock.wrapping_add(HALF_LIFE / HALF_LIFE_STEPS);
            self.rates.fetch.observe(totals.timed);
            self.rates.cpu_in_decode.observe(self.cpu_jobs(Phase::Decode));
        }
    }

    fn cpu_jobs(&self, phase: Phase) -> Moments {
        self.cpu_offload.as_ref().map(|cpu| cpu.counters().moments(phase)).unwrap_or_default()
    }

    pub fn stats(&self) -> Stats {
        let cpu = self.cpu_offload.as_ref().map(CpuOffload::counters);
        Stats {
            expert_hits: self.totals.hits + self.hits,
            expert_fetches: self.totals.fetches + self.copies,
            fetched_bytes: self.totals.fetched_bytes + self.copied_bytes,
            expert_cpu_runs: cpu.map_or(0, |cpu| cpu.experts.load(Relaxed)),
            cpu_bytes: cpu.map_or(0, |cpu| cpu.bytes.load(Relaxed)),
            disk_read_bytes: self.store.read_bytes() - self.loaded_bytes,
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let pinned = self.store.pinned_count();
        let warning = self.store.refusal.iter().map(|error| {
            let stored = self.map.layers.iter().filter(|it| it.may_be_pinned()).map(|layer| layer.count);
            let all: usize = stored.chain(self.map.tier.classes.iter().map(|class| class.cache.len())).sum();
            format!("only {pinned} of {all} experts could be pinned ({error}); misses on the others run on the CPU")
        });
        warning.chain(self.handshake_failed.then(|| handshake::WARNING.into())).collect()
    }
}

/// Gives every slot an expert. Returns each expert's slot, and the nanoseconds that a byte takes to copy.
fn fill_cache(queue: &Queue, map: &Map, store: &Store, ring: &mut PinnedRing) -> Result<(Vec<u32>, f32)> {
    let driver = &queue.driver;
    let (mut slot_of, mut owners, mut addresses) = (vec![NONE; store.sources.len()], Vec::new(), Vec::new());
    let mut copy = 0.0;
    if let Some(layer) =
        map.layers.iter().filter(|it| it.strategy != Strategy::Resident).max_by_key(|it| store.is_pinned(it, 0))
    {
        let timed = (0..layer.count).find(|&expert| store.is_pinned(layer, expert)).unwrap_or(0);
        let mut time_copies = || {
            let (began, count) = (Instant::now(), map.staging.slot_count());
            // SAFETY: the staging ring is allocated and idle.
            unsafe { ring.send(queue, queue.stream, map.staging.slots(0).map(|slot| (layer, timed, slot)), || ())? };
            driver.synchronize()?;
            copy = began.elapsed().as_nanos() as f32 / (count * layer.bytes) as f32;
            Ok(())
        };
        // The first round wakes the link.
        (0..2).try_for_each(|_| time_copies())?;
        if !store.is_pinned(layer, timed) {
            copy /= prefill::UNPINNED_COST;
        }
    }
    let mut uploads = Vec::new();
    for (slot, (layer, expert)) in first_owners(map).enumerate() {
        let layer = &map.layers[layer];
        slot_of[layer.first_expert + expert] = slot as u32;
        owners.push((layer.first_expert + expert) as u32);
        addresses.push(map.slot_address(layer, slot).0);
        uploads.extend((layer.strategy != Strategy::Resident).then(|| (layer, expert, Ptr::new(addresses[slot]))));
    }
    // SAFETY: the slots are allocated and idle.
    unsafe { ring.send(queue, queue.stream, uploads, || ())? };
    let (cache, elastic_args) = (map.cache, map.elastic_args);
    let windows = map.classes.iter().map(|class| {
        let first = class.first_slot as u32;
        EvictionWindow { hand: 0, first, end: first + class.slots as u32, class_first: first }
    });
    let tables = [
        (elastic_args.windows.0, to_bytes(&Vec::from_iter(windows))),
        (elastic_args.taken_at.0, to_bytes(&map.elastic.taken_at)),
        (cache.slot_of.0, to_bytes(&slot_of)),
        (cache.sources.0, to_bytes(&store.sources)),
        (cache.owners.0, to_bytes(&owners)),
        (cache.addresses.0, to_bytes(&addresses)),
    ];
    for (table, bytes) in tables.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        // SAFETY: the map sized each table for these experts and slots, and no step has run.
        unsafe { driver.upload(*table, bytes)? };
    }
    driver.synchronize()?;
    Ok((slot_of, copy))
}
