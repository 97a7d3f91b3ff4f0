//! Routed experts: the host's copy, the device's cache, and the CPU's share of the misses.
//!
//! In a decode step the device looks experts up and evicts by itself (`plan.cu`). Other steps are planned in
//! [`prefill`].

mod handshake;
mod loan;
mod map;
mod prefill;
mod rates;
mod service;
mod store;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use spillway_backend::{Layout, Program, Result, Stats, Strategy, Vector, ensure};
use spillway_cpu::ExpertRunner;

pub use self::loan::Loans;
pub use self::map::Map;
use self::prefill::Prefill;
use self::rates::{Rates, Tally};
use self::service::Service;
pub use self::store::Store;
use crate::abi::{Costs, FLAG_IDLE, HALF_LIFE, LendArgs, NONE, Totals, Window};
use crate::builder::Content;
use crate::driver::Event;
use crate::host_memory::Pinned;
use crate::queue::{Queue, Shape};
use crate::shared::{Ptr, to_bytes};

/// Decode steps in which an expert's uses lose half their worth to the cache.
const HALF_LIFE_STEPS: u32 = 64;

pub struct Experts {
    pub map: Arc<Map>,
    /// The device by itself might leave a miss to the CPU, but the layout is deterministic or the handshake failed. So
    /// the host plans every step, and streams all misses.
    pub host_plans: bool,
    handshake_failed: bool,
    store: Arc<Store>,
    pinned: Arc<Pinned>,
    service: Option<Service>,
    prefill: Prefill,
    rates: Rates,
    clock: u32,
    lent_pages: usize,
    /// For each class, the slots that it has left when all that it can lend is lent.
    least_slots: Vec<usize>,
    /// What the device has counted in decode steps.
    totals: Totals,
    /// What the host has counted in the others.
    hits: u64,
    copies: u64,
    copied_bytes: u64,
}

/// The layer and expert that each slot starts with: the first experts of all layers in turn.
fn first_owners(map: &Map) -> impl Iterator<Item = (usize, usize)> {
    let most = map.layers.iter().map(|layer| layer.count).max().unwrap_or(0);
    map.classes.iter().enumerate().flat_map(move |(index, class)| {
        let all = (0..most).flat_map(|expert| (0..map.layers.len()).map(move |layer| (layer, expert)));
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
            for (matrix, placed) in layer.experts(program)[expert].matrices().iter().zip(&layer.matrices) {
                uploads.push((
                    map.slot_address(layer, slot).at(placed.data.0 as usize),
                    Content::Blob(matrix.data.clone()),
                ));
            }
        }
    }
    uploads
}

impl Experts {
    /// Fills the cache from the store, and starts the CPU's thread if it can ever have work.
    pub fn start(queue: &mut Queue, layout: &Layout, map: Map, store: Arc<Store>, pinned: Arc<Pinned>) -> Result<Self> {
        let (wanted, able) = (layout.lendable_pages, map.loans.pages.len());
        ensure!(able == wanted, "the expert cache cannot lend {wanted} pages");
        pinned.flag(map.mailbox.flag).store(FLAG_IDLE, Release);
        let (slot_of, copy) = fill_cache(queue, &map, &store)?;
        let mut experts = Self {
            prefill: Prefill::new(queue, &map.layers, map.staging.groups, slot_of)?,
            host_plans: false,
            handshake_failed: false,
            lent_pages: 0,
            least_slots: map.classes.iter().map(|class| map.loans.kept_by(class)).collect(),
            map: Arc::new(map),
            store,
            pinned,
            service: None,
            rates: Rates::new(copy, 1),
            // Heats start at 0, which is to be long ago.
            clock: 1 << 30,
            totals: Totals::default(),
            hits: 0,
            copies: 0,
            copied_bytes: 0,
        };
        let may_use_cpu = (0..experts.map.layers.len()).any(|layer| experts.decode_may_use_cpu(layer));
        let wants_cpu = may_use_cpu && !layout.deterministic;
        experts.handshake_failed = wants_cpu && !handshake::succeeds(queue, &experts.map, &experts.pinned)?;
        experts.host_plans = may_use_cpu && (layout.deterministic || experts.handshake_failed);
        if may_use_cpu && !experts.host_plans {
            let runner = ExpertRunner::new(layout.cpu_threads)?;
            if queue.takes_turns {
                runner.share_cores();
            }
            experts.rates = Rates::new(copy, runner.threads());
            let Self { map, store, pinned, .. } = &experts;
            experts.service = Some(Service::start(runner, map.clone(), store.clone(), pinned.clone())?);
        }
        Ok(experts)
    }

    pub fn has_unpinned(&self, layer: usize) -> bool {
        let layer = &self.map.layers[layer];
        layer.strategy != Strategy::Resident && (0..layer.count).any(|expert| !self.store.is_pinned(layer, expert))
    }

    pub fn decode_may_use_cpu(&self, index: usize) -> bool {
        let layer = &self.map.layers[index];
        match layer.strategy {
            Strategy::Resident => false,
            Strategy::Offload => self.has_unpinned(index) || self.least_slots[layer.class] < layer.count,
            Strategy::Hybrid | Strategy::Cpu => true,
        }
    }

    /// The addresses of the KV pages that are lent now.
    pub fn lent_pages(&self) -> &[u64] {
        &self.map.loans.pages[..self.lent_pages]
    }

