//! Where experts and their tables lie, on the device and on the host.

use spillway_cpu::{TierLayer, TierLayout};
use spillway_ir::{Mlp, Op, Placement, Program, Strategy};

use super::elastic::ElasticPages;
use super::rebalance::HostTables;
use crate::compile::abi::{Cache, ElasticArgs, MAX_PREFETCHES, Mailbox, PlanState, PrefetchedExpert, Work};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::ops::gemm::{GEMM_TILE_TOKENS, MAX_GEMV_ITEMS};
use crate::runtime::arena::{Arena, Region, aligned};
use crate::runtime::builder::{Builder, Placed};
use crate::runtime::queue::Kernel;
use crate::runtime::step::MAX_DECODE;

/// Staging covers the copies that fit while a long prompt's other kernels run.
const STAGING_BYTES: usize = 384 << 20;
/// The pinned ring covers the copies that fit while its threads wake and fill a group.
const PINNED_RING_BYTES: usize = 96 << 20;
const STAGING_GROUPS: usize = 4;
/// Rows that a prefill step may give the CPU in one layer.
const CPU_ROWS: usize = 2048;

/// One layer's experts. Each is gate, up and down in one run of bytes, the same in a slot as in host memory.
pub struct Layer {
    /// Its index in the program.
    op: usize,
    pub placement: Option<Placement>,
    /// The configured one, unless its placement calls for another.
    pub strategy: Strategy,
    pub first_expert: usize,
    pub count: usize,
    pub top_k: usize,
    pub bytes: usize,
    /// An expert's matrices, with addresses counted from its start.
    pub matrices: [Placed; 3],
    /// Each matrix's scales and then its bias. They are small, so those of all experts stay on the device.
    pub scales: Ptr<f32>,
    pub scales_per_expert: usize,
    pub class: usize,
    /// Only drafting steps run it.
    pub drafts: bool,
    pub host_offset: usize,
}

impl Layer {
    pub fn experts<'a>(&self, program: &'a Program) -> &'a [Mlp] {
        if let Op::Moe(moe) = &program.ops[self.op] { &moe.experts } else { &[] }
    }

    pub fn is_mapped(&self) -> bool {
        self.placement == Some(Placement::Mapped)
    }

    pub fn is_tiered(&self) -> bool {
        self.placement == Some(Placement::Tiered)
    }

    /// Whether host memory holds a copy of all of it.
    pub fn is_stored(&self) -> bool {
        self.strategy != Strategy::Resident && !self.is_mapped() && !self.is_tiered()
    }

    pub fn may_be_pinned(&self) -> bool {
        self.is_stored() && self.placement != Some(Placement::Cpu)
    }
}

/// The slots for experts of one size and strategy.
pub struct SlotClass {
    /// Whether its slots are a cache, which can give some up.
    pub is_elastic: bool,
    pub bytes: usize,
    pub experts: usize,
    pub first_slot: usize,
    pub slots: usize,
    pub start: Ptr<u8>,
}

impl SlotClass {
    pub fn size(&self) -> usize {
        self.slots * self.bytes
    }
}

/// A ring of groups of slots, through which prefill streams the experts that the cache lacks.
#[derive(Debug, Clone, Copy, Default)]
pub struct Staging {
    pub start: Ptr<u8>,
    pub groups: usize,
    pub group_slots: usize,
    pub slot_bytes: usize,
}

impl Staging {
    /// Of about `total` bytes, for a layer's `count` experts of `slot_bytes`.
    fn new(arena: &mut Arena, region: Region, total: usize, count: usize, slot_bytes: usize) -> Self {
        let slots = (total / slot_bytes).min(count / 2).max(2);
        let groups = slots.min(STAGING_GROUPS);
        let start = arena.take(region, slots / groups * groups * slot_bytes);
        Self { start, groups, group_slots: slots / groups, slot_bytes }
    }

    pub fn slot_count(&self) -> usize {
        self.groups * self.group_slots
    }

