//! The authoritative copy of the experts: in host memory that is pinned in chunks, or in the checkpoint, with or without
//! a [tier](super::host_tier) above it. The memory is one mapping of the store's own, unless the program has the
//! experts in memory that replicas share.
//!
//! An expert's offset follows from the program alone, and nothing in the mapping is an address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapMut;
use spillway_cpu::{ExpertRunner, ExpertTier, Misses};
use spillway_ir::{Blob, Error, Mlp, Program, Result};

use super::host_tier::HostTier;
use super::map::{Layer, Map, tiered_layers};
use crate::driver::host_memory;
use crate::driver::{Driver, Resource};
use crate::runtime::parallel;

pub const CHUNK_BYTES: usize = 256 << 20;
/// Under Windows and WSL2, graphs and device allocations draw on the allowance for pins. So when that runs out, up to
/// this much is unpinned again, or half of what was pinned.
pub const HEADROOM_BYTES: usize = 1 << 30;

/// Experts of one layer that are filled and pinned together.
#[derive(Debug, PartialEq)]
struct Chunk {
    layer: usize,
    experts: Range<usize>,
    pin: bool,
}

/// Cuts layers, given as (experts, bytes each, may be pinned), into chunks. Under a limit all that may be pinned get
/// the same share.
fn chunks(layers: &[(usize, usize, bool)], pin_limit: Option<u64>) -> Vec<Chunk> {
    let total: usize = layers.iter().filter(|layer| layer.2).map(|(count, bytes, _)| count * bytes).sum();
    let limit = pin_limit.map_or(total, |limit| limit.min(total as u64) as usize);
    let mut chunks = Vec::new();
    for (layer, &(count, bytes, pin)) in layers.iter().enumerate() {
        let pinned = if pin { (count as u128 * limit as u128 / total as u128) as usize } else { 0 };
        let step = (CHUNK_BYTES / bytes).max(1);
        for (part, pin) in [(0..pinned, true), (pinned..count, false)] {
            let cut = part.clone().step_by(step).map(|first| first..(first + step).min(part.end));
            chunks.extend(cut.map(|experts| Chunk { layer, experts, pin }));
        }
    }
    chunks
}

pub struct Store {
    program: Arc<Program>,
    memory: MmapMut,
    /// Each stored layer by its first expert, if they are shared. `memory` is then empty.
    shared: BTreeMap<usize, Blob>,
    pub tier: Option<HostTier>,
    /// Each expert's address as the device sees it, or 0 if it is not pinned for good.
    pub sources: Vec<u64>,
    /// Why pinning stopped early, if it did.
    pub refusal: Option<Error>,
}

impl Store {
    pub fn new(map: &Map, program: Arc<Program>) -> Result<Self> {
        let stored = map.layers.iter().filter(|layer| layer.is_stored());
        let shared: Option<BTreeMap<_, _>> =
            stored.map(|layer| Some((layer.first_expert, shared_layer(layer, &program)?))).collect();
        let memory = host_memory::map(if shared.is_some() { 0 } else { map.host_bytes })?;
        let tier =
            (!map.tier.is_empty()).then(|| ExpertTier::new(map.tier.clone(), &tiered_layers(&map.layers, &program)));
        let (tier, shared) = (tier.transpose()?.map(|it| HostTier::new(it, map.experts)), shared.unwrap_or_default());
        Ok(Self { program, memory, shared, tier, sources: vec![0; map.experts], refusal: None })
    }