    /// One launch changes every table, in order with the steps.
    pub fn lend(&mut self, queue: &mut Queue, pages: usize) -> Result<()> {
        let ((kernel, args), most) = (self.map.lend, self.map.loans.pages.len());
        ensure!(pages <= most, "the expert cache can lend {most} pages, not {pages}");
        queue.barrier();
        queue.launch(kernel, Shape([1, 1, 1], 1024, 0), &LendArgs { pages: pages as u32, ..args })?;
        queue.barrier();
        self.lent_pages = pages;
        Ok(())
    }

    /// Queues a copy of the cache's table, for [`Experts::surveyed`].
    pub fn survey(&self, queue: &mut Queue) -> Result<()> {
        queue.copy(self.map.survey, self.map.cache.slot_of, self.store.sources.len())
    }

    /// Which of each layer's experts were cached.
    ///
    /// # Safety
    ///
    /// The last survey must have ended.
    pub unsafe fn surveyed(&self) -> Vec<Vec<bool>> {
        // SAFETY: nothing is writing the copy.
        let slots = unsafe { self.pinned.read(self.map.survey, self.store.sources.len()) };
        let cached = |layer: &map::Layer| {
            Vec::from_iter(slots[layer.first_expert..][..layer.count].iter().map(|&slot| slot != NONE))
        };
        self.map.layers.iter().map(cached).collect()
    }

    pub fn costs(&self) -> Costs {
        self.rates.costs(self.clock)
    }

    pub fn set_active(&mut self, active: bool) {
        self.service.iter_mut().for_each(|service| service.set_active(active));
    }

    /// Blocks until an event is reached, with the watchdog on the CPU's share.
    pub fn wait(&mut self, queue: &Queue, event: Event) -> Result<()> {
        queue.wait(event, || self.service.iter_mut().for_each(Service::watch))?;
        self.service.iter().try_for_each(Service::check)
    }

    /// Takes in what a finished step counted.
    pub fn observe(&mut self, totals: Totals, decode: bool) {
        self.totals = totals;
        let cpu = self.service.as_ref().map(|service| service.counters().tally(!decode)).unwrap_or_default();
        if decode {
            self.clock = self.clock.wrapping_add(HALF_LIFE / HALF_LIFE_STEPS);
            self.rates.pull.observe(Tally { bytes: totals.timed_bytes, nanoseconds: totals.timed_nanoseconds }, 0.1);
            self.rates.cpu_in_decode.observe(cpu, 0.1);
        } else {
            self.rates.cpu_in_prefill.observe(cpu, 0.6);
        }
    }

    pub fn stats(&self) -> Stats {
        let cpu = self.service.as_ref().map(Service::counters);
        Stats {
            expert_hits: self.totals.hits + self.hits,
            expert_pulls: self.totals.pulls + self.copies,
            pulled_bytes: self.totals.pulled_bytes + self.copied_bytes,
            expert_cpu_runs: cpu.map_or(0, |cpu| cpu.experts.load(Relaxed)),
            cpu_bytes: cpu.map_or(0, |cpu| cpu.bytes.load(Relaxed)),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let pinned = self.store.sources.iter().filter(|&&source| source != 0).count();
        let warning = self.store.refusal.iter().map(|error| {
            let all: usize = self.map.layers.iter().filter(|it| it.may_be_pinned()).map(|layer| layer.count).sum();
            format!("only {pinned} of {all} experts could be pinned ({error}); misses on the others run on the CPU")
        });
        warning.chain(self.handshake_failed.then(|| handshake::WARNING.into())).collect()
    }
}

/// Gives every slot an expert. Returns each expert's slot, and the nanoseconds that a byte takes to copy.
fn fill_cache(queue: &Queue, map: &Map, store: &Store) -> Result<(Vec<u32>, f32)> {
    let driver = &queue.driver;
    let (mut slot_of, mut owners, mut addresses) = (vec![NONE; store.sources.len()], Vec::new(), Vec::new());
    let mut copy = 0.0;
    if let Some(layer) =
        map.layers.iter().filter(|it| it.strategy != Strategy::Resident).max_by_key(|it| store.is_pinned(it, 0))
    {
        let mut time_copies = || {
            let (began, count) = (Instant::now(), map.staging.groups * map.staging.group_slots);
            for slot in 0..count {
                let slot = map.staging.start.at(slot * map.staging.slot_bytes);
                // SAFETY: the ring is allocated and idle, and the store outlives the queue.
                unsafe { store.send(driver.as_ref(), queue.stream, layer, 0, slot)? };
            }
            driver.synchronize()?;
            copy = began.elapsed().as_nanos() as f32 / (count * layer.bytes) as f32;
            Ok(())
        };
        // The first round wakes the link.
        (0..2).try_for_each(|_| time_copies())?;
        if !store.is_pinned(layer, 0) {
            copy /= prefill::PAGEABLE_COST;
        }
    }
    for (slot, (layer, expert)) in first_owners(map).enumerate() {
        let layer = &map.layers[layer];
        slot_of[layer.first_expert + expert] = slot as u32;
        owners.push((layer.first_expert + expert) as u32);
        addresses.push(map.slot_address(layer, slot).0);
        if layer.strategy != Strategy::Resident {
            // SAFETY: the slot is allocated and idle, and the store outlives the queue.
            unsafe { store.send(driver.as_ref(), queue.stream, layer, expert, Ptr::new(addresses[slot]))? };
        }
    }
    let (cache, lend) = (map.cache, map.lend.1);
    let windows = map.classes.iter().map(|class| {
        let first = class.first_slot as u32;
        Window { hand: 0, first, end: first + class.slots as u32, class_first: first }
    });
    let tables = [
        (lend.windows.0, to_bytes(&Vec::from_iter(windows))),
        (lend.lent_from.0, to_bytes(&map.loans.lent_from)),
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
