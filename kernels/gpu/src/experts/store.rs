//! The authoritative copy of the experts, in one host mapping that is pinned in chunks, or in the checkpoint.
//!
//! An expert's offset follows from the program alone, and nothing in the mapping is an address.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;
use spillway_backend::{Error, Mlp, Program, Result};

use super::map::{Layer, Map};
use crate::driver::{Driver, Resource, Stream};
use crate::shared::Ptr;
use crate::{host_memory, parallel};

const CHUNK_BYTES: usize = 256 << 20;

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
    /// Each expert's address as the device sees it, or 0 if it is not pinned.
    pub sources: Vec<u64>,
    /// Why pinning stopped early, if it did.
    pub refusal: Option<Error>,
}

impl Store {
    pub fn new(map: &Map, program: Arc<Program>) -> Result<Self> {
        Ok(Self { program, memory: host_memory::map(map.host_bytes)?, sources: vec![0; map.experts], refusal: None })
    }

    /// Reads the experts in and pins them. Every pin is added to `pins`, even on failure.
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
        let (mut memory, mut sources) = (&mut self.memory[..], &mut self.sources[..]);
        let jobs = chunks(&sizes, pin_limit).into_iter().filter_map(|chunk| {
            let sources = sources.split_off_mut(..chunk.experts.len())?;
            let layer = Some(&map.layers[chunk.layer]).filter(|layer| layer.is_stored())?;
            Some((memory.split_off_mut(..chunk.experts.len() * layer.bytes)?, sources, chunk))
        });
        let pinning = Mutex::new((pins, &mut self.refusal));
        parallel::map(jobs.collect(), |(bytes, sources, chunk)| {
            let layer = &map.layers[chunk.layer];
            for (mlp, out) in layer.experts(&self.program)[chunk.experts].iter().zip(bytes.chunks_mut(layer.bytes)) {
                read_expert(layer, mlp, out)?;
                loaded(mlp.bytes());
            }
            let lock = || pinning.lock().map_err(|_| Error::Failed("a loading thread crashed".into()));
            if chunk.pin && lock()?.1.is_none() {
                // SAFETY: the caller releases the pin before the mapping goes.
                match unsafe { driver.pin(bytes.as_mut_ptr(), bytes.len()) } {
                    Ok(start) => {
                        lock()?.0.push(Resource::Pinned(bytes.as_ptr() as usize));
                        sources.iter_mut().zip((start..).step_by(layer.bytes)).for_each(|(source, at)| *source = at);
                    }
                    Err(error) => *lock()?.1 = Some(error),
                }
            }
            Ok(())
        })
        .map(drop)
    }

    pub fn mlp(&self, layer: &Layer, expert: usize) -> &Mlp {
        &layer.experts(&self.program)[expert]
    }

    /// Writes an expert as a slot holds it.
    pub fn read(&self, layer: &Layer, expert: usize, out: &mut [u8]) -> Result<()> {
        if layer.is_mapped() {
            return read_expert(layer, self.mlp(layer, expert), out);
        }
        out.copy_from_slice(self.expert(layer, expert));
        Ok(())
    }

    /// Queues a copy of an expert to the device.
    ///
    /// # Safety
    /// The slot must be allocated and have no reader once the stream gets there, and the store must outlive the copy.
    pub unsafe fn send(
        &self,
        driver: &dyn Driver,
        stream: Stream,
        layer: &Layer,
        expert: usize,
        slot: Ptr<u8>,
    ) -> Result<()> {
        if !layer.is_mapped() {
            // SAFETY: the caller vouches for the slot and the store.
            return unsafe { driver.copy_in(stream, slot.0, self.expert(layer, expert)) };
        }
        let matrices = self.mlp(layer, expert).matrices();
        let bytes = matrices.iter().map(|matrix| matrix.data.fetch()).collect::<Result<Vec<_>>>()?;
        let sent = bytes.iter().zip(&layer.matrices).try_for_each(|(bytes, placed)| {
            // SAFETY: the caller vouches for the slot. The store keeps the file mapped, and repacked bytes are awaited.
            unsafe { driver.copy_in(stream, slot.0 + placed.data.0, bytes) }
        });
        if matrices.iter().any(|matrix| matrix.data.is_derived()) {
            driver.synchronize()?;
        }
        sent
    }

    /// One of a layer that is stored.
    pub fn expert(&self, layer: &Layer, expert: usize) -> &[u8] {
        &self.memory[layer.host_offset + expert * layer.bytes..][..layer.bytes]
    }

    pub fn is_pinned(&self, layer: &Layer, expert: usize) -> bool {
        self.sources[layer.first_expert + expert] != 0
    }
}

fn read_expert(layer: &Layer, mlp: &Mlp, out: &mut [u8]) -> Result<()> {
    let mut parts = mlp.matrices().into_iter().zip(&layer.matrices);
    parts.try_for_each(|(matrix, placed)| {
        matrix.data.read_at(0, &mut out[placed.data.0 as usize..][..matrix.data.len()])
    })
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
