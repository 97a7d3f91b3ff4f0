//! The copies that keep the device's cache and the [host's tier](super::host_tier) in step. They follow a step's kernels
//! in its stream, so they see its tables as it leaves them, and the next step sees theirs.

use spillway_ir::Result;

use super::ExpertCache;
use super::host_tier::{DeviceView, WriteBack};
use crate::compile::abi::HALF_LIFE;
use crate::compile::shared::Ptr;
use crate::runtime::arena::{Arena, Region};
use crate::runtime::queue::Queue;

/// How far an LFU score can lie ahead of the clock or behind it, as on the device.
const SCORE_RANGE: u32 = 16 * HALF_LIFE;

/// The host's copies of the device's tables.
#[derive(Debug, Clone, Copy)]
pub struct HostTables {
    slot_of: Ptr<u32>,
    lfu_score: Ptr<u32>,
    sources: Ptr<u64>,
}

impl HostTables {
    pub fn new(arena: &mut Arena, experts: usize) -> Self {
        let [slot_of, lfu_score] = [(); 2].map(|()| arena.take(Region::HostBuffers, experts));
        Self { slot_of, lfu_score, sources: arena.take(Region::HostBuffers, experts) }
    }
}

/// One rebalancing is under way at a time.
pub struct Rebalancing {
    device: DeviceView,
    steps_in_flight: usize,
    /// How many steps must end before its copies have, and its write-backs.
    pending: Option<(usize, Vec<WriteBack>)>,
}

impl Rebalancing {
    pub fn new(slot_of: Vec<u32>) -> Self {
        Self { device: DeviceView { scores: vec![0.0; slot_of.len()], slot_of }, steps_in_flight: 0, pending: None }
    }
}

impl ExpertCache {
    /// Is called once for each step, after its kernels. A draft's step is too short to hide the host's work.
    pub fn rebalance(&mut self, queue: &mut Queue, drafting: bool) -> Result<()> {
        let (map, state) = (&*self.map, &mut self.rebalancing);
        state.steps_in_flight += 1;
        let Some(tier) = self.store.tier.as_ref().filter(|_| !drafting && state.pending.is_none()) else {
            return Ok(());
        };
        // Where the host plans every step, the device evicts nothing.
        let write_backs = tier.rebalance(&state.device, !self.host_plans);
        queue.barrier();
        for &WriteBack { expert, from, to } in &write_backs {
            let layer = map.layer_of(expert);
            queue.copy(Ptr::new(tier.addresses[to]), map.slot_address(layer, from as usize), layer.bytes)?;
        }
        state.pending = Some((state.steps_in_flight, write_backs));

        let host = map.host_tables;
        // SAFETY: the last rebalancing's copies have ended.
        let sources = unsafe { self.pinned.slice(host.sources, map.experts + 1) };
        // An empty slot has nothing to lose, and nothing is fetched for its owner.
        sources[map.experts] = 1;
        for (expert, (source, &fixed)) in sources.iter_mut().zip(&self.store.sources).enumerate() {
            *source = tier.published(expert).map_or(fixed, |slot| tier.addresses[slot]);
        }
        queue.copy(map.cache.sources, host.sources, map.experts + 1)?;
        queue.copy(host.slot_of, map.cache.slot_of, map.experts)?;
        queue.copy(host.lfu_score, map.cache.lfu_score, map.experts)
    }

    /// Is called once for each step that has ended.
    pub(super) fn settle_rebalancing(&mut self) {
        let (map, state) = (&*self.map, &mut self.rebalancing);
        state.steps_in_flight = state.steps_in_flight.saturating_sub(1);
        let has_ended = |(steps, _): &mut (usize, _)| {
            *steps -= 1;
            *steps == 0
        };
        let Some((tier, (_, write_backs))) = self.store.tier.as_ref().zip(state.pending.take_if(has_ended)) else {
            return;
        };
        // SAFETY: the copies that wrote them have ended.
        let [slot_of, lfu_scores] = [map.host_tables.slot_of, map.host_tables.lfu_score]
            .map(|at| unsafe { self.pinned.slice(at, map.experts) });
        state.device.slot_of.copy_from_slice(slot_of);
        for (score, lfu_score) in state.device.scores.iter_mut().zip(lfu_scores) {
            let decayed = lfu_score.wrapping_sub(self.clock).wrapping_add(SCORE_RANGE);
            *score = if decayed < 2 * SCORE_RANGE { decayed as f32 / (2 * SCORE_RANGE) as f32 } else { 0.0 };
        }
        tier.settle(&state.device, &write_backs);
    }
}
