//! One allocation on the device and one in pinned host memory, each divided into regions.
//!
//! A program is laid out twice by the same code: once from address 0 to measure it, and once for real. So the memory
//! plan cannot differ from what is allocated.

use spillway_ir::{Blob, Place, Use, UseKind};

use crate::compile::shared::Ptr;

const ALIGNMENT: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Region {
    Weights,
    /// Small tables, zeroed at the start.
    Tables,
    Activations,
    /// Reused by every op for what it alone needs.
    Scratch,
    Staging,
    Pages,
    States,
    Slots,
    /// Layers that stay on the device whatever the strategy.
    Resident,
    /// For a vision tower that cannot borrow from the expert cache.
    Tower,
    HostBuffers,
    HostEmbedding,
    HostNgrams,
    HostWeights,
    HostTower,
}

const REGIONS: [(Region, Place, UseKind); 15] = [
    (Region::Weights, Place::Device, UseKind::DenseWeights),
    (Region::Tables, Place::Device, UseKind::Tables),
    (Region::Activations, Place::Device, UseKind::Activations),
    (Region::Scratch, Place::Device, UseKind::KernelScratch),
    (Region::Staging, Place::Device, UseKind::ExpertStaging),
    (Region::Pages, Place::Device, UseKind::KvCache),
    (Region::States, Place::Device, UseKind::RecurrentState),
    (Region::Slots, Place::Device, UseKind::Experts),
    (Region::Resident, Place::Device, UseKind::ResidentExperts),
    (Region::Tower, Place::Device, UseKind::VisionTower),
    (Region::HostBuffers, Place::Host, UseKind::TransferBuffers),
    (Region::HostEmbedding, Place::Host, UseKind::Embedding),
    (Region::HostNgrams, Place::Host, UseKind::NgramTable),
    (Region::HostWeights, Place::Host, UseKind::PinnedWeights),
    (Region::HostTower, Place::Host, UseKind::VisionTower),
];

#[derive(Debug, Clone, Copy, Default)]
struct Extent {
    start: u64,
    used: usize,
    peak: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Arena {
    extents: [Extent; REGIONS.len()],
    /// Tables that are pinned where they lie, in memory that replicas share, and their addresses.
    pub outside: Vec<(Blob, u64)>,
}

impl Arena {
    /// Room for `count` values. Sizes saturate, so an absurd config measures as too large instead of wrapping.
    pub fn take<T>(&mut self, region: Region, count: usize) -> Ptr<T> {
        let extent = &mut self.extents[region as usize];
        let address = extent.start + extent.used as u64;
        extent.used = (extent.used + aligned(count.saturating_mul(size_of::<T>()))).min(ABSURD);
        extent.peak = extent.peak.max(extent.used);
        Ptr::new(address)
    }

    /// Starts a region over, keeping its size.
    pub fn rewind(&mut self, region: Region) {
        self.extents[region as usize].used = 0;
    }

    /// A region's address and size.
    pub fn extent(&self, region: Region) -> (Ptr<u8>, usize) {
        (Ptr::new(self.extents[region as usize].start), self.extents[region as usize].peak)
    }

    pub fn uses(&self) -> impl Iterator<Item = Use> {
        REGIONS.into_iter().map(|(region, place, kind)| Use { kind, place, bytes: self.extent(region).1 as u64 })
    }

    pub fn total(&self, place: Place) -> usize {
        self.uses().filter(|line| line.place == place).map(|line| line.bytes as usize).sum()
    }

    /// What holds nothing between steps: activations and scratch.
    pub fn step_bytes(&self) -> usize {
        self.extent(Region::Activations).1 + self.extent(Region::Scratch).1
    }

    /// This arena with those two regions moved to `start`, at the sizes that they have in `measured`.
    pub fn with_step_at(&self, start: Ptr<u8>, measured: &Self) -> Self {
        let mut moved = self.clone();
        moved.extents[Region::Activations as usize].start = start.0;
        moved.extents[Region::Scratch as usize].start = start.at(measured.extent(Region::Activations).1).0;
        moved
    }

    /// This measured arena with some regions moved to `start`, one after the other.
    pub fn packed_at(&self, regions: &[Region], mut start: Ptr<u8>) -> Self {
        let mut moved = self.clone();
        for &region in regions {
            moved.extents[region as usize].start = start.0;
            start = start.at(self.extent(region).1);
        }
        moved
    }

    /// With nothing taken yet.
    pub fn emptied(self) -> Self {
        Self { extents: self.extents.map(|Extent { start, .. }| Extent { start, ..Extent::default() }), ..self }
    }

    /// An empty arena whose regions have the sizes measured in this one, at real addresses.
    pub fn placed_at(&self, mut device: u64, mut host: u64) -> Self {
        let extents = REGIONS.map(|(region, place, _)| {
            let next = if place == Place::Device { &mut device } else { &mut host };
            let start = *next;
            *next += self.extent(region).1 as u64;
            Extent { start, ..Extent::default() }
        });
        Self { extents, outside: self.outside.clone() }
    }
}

const ABSURD: usize = 1 << 56;

pub fn aligned(bytes: usize) -> usize {
    bytes.min(ABSURD).next_multiple_of(ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_second_pass_fits_what_the_first_measured(takes in prop::collection::vec((0..REGIONS.len(), 1..5000usize), 0..40)) {
            let lay_out = |arena: &mut Arena| -> Vec<_> {
                takes.iter().map(|&(i, count)| (REGIONS[i].1, arena.take::<f32>(REGIONS[i].0, count).0, 4 * count as u64)).collect()
            };
            let mut measured = Arena::default();
            lay_out(&mut measured);
            let base = |place| if place == Place::Device { 1 << 30 } else { 1 << 40 };
            let mut spans = lay_out(&mut measured.placed_at(base(Place::Device), base(Place::Host)));
            spans.sort_by_key(|span| span.1);
            prop_assert!(spans.windows(2).all(|pair| pair[0].1 + pair[0].2 <= pair[1].1));
            for (place, start, bytes) in spans {
                prop_assert!(start % 256 == 0 && start >= base(place));
                prop_assert!(start + bytes <= base(place) + measured.total(place) as u64);
            }
        }
    }
}