    /// The slots from a group's first on.
    pub fn slots(self, group: usize) -> impl Iterator<Item = Ptr<u8>> {
        (group * self.group_slots..self.slot_count()).map(move |slot| self.start.at(slot * self.slot_bytes))
    }
}

/// What the host uses to plan a prefill step.
pub struct Planning {
    pub report: Kernel,
    pub post: Kernel,
    pub posted: Ptr<u32>,
    pub host_counts: Ptr<u32>,
    pub host_slot_of: Ptr<u32>,
    pub host_tables: Ptr<u8>,
    pub tables: Ptr<u8>,
    pub table_bytes: usize,
}

/// What the prefetch of the next layer's experts works with. It outlasts an op, so it is not scratch.
pub struct Lookahead {
    pub scores: Ptr<f32>,
    pub guesses: Ptr<u32>,
    /// Layers take turns, as one's is written while the other's is being copied.
    pub lists: [Ptr<PrefetchedExpert>; 2],
}

pub struct Map {
    /// Whether any layer is not resident.
    pub offloaded: bool,
    /// Over all layers.
    pub experts: usize,
    pub layers: Vec<Layer>,
    pub classes: Vec<SlotClass>,
    pub host_bytes: usize,
    /// The cache in host memory of the tiered layers.
    pub tier: TierLayout,
    pub host_tables: HostTables,
    pub cache: Cache,
    pub resize_elastic: Kernel,
    /// These have each class's eviction window.
    pub elastic_args: ElasticArgs,
    /// Empty until the size of a page is known.
    pub elastic: ElasticPages,
    /// Where a copy of `cache.slot_of` goes now and then, for people to see.
    pub residency_snapshot: Ptr<u32>,
    pub counts: Ptr<u32>,
    pub state: Ptr<PlanState>,
    pub handshake: Kernel,
    pub mailbox: Mailbox,
    pub mailbox_rows: usize,
    pub staging: Staging,
    /// In host memory, for experts that are not pinned.
    pub pinned_ring: Staging,
    pub planning: Planning,
    pub lookahead: Lookahead,
}

