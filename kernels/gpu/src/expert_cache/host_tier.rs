//! The host's side of experts that RAM cannot all hold: an exclusive cache below the device's, so that the two add up.
//!
//! The device may fetch from a slot of the RAM tier only while that is published in its table, and evicts experts that
//! are published before any others. Between steps, the host looks at the device's LFU scores and
//!
//! - writes the device's coldest experts back to RAM, so that their eviction loses nothing;
//! - withdraws the slots that are worth least, which first are copies of the device's other experts. Once no step can
//!   read them, write-backs and reads from disk may take them. Until then the CPU still computes from them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use spillway_cpu::{ExpertTier, Slot, Tables, TierClass};
use spillway_ir::Error;

use super::store::{CHUNK_BYTES, HEADROOM_BYTES};
use crate::compile::abi::NONE;
use crate::driver::{Driver, Resource};

/// One in this many of the device's experts is kept in RAM too, and one in this many slots stays withdrawn.
const MARGIN_SHARES: usize = 16;
const RESERVE_SHARES: usize = 32;
/// The most write-backs that follow one step.
const MAX_WRITE_BACKS: usize = 32;
/// The scores of RAM's experts lie below the first of these if the device has them too, and else below the second. The
/// device's coldest have the third.
const SPARE_COPY: f32 = 1.0;
const ONLY_COPY: f32 = 2.0;
const MARGIN: f32 = 3.0;

/// The device's cache at the end of a step.
#[derive(Default)]
pub struct DeviceView {
    pub slot_of: Vec<u32>,
    /// From 0, for an expert that is long unused, to below 1.
    pub scores: Vec<f32>,
}

/// An expert that is copied from its slot on the device to one of the tier, which is leased meanwhile.
#[derive(Debug, Clone, Copy)]
pub struct WriteBack {
    pub expert: usize,
    pub from: u32,
    pub to: usize,
}

pub struct HostTier {
    pub cache: ExpertTier,
    /// Each slot's address as the device sees it, or 0 if it is not pinned.
    pub addresses: Vec<u64>,
    /// Each expert's slot in the table last queued for the device, or [`NONE`]. Only the thread that launches uses it.
    published: Vec<AtomicU32>,
}

impl HostTier {
    pub fn new(cache: ExpertTier, experts: usize) -> Self {
        let published = (0..experts).map(|_| AtomicU32::new(NONE)).collect();
        Self { addresses: vec![0; cache.layout.slot_count()], published, cache }
    }

    /// Pins the same share of each class's cache slots, within the limit. Returns why it stopped early, if it did.
    ///
    /// # Safety
    /// The pins must be released before the tier is dropped.
    pub unsafe fn pin(&mut self, driver: &dyn Driver, limit: Option<u64>, pins: &mut Vec<Resource>) -> Option<Error> {
        let (layout, mut pinned, mut refusal) = (&self.cache.layout, Vec::new(), None);
        let share = limit.map_or(1.0, |limit| (limit as f64 / layout.cached_bytes() as f64).min(1.0));
        for class in &layout.classes {
            let end = class.cache.start + (class.cache.len() as f64 * share) as usize;
            let step = (CHUNK_BYTES / class.bytes).max(1);
            for first in (class.cache.start..end).step_by(step) {
                let (slots, start) = (first..end.min(first + step), self.cache.address(first));
                // SAFETY: the slots lie end to end in the tier's mapping, which the caller keeps.
                match refusal.is_none().then(|| unsafe { driver.pin(start, slots.len() * class.bytes) }) {
                    Some(Ok(address)) => pinned.push((Resource::Pinned(start as usize), address, slots, class.bytes)),
                    Some(Err(error)) => refusal = Some(error),
                    None => break,
                }
            }
        }
        let half = pinned.iter().map(|(.., slots, bytes)| slots.len() * bytes).sum::<usize>() / 2;
        let mut headroom = if refusal.is_some() { half.min(HEADROOM_BYTES) } else { 0 };
        while let Some((pin, _, slots, bytes)) = pinned.pop_if(|(.., slots, bytes)| slots.len() * *bytes <= headroom) {
            // SAFETY: no work has used the pin.
            unsafe { driver.release(pin) };
            headroom -= slots.len() * bytes;
        }
        for (pin, address, slots, bytes) in pinned {
            slots.zip((address..).step_by(bytes)).for_each(|(slot, at)| self.addresses[slot] = at);
            pins.push(pin);
        }
        refusal
    }

    /// The slot that copies queued now may read an expert from.
    pub fn published(&self, expert: usize) -> Option<usize> {
        Some(self.published[expert].load(Relaxed)).filter(|&slot| slot != NONE).map(|slot| slot as usize)
    }

