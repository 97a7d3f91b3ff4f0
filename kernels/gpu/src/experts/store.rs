//! The authoritative copy of the experts, in one host mapping that is pinned in chunks.
//!
//! An expert's offset follows from the program alone, and nothing in the mapping is an address.

use std::ops::Range;
use std::sync::Mutex;

use memmap2::MmapMut;
use spillway_backend::{Error, Program, Result};

use super::map::{Layer, Map};
use crate::driver::{Driver, Resource};
use crate::{host_memory, parallel};

const CHUNK_BYTES: usize = 256 << 20;

/// Experts of one layer that are filled and pinned together.
#[derive(Debug, PartialEq)]
struct Chunk {
    layer: usize,
    experts: Range<usize>,
    pin: bool,
}

/// Cuts layers, given as (experts, bytes each), into chunks. Under a limit every layer gets the same share pinned.
fn chunks(layers: &[(usize, usize)], pin_limit: Option<u64>) -> Vec<Chunk> {
    let total: usize = layers.iter().map(|(count, bytes)| count * bytes).sum();
    let limit = pin_limit.map_or(total, |limit| limit.min(total as u64) as usize);
    let mut chunks = Vec::new();
    for (layer, &(count, bytes)) in layers.iter().enumerate() {
        let pinned = (count as u128 * limit as u128 / total as u128) as usize;
        let step = (CHUNK_BYTES / bytes).max(1);
        for (part, pin) in [(0..pinned, true), (pinned..count, false)] {
            let cut = part.clone().step_by(step).map(|first| first..(first + step).min(part.end));
            chunks.extend(cut.map(|experts| Chunk { layer, experts, pin }));
        }
    }
    chunks
}

pub struct Store {
    memory: MmapMut,
    /// Each expert's address as the device sees it, or 0 if it is not pinned.
    pub sources: Vec<u64>,
    /// Why pinning stopped early, if it did.
    pub refusal: Option<Error>,
}

impl Store {
    pub fn new(map: &Map, experts: usize) -> Result<Self> {
        Ok(Self { memory: host_memory::map(map.host_bytes)?, sources: vec![0; experts], refusal: None })
    }

    /// Reads the experts in and pins them. Every pin is added to `pins`, even on failure.
    ///
    /// # Safety
    /// The pins must be released before the store is dropped.
    pub unsafe fn fill(
        &mut self,
        driver: &dyn Driver,
        program: &Program,
        map: &Map,
        pin_limit: Option<u64>,
        pins: &mut Vec<Resource>,
        loaded: &(dyn Fn(usize) + Sync),
    ) -> Result<()> {
        let moes: Vec<_> = program.moes().collect();
        let sizes: Vec<_> = map.layers.iter().map(|layer| (layer.count, layer.bytes)).collect();
        let (mut memory, mut sources) = (&mut self.memory[..], &mut self.sources[..]);
        let jobs = chunks(&sizes, pin_limit).into_iter().filter_map(|chunk| {
            let bytes = memory.split_off_mut(..chunk.experts.len() * map.layers[chunk.layer].bytes)?;
            Some((bytes, sources.split_off_mut(..chunk.experts.len())?, chunk))
        });
        let pinning = Mutex::new((pins, &mut self.refusal));
        parallel::map(jobs.collect(), |(bytes, sources, chunk)| {
            let layer = &map.layers[chunk.layer];
            for (mlp, out) in moes[chunk.layer].experts[chunk.experts].iter().zip(bytes.chunks_mut(layer.bytes)) {
                for (matrix, placed) in mlp.matrices().iter().zip(&layer.matrices) {
                    matrix.data.read_at(0, &mut out[placed.data.0 as usize..][..matrix.data.len()])?;
                }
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

    pub fn expert(&self, layer: &Layer, expert: usize) -> &[u8] {
        &self.memory[layer.host_offset + expert * layer.bytes..][..layer.bytes]
    }

    pub fn is_pinned(&self, layer: &Layer, expert: usize) -> bool {
        self.sources[layer.first_expert + expert] != 0
    }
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
            layers in prop::collection::vec((1..300usize, 4096..400usize << 20), 1..6),
            limit in prop::option::of(0..1u64 << 36),
        ) {
            let chunks = chunks(&layers, limit);
            let listed: Vec<_> = chunks.iter().flat_map(|c| c.experts.clone().map(|e| (c.layer, e))).collect();
            let all: Vec<_> = layers.iter().enumerate().flat_map(|(l, size)| (0..size.0).map(move |e| (l, e))).collect();
            prop_assert_eq!(listed, all);
            let pinned: usize = chunks.iter().filter(|c| c.pin).map(|c| c.experts.len() * layers[c.layer].1).sum();
            prop_assert!(limit.map_or(chunks.iter().all(|c| c.pin), |limit| pinned as u64 <= limit));
        }
    }
}