impl Map {
    pub fn new(b: &mut Builder, program: &Program, state: Ptr<PlanState>) -> Self {
        let (layers, mut classes) = place_layers(b, program);
        let experts = layers.iter().map(|layer| layer.count).sum();
        let offloaded = layers.iter().any(|layer| layer.strategy != Strategy::Resident);
        let cacheable: usize = classes.iter().filter(|class| class.is_elastic).map(|class| class.experts).sum();
        let mut slots = 0;
        for (index, class) in classes.iter_mut().enumerate() {
            let resident = layers.iter().any(|layer| layer.class == index && layer.strategy == Strategy::Resident);
            class.first_slot = slots;
            class.slots = match class.is_elastic {
                true => b.config.experts.cache_slots.min(cacheable) * class.experts / cacheable,
                false => usize::from(resident) * class.experts,
            };
            class.start =
                b.arena.take(if resident && offloaded { Region::Resident } else { Region::Slots }, class.size());
            slots += class.slots;
        }

        let max = |size: fn(&Layer) -> usize| layers.iter().map(size).max().unwrap_or(0);
        let (count, top_k, bytes) = (max(|layer| layer.count), max(|layer| layer.top_k), max(|layer| layer.bytes));
        let (inputs, outputs) = (max(|layer| layer.matrices[0].cols), max(|layer| layer.matrices[2].rows));
        let pairs = b.config.max_num_batched_tokens * top_k;
        let mailbox_rows = if offloaded { pairs.min(CPU_ROWS.max(MAX_DECODE * top_k)) } else { 0 };
        let arena = &mut b.arena;
        let mailbox = Mailbox {
            flag: arena.take(Region::HostBuffers, 1),
            job: arena.take(Region::HostBuffers, 4),
            tasks: arena.take(Region::HostBuffers, 2 * count),
            input_rows: arena.take(Region::HostBuffers, mailbox_rows),
            inputs: arena.take(Region::HostBuffers, mailbox_rows * inputs),
            outputs: arena.take(Region::HostBuffers, mailbox_rows * outputs),
            staged: arena.take(Region::HostBuffers, if offloaded { bytes } else { 0 }),
        };
        let tier = TierLayout::new(&tiered_layers(&layers, program), b.config.experts.ram_bytes);
        let host_tables = HostTables::new(arena, if tier.is_empty() { 0 } else { experts + 1 });
        let cache = Cache {
            is_exclusive: (!tier.is_empty()).into(),
            slot_of: arena.take(Region::Tables, experts + 1),
            sources: arena.take(Region::Tables, experts + 1),
            addresses: arena.take(Region::Tables, slots),
            owners: arena.take(Region::Tables, slots),
            lfu_score: arena.take(Region::Tables, experts + 1),
        };
        let [staging, pinned_ring] =
            [(Region::Staging, STAGING_BYTES), (Region::HostBuffers, PINNED_RING_BYTES)].map(|(region, total)| {
                if offloaded { Staging::new(arena, region, total, count, bytes) } else { Staging::default() }
            });
        let table_bytes = aligned((MAX_GEMV_ITEMS * count + pairs / GEMM_TILE_TOKENS) * size_of::<Work>())
            + aligned(4 * mailbox_rows);
        let (residency_snapshot, counts) =
            (arena.take(Region::HostBuffers, experts), arena.take(Region::Tables, count));
        let elastic_args = ElasticArgs {
            cache,
            windows: arena.take(Region::Tables, classes.len()),
            taken_at: arena.take(Region::Tables, slots),
            classes: classes.len() as u32,
            no_owner: experts as u32,
            pages: 0,
        };
        let lookahead = Lookahead {
            // With a shared expert's gate, and padding.
            scores: arena.take(Region::Tables, if offloaded { MAX_DECODE * (count + 4) } else { 0 }),
            guesses: arena.take(Region::Tables, count),
            lists: [(); 2].map(|()| arena.take(Region::Tables, MAX_PREFETCHES + 1)),
        };
        let planning = Planning {
            posted: arena.take(Region::Tables, 1),
            host_counts: arena.take(Region::HostBuffers, count),
            host_slot_of: arena.take(Region::HostBuffers, experts),
            host_tables: arena.take(Region::HostBuffers, table_bytes),
            tables: arena.take(Region::Tables, table_bytes),
            table_bytes,
            report: b.kernel(Spec::new("moe/report_expert_counts.cu")),
            post: b.kernel(Spec::new("moe/cpu_dispatch.cu")),
        };
        let host_bytes = layers.iter().filter(|layer| layer.is_stored()).map(|layer| layer.count * layer.bytes).sum();
        Self {
            offloaded,
            experts,
            layers,
            classes,
            host_bytes,
            tier,
            host_tables,
            cache,
            handshake: b.kernel(Spec::new("moe/mailbox_handshake.cu")),
            resize_elastic: b.kernel(Spec::new("moe/elastic_kv_resize.cu")),
            elastic_args,
            elastic: ElasticPages::default(),
            residency_snapshot,
            counts,
            state,
            mailbox,
            mailbox_rows,
            staging,
            pinned_ring,
            planning,
            lookahead,
        }
    }

    /// Of the mapped experts, and of the tiered ones that neither cache has room for.
    pub fn disk_bytes(&self) -> usize {
        let bytes = |layer: &Layer| layer.count * layer.bytes;
        let on_device = self.classes.iter().enumerate().map(|(index, class)| {
            let tiered = self.layers.iter().filter(|layer| layer.class == index && layer.is_tiered());
            tiered.map(bytes).sum::<usize>() / class.bytes * class.slots / class.experts * class.bytes
        });
        let mapped: usize = self.layers.iter().filter(|layer| layer.is_mapped()).map(bytes).sum();
        mapped + self.tier.uncached_bytes().saturating_sub(on_device.sum())
    }