    /// Reads the experts in, unless they are shared, and pins them. Every pin is added to `pins`, even on failure.
    ///
    /// # Safety
    /// The pins must be released before the store is dropped.
    pub unsafe fn fill(
        &mut self,
        driver: &dyn Driver,
        map: &Map,
        pin_limit: Option<u64>,
        pins: &mut Vec<Resource>,
        loaded: &(dyn Fn(usize) + Sync),
    ) -> Result<()> {
        let sizes: Vec<_> = map.layers.iter().map(|layer| (layer.count, layer.bytes, layer.may_be_pinned())).collect();
        let chunks = chunks(&sizes, pin_limit);
        let first_pinned = chunks.iter().find(|chunk| chunk.pin).map(|chunk| &map.layers[chunk.layer]);
        if let Some(layer) = first_pinned.filter(|_| !self.shared.is_empty()) {
            try_pin(driver, self.expert(layer, 0))?;
        }
        let (mut memory, mut sources) = (&mut self.memory[..], &mut self.sources[..]);
        let jobs = chunks.into_iter().filter_map(|chunk| {
            let sources = sources.split_off_mut(..chunk.experts.len())?;
            let layer = Some(&map.layers[chunk.layer]).filter(|layer| layer.is_stored())?;
            let own = if self.shared.is_empty() { chunk.experts.len() * layer.bytes } else { 0 };
            Some((memory.split_off_mut(..own)?, sources, chunk))
        });
        let pinning = Mutex::new((Vec::new(), &mut self.refusal));
        let filled = parallel::map(jobs.collect(), |(own, sources, chunk)| {
            let (layer, Range { start, end }) = (&map.layers[chunk.layer], chunk.experts);
            let mut unread = own.chunks_mut(layer.bytes);
            for mlp in &layer.experts(&self.program)[start..end] {
                unread.next().map_or(Ok(()), |out| read_expert(layer, mlp, 0, out))?;
                loaded(mlp.bytes());
            }
            let shared = self.shared.get(&layer.first_expert);
            let bytes = shared.map_or(&*own, |whole| &whole.bytes()[start * layer.bytes..end * layer.bytes]);
            let lock = || pinning.lock().map_err(|_| Error::Failed("a loading thread crashed".into()));
            if chunk.pin && lock()?.1.is_none() {
                // SAFETY: the caller releases the pin before the mapping goes, and the device only reads experts.
                match unsafe { driver.pin(bytes.as_ptr().cast_mut(), bytes.len()) } {
                    Ok(start) => {
                        sources.iter_mut().zip((start..).step_by(layer.bytes)).for_each(|(source, at)| *source = at);
                        lock()?.0.push((Resource::Pinned(bytes.as_ptr() as usize), bytes.len(), sources));
                    }
                    Err(error) => *lock()?.1 = Some(error),
                }
            }
            Ok(())
        });
        let (mut pinned, refusal) = pinning.into_inner().unwrap_or_else(PoisonError::into_inner);
        let half = pinned.iter().map(|(_, bytes, _)| bytes).sum::<usize>() / 2;
        let mut headroom = if refusal.is_some() { half.min(HEADROOM_BYTES) } else { 0 };
        while let Some((pin, bytes, sources)) = pinned.pop_if(|(_, bytes, _)| *bytes <= headroom) {
            // SAFETY: no work has used the pin.
            unsafe { driver.release(pin) };
            sources.fill(0);
            headroom -= bytes;
        }
        let pinned_bytes: usize = pinned.iter().map(|(_, bytes, _)| bytes).sum();
        pins.extend(pinned.into_iter().map(|(pin, ..)| pin));
        filled?;
        let Some(tier) = &mut self.tier else { return Ok(()) };
        tier.cache.fill(loaded)?;
        if refusal.is_none() {
            // SAFETY: the caller releases the pins.
            *refusal = unsafe { tier.pin(driver, pin_limit.map(|it| it.saturating_sub(pinned_bytes as u64)), pins) };
        }
        tier.publish_all();
        Ok(())
    }

    /// The cache that a layer's experts are read through, if it is tiered.
    pub fn tier_of(&self, layer: &Layer) -> Option<&ExpertTier> {
        self.tier.as_ref().filter(|_| layer.is_tiered()).map(|tier| &tier.cache)
    }

    /// Whether using an expert now would read the disk.
    pub fn is_on_disk(&self, layer: &Layer, expert: usize) -> bool {
        self.tier_of(layer).is_some_and(|tier| !tier.has(layer.first_expert + expert))
    }

    /// Has the CPU's threads copy an expert that a decode step has missed.
    pub fn stage(&self, runner: &mut ExpertRunner, layer: &Layer, expert: usize, out: &mut [u8]) -> Result<()> {
        let Some(tier) = self.tier_of(layer) else {
            return runner.fill(out, 1, |offset, out| self.read(layer, expert, offset, out));
        };
        let copy = |ready: &[(usize, &[u8])]| {
            runner.fill(out, 1, |offset, out| {
                out.copy_from_slice(&ready[0].1[offset..][..out.len()]);
                Ok(())
            })
        };
        tier.visit(&[layer.first_expert + expert], Misses::Admit, copy).map(drop)
    }

    /// Of the tiered experts that were read since the tier was filled.
    pub fn read_bytes(&self) -> u64 {
        self.tier.as_ref().map_or(0, |tier| tier.cache.read_bytes())
    }

    /// How many experts can be pinned at a time.
    pub fn pinned_count(&self) -> usize {
        self.sources.iter().chain(self.tier.iter().flat_map(|tier| &tier.addresses)).filter(|&&at| at != 0).count()
    }

