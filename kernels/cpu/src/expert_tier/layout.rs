//! How the RAM tier's memory is divided into slots, with a class for each size of expert.

use std::ops::Range;

use spillway_ir::{DIRECT_READ_BYTES, Mlp};

/// The depth of the disk's queue, where experts are large enough to fill it.
const MAX_READERS: usize = 32;
/// Transit slots take about this much, which keeps a disk's queue full while earlier experts are used.
const TRANSIT_BYTES: usize = 96 << 20;
const MIN_TRANSIT_SLOTS: usize = 4;

/// A layer's experts, with the number of the first. Numbers run on across layers, and may have gaps.
pub type TierLayer<'a> = (usize, &'a [Mlp]);

#[derive(Debug, Clone)]
pub struct TierClass {
    pub bytes: usize,
    /// The numbers of each layer's experts.
    pub layers: Vec<Range<usize>>,
    /// The slots that cache experts. After them come those that experts only pass through.
    pub cache: Range<usize>,
    pub transit: Range<usize>,
    offset: usize,
}

impl TierClass {
    pub fn experts(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().cloned().flatten()
    }

    pub fn expert_count(&self) -> usize {
        self.layers.iter().map(Range::len).sum()
    }

    /// The experts that one visit may have under way. The other transit slots are for a visit on another thread.
    pub(super) fn reads_at_once(&self) -> usize {
        self.transit.len() / 2
    }

    /// Where a slot of this class starts in the tier's memory.
    pub fn offset(&self, slot: usize) -> usize {
        self.offset + (slot - self.cache.start) * self.bytes
    }
}

#[derive(Debug, Clone, Default)]
pub struct TierLayout {
    pub classes: Vec<TierClass>,
    /// Of all slots.
    pub bytes: usize,
    /// The threads that read, and the most that one reads at a time.
    pub(super) readers: usize,
    piece_bytes: usize,
}

impl TierLayout {
    /// Every class caches the same share of its experts, in `ram_bytes` at most.
    pub fn new(layers: &[TierLayer<'_>], ram_bytes: u64) -> Self {
        let mut classes: Vec<TierClass> = Vec::new();
        for &(first, experts) in layers {
            let (bytes, numbers) = (experts[0].packed_layout().1, first..first + experts.len());
            match classes.iter_mut().find(|class| class.bytes == bytes) {
                Some(class) => class.layers.push(numbers),
                None => classes.push(TierClass { bytes, layers: vec![numbers], cache: 0..0, transit: 0..0, offset: 0 }),
            }
        }
        let all: u128 = classes.iter().map(|class| (class.expert_count() * class.bytes) as u128).sum();
        let (mut slots, mut bytes) = (0, 0);
        for class in &mut classes {
            let cached = (class.expert_count() as u128 * all.min(ram_bytes.into()) / all) as usize;
            let transit = (TRANSIT_BYTES / class.bytes).min(class.layers[0].len() / 4).max(MIN_TRANSIT_SLOTS);
            (class.cache, class.transit) = (slots..slots + cached, slots + cached..slots + cached + transit);
            class.offset = bytes;
            (slots, bytes) = (class.transit.end, bytes + (cached + transit) * class.bytes);
        }
        let matrices = layers.iter().flat_map(|(_, experts)| &experts[0]).map(|matrix| matrix.data.len());
        let piece_bytes = matrices.max().unwrap_or(0).min(DIRECT_READ_BYTES);
        let under_way = classes.iter().map(|class| class.reads_at_once() * class.bytes.div_ceil(piece_bytes));
        Self { readers: under_way.max().unwrap_or(0).min(MAX_READERS), piece_bytes, classes, bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    pub fn slot_count(&self) -> usize {
        self.classes.last().map_or(0, |class| class.transit.end)
    }

    pub fn class_of_slot(&self, slot: usize) -> &TierClass {
        &self.classes[self.classes.partition_point(|class| class.transit.end <= slot)]
    }

    /// Of the experts that it holds at a time.
    pub fn cached_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.cache.len() * class.bytes).sum()
    }

    /// Of the experts that it lacks at a time.
    pub fn uncached_bytes(&self) -> usize {
        self.classes.iter().map(|class| (class.expert_count() - class.cache.len()) * class.bytes).sum()
    }

    /// Of the transit slots and the readers' bounce buffers.
    pub fn staging_bytes(&self) -> usize {
        self.bytes - self.cached_bytes() + self.readers * self.piece_bytes
    }
}