    pub fn layer_of(&self, expert: usize) -> &Layer {
        &self.layers[self.layers.partition_point(|layer| layer.first_expert <= expert) - 1]
    }

    /// The address of a slot of a layer's class.
    pub fn slot_address(&self, layer: &Layer, slot: usize) -> Ptr<u8> {
        let class = &self.classes[layer.class];
        class.start.at((slot - class.first_slot) * class.bytes)
    }
}

pub fn tiered_layers<'a>(layers: &[Layer], program: &'a Program) -> Vec<TierLayer<'a>> {
    layers.iter().filter(|layer| layer.is_tiered()).map(|layer| (layer.first_expert, layer.experts(program))).collect()
}

fn place_layers(b: &mut Builder, program: &Program) -> (Vec<Layer>, Vec<SlotClass>) {
    let (mut layers, mut classes) = (Vec::<Layer>::new(), Vec::<SlotClass>::new());
    let (mut first_expert, mut host_offset) = (0, 0);
    for (index, op) in program.ops.iter().enumerate() {
        let Op::Moe(moe) = op else { continue };
        if op.needs_cpu() {
            continue;
        }
        let strategy = match (moe.placement(), b.config.experts.strategy) {
            (Some(Placement::Device), _) => Strategy::Resident,
            (Some(Placement::Cpu), _) | (Some(_), Strategy::Resident) => Strategy::Cpu,
            (_, strategy) => strategy,
        };
        let (count, (matrices, bytes, scales_per_expert)) = (moe.experts.len(), place_expert(&moe.experts[0]));
        let like = layers.iter().find(|layer| (layer.bytes, layer.strategy) == (bytes, strategy));
        let class = like.map(|layer| layer.class).unwrap_or_else(|| {
            let is_elastic = matches!(strategy, Strategy::Offload | Strategy::Hybrid);
            classes.push(SlotClass { is_elastic, bytes, experts: 0, first_slot: 0, slots: 0, start: Ptr::default() });
            classes.len() - 1
        });
        classes[class].experts += count;
        let (scales, top_k) = (b.arena.take(Region::Weights, count * scales_per_expert), moe.router.top_k);
        let layer = Layer {
            op: index,
            placement: moe.placement(),
            strategy,
            first_expert,
            count,
            top_k,
            bytes,
            matrices,
            scales,
            scales_per_expert,
            class,
            drafts: !program.role(index).runs(false),
            host_offset,
        };
        first_expert += count;
        host_offset += if layer.is_stored() { count * bytes } else { 0 };
        layers.push(layer);
    }
    (layers, classes)
}

/// An expert's matrices from address 0, its bytes, and its number of scales and biases.
fn place_expert(mlp: &Mlp) -> ([Placed; 3], usize, usize) {
    let ((starts, bytes), mut scales) = (mlp.packed_layout(), 0);
    let matrices = [0, 1, 2].map(|index| {
        let matrix = mlp.matrices()[index];
        let (format, rows, cols) = (matrix.format, matrix.rows, matrix.cols);
        let (data, first_scale) = (Ptr::default().at(starts[index]), Ptr::default().at(scales));
        let bias = mlp.biases.is_some().then(|| first_scale.at(matrix.scales.len()));
        scales += matrix.scales.len() + bias.map_or(0, |_| rows);
        Placed { format, rows, cols, data, scales: first_scale, bias }
    });
    (matrices, bytes, scales)
}

/// An expert's part of [`Layer::scales`].
pub fn scales_and_biases(mlp: &Mlp) -> impl Iterator<Item = f32> {
    let bias = |index: usize| mlp.biases.as_ref().map_or(&[][..], |biases| &biases[index]);
    mlp.matrices()
        .into_iter()
        .enumerate()
        .flat_map(move |(index, matrix)| matrix.scales.iter().chain(bias(index)))
        .copied()
}