    /// Fails if the disk has.
    pub fn check(&self) -> Result<()> {
        self.tier.as_ref().map_or(Ok(()), |tier| tier.cache.check())
    }

    pub fn mlp(&self, layer: &Layer, expert: usize) -> &Mlp {
        &layer.experts(&self.program)[expert]
    }

    /// Writes the bytes of an expert that is not tiered from `offset` on, as a slot holds them.
    pub fn read(&self, layer: &Layer, expert: usize, offset: usize, out: &mut [u8]) -> Result<()> {
        if layer.is_mapped() {
            return read_expert(layer, self.mlp(layer, expert), offset, out);
        }
        out.copy_from_slice(&self.expert(layer, expert)[offset..][..out.len()]);
        Ok(())
    }

    /// One of a layer that is stored, or one that is pinned.
    pub fn expert(&self, layer: &Layer, expert: usize) -> &[u8] {
        if let Some((tier, slot)) = self.tier_of(layer).zip(self.published(layer, expert)) {
            // SAFETY: a published slot stays locked until the steps that were queued meanwhile have ended.
            return unsafe { tier.bytes(slot) };
        }
        let whole = self.shared.get(&layer.first_expert).map_or_else(|| &self.memory[layer.host_offset..], Blob::bytes);
        &whole[expert * layer.bytes..][..layer.bytes]
    }

    pub fn is_pinned(&self, layer: &Layer, expert: usize) -> bool {
        self.sources[layer.first_expert + expert] != 0 || self.published(layer, expert).is_some()
    }

    fn published(&self, layer: &Layer, expert: usize) -> Option<usize> {
        self.tier.as_ref()?.published(layer.first_expert + expert)
    }
}

/// The shared memory in which a layer's experts lie end to end, each as a slot holds it.
fn shared_layer(layer: &Layer, program: &Program) -> Option<Blob> {
    let experts = layer.experts(program);
    let whole = experts.first()?.up.data.shared_whole().filter(|whole| whole.len() >= layer.count * layer.bytes)?;
    let in_place = experts.iter().enumerate().all(|(index, mlp)| {
        mlp.matrices().into_iter().zip(&layer.matrices).all(|(matrix, placed)| {
            let start = index * layer.bytes + placed.data.0 as usize;
            whole.slice(start..start + matrix.data.len()).as_ref() == Some(&matrix.data)
        })
    });
    in_place.then_some(whole)
}

/// A driver may pin only private memory. A private copy is then far faster than unpinned experts would be.
fn try_pin(driver: &dyn Driver, shared: &[u8]) -> Result<()> {
    // SAFETY: the pin is released while the memory is still borrowed, and no step uses it.
    unsafe {
        let pinned = driver.pin(shared.as_ptr().cast_mut(), shared.len());
        pinned.map_err(|error| Error::Failed(format!("the driver does not pin shared memory: {error}")))?;
        driver.release(Resource::Pinned(shared.as_ptr() as usize));
    }
    Ok(())
}

fn read_expert(layer: &Layer, mlp: &Mlp, offset: usize, out: &mut [u8]) -> Result<()> {
    for (matrix, placed) in mlp.matrices().into_iter().zip(&layer.matrices).skip(mlp.gate.is_none().into()) {
        let first = placed.data.0 as usize;
        let (start, end) = (first.max(offset), (first + matrix.data.len()).min(offset + out.len()));
        if start < end {
            matrix.data.read_at(start - first, &mut out[start - offset..end - offset])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn chunks_cover_every_expert_in_order_within_the_limit(
            layers in prop::collection::vec((1..300usize, 4096..400usize << 20, any::<bool>()), 1..6),
            limit in prop::option::of(0..1u64 << 36),
        ) {
            let chunks = chunks(&layers, limit);
            let listed: Vec<_> = chunks.iter().flat_map(|c| c.experts.clone().map(|e| (c.layer, e))).collect();
            let all: Vec<_> = layers.iter().enumerate().flat_map(|(l, size)| (0..size.0).map(move |e| (l, e))).collect();
            prop_assert_eq!(listed, all);
            let pinned: usize = chunks.iter().filter(|c| c.pin).map(|c| c.experts.len() * layers[c.layer].1).sum();
            prop_assert!(limit.is_none_or(|limit| pinned as u64 <= limit));
            prop_assert!(chunks.iter().all(|c| c.pin == layers[c.layer].2 || limit.is_some() && !c.pin));
        }
    }
}