    fn pinned_slots<'a>(&'a self, class: &TierClass) -> impl Iterator<Item = usize> + use<'a> {
        class.cache.clone().filter(|&slot| self.addresses[slot] != 0)
    }

    /// Scores the tier's experts, takes slots for write-backs, and settles what is published from now on. The tables
    /// are held only briefly, since the CPU's share of a running step needs them.
    pub fn rebalance(&self, device: &DeviceView, writes_back: bool) -> Vec<WriteBack> {
        let Tables { slots, scores, .. } = &mut self.cache.tables().clone();
        let (mut is_withdrawn, mut wanted) = (vec![false; slots.len()], Vec::new());
        for class in &self.cache.layout.classes {
            let mut lacking = self.score(class, device, slots, scores);
            lacking.truncate(if writes_back { MAX_WRITE_BACKS } else { 0 });
            let score = |&slot: &usize| slots[slot].expert.map_or(-1.0, |expert| scores[expert]);
            let mut pinned = Vec::from_iter(self.pinned_slots(class));
            let spare = pinned.iter().filter(|slot| score(slot) < SPARE_COPY).count();
            // An expert's only copy is given up only once no spare one is left to wait for.
            let limits = std::iter::repeat_n(SPARE_COPY, spare).chain(std::iter::repeat(ONLY_COPY));
            wanted.push(Vec::from_iter(lacking.into_iter().zip(limits)));
            let reserve = pinned.len().div_ceil(RESERVE_SHARES);
            lowest(&mut pinned, reserve, |a, b| score(a).total_cmp(&score(b)))
                .iter()
                .for_each(|&it| is_withdrawn[it] = true);
        }

        let (mut tables, mut write_backs) = (self.cache.tables(), Vec::new());
        std::mem::swap(&mut tables.scores, scores);
        for (class, wanted) in self.cache.layout.classes.iter().zip(wanted) {
            let unlocked = Vec::from_iter(self.pinned_slots(class).filter(|&slot| !tables.slots[slot].is_locked));
            for (expert, limit) in wanted {
                let Some(to) = tables.victim(unlocked.iter().copied()).filter(|&it| tables.score(it) < limit) else {
                    break;
                };
                tables.assign(to, None);
                tables.slots[to].leases += 1;
                write_backs.push(WriteBack { expert, from: device.slot_of[expert], to });
            }
        }
        self.publish(&mut tables, |slot| !is_withdrawn[slot]);
        write_backs
    }

    /// For the copies that come before the first step.
    pub fn publish_all(&self) {
        self.publish(&mut self.cache.tables(), |_| true);
    }

    fn publish(&self, tables: &mut Tables, is_offered: impl Fn(usize) -> bool) {
        self.published.iter().for_each(|slot| slot.store(NONE, Relaxed));
        for (index, slot) in tables.slots.iter_mut().enumerate() {
            if let Some(expert) =
                slot.expert.filter(|_| slot.reads == 0 && self.addresses[index] != 0 && is_offered(index))
            {
                slot.is_locked = true;
                self.published[expert].store(index as u32, Relaxed);
            }
        }
    }

    /// Sets the scores of a class's experts. Returns those of the device's coldest that RAM lacks, coldest first.
    fn score(&self, class: &TierClass, device: &DeviceView, slots: &[Slot], scores: &mut [f32]) -> Vec<usize> {
        let mut in_ram = vec![false; scores.len()];
        self.pinned_slots(class).filter_map(|slot| slots[slot].expert).for_each(|expert| in_ram[expert] = true);
        let mut cached = Vec::new();
        for expert in class.experts() {
            let (is_cached, score) = (device.slot_of[expert] != NONE, device.scores[expert]);
            scores[expert] = if is_cached { (SPARE_COPY - score) / 2.0 } else { SPARE_COPY + score };
            cached.extend(is_cached.then_some(expert));
        }
        let colder =
            |&a: &usize, &b: &usize| device.scores[a].total_cmp(&device.scores[b]).then(in_ram[b].cmp(&in_ram[a]));
        let count = cached.len().div_ceil(MARGIN_SHARES);
        let margin = lowest(&mut cached, count, colder);
        margin.sort_unstable_by(colder);
        margin.iter().for_each(|&expert| scores[expert] = MARGIN);
        margin.iter().copied().filter(|&expert| !in_ram[expert]).collect()
    }

    /// Once the last rebalancing's copies have ended: keeps the write-backs whose experts were still in their slots,
    /// and unlocks what is no longer published.
    pub fn settle(&self, device: &DeviceView, write_backs: &[WriteBack]) {
        let mut tables = self.cache.tables();
        for (index, slot) in tables.slots.iter_mut().enumerate() {
            slot.is_locked = slot.expert.is_some_and(|expert| self.published(expert) == Some(index));
        }
        for &WriteBack { expert, from, to } in write_backs {
            let is_whole = device.slot_of[expert] == from && self.published(expert).is_none();
            tables.assign(to, is_whole.then_some(expert));
            tables.slots[to].leases -= 1;
        }
    }
}

/// The `count` lowest of the items, in any order.
fn lowest(items: &mut [usize], count: usize, order: impl FnMut(&usize, &usize) -> std::cmp::Ordering) -> &mut [usize] {
    if count < items.len() { items.select_nth_unstable_by(count, order).0 } else { items }
}
