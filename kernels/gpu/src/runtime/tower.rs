//! A vision tower that takes device memory only while it runs.
//!
//! Its weights stay in pinned host memory. Those of the next pass are copied while one runs, into two buffers in turn.
//! These and the activations lie in slots that the expert cache lends. Only where it cannot does the memory plan set
//! room aside. Passes are lowered for each tile, so that a small one borrows little.

use half::bf16;
use half::vec::HalfFloatVecExt;
use spillway_ir::{BackendConfig, Choices, PassKind, Result, Tile, Tower, TowerPass};

use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::{Event, Stream, Target};
use crate::expert_cache::{Loan, Map};
use crate::ops::Pass;
use crate::runtime::arena::{Arena, Region, aligned};
use crate::runtime::backend::Memory;
use crate::runtime::builder::{Builder, Content};
use crate::runtime::host_ops::HostOps;
use crate::runtime::queue::Queue;
use crate::runtime::step::{Pages, Parts, Step, Tables};

/// What a pass takes, one after the other.
const WORK: [Region; 4] = [Region::Activations, Region::Scratch, Region::Pages, Region::Tables];

/// What passes are lowered with.
#[derive(Clone, Copy)]
struct Lowerer<'a> {
    target: &'a Target,
    tower: &'a Tower,
    config: &'a BackendConfig,
    choices: &'a Choices,
    map: &'a Map,
}

struct Lowered {
    pass: Pass,
    arena: Arena,
    uploads: Vec<(Ptr<u8>, Content)>,
    port: Option<Ptr<u8>>,
    pages: Parts,
    tables: Ptr<u8>,
}

fn table_bytes(config: &BackendConfig) -> usize {
    Step::capacity(config, &[]) + Step::image_capacity(config)
}

impl Lowerer<'_> {
    /// `specs` are the kernels that are known so far. All passes have the hidden states in one place.
    fn lower(self, pass: &TowerPass, patches: usize, arena: Arena, hidden: Ptr<u8>, specs: &mut Vec<Spec>) -> Lowered {
        let config = Tower::config(self.tower.rows(pass, patches), self.config);
        let mut program = pass.program.clone();
        program.buffers[Tower::HIDDEN.0].width = 0;
        let mut b = Builder::new(self.target, &program, &config, arena);
        (b.buffers[Tower::HIDDEN.0], b.specs) = (hidden, std::mem::take(specs));
        let lowered = Pass::new(&mut b, &pass.program, self.choices, self.map, Ptr::default(), &mut HostOps::default());
        let (_, bytes) = b.cache_groups[0];
        let pages = Parts { start: b.arena.take(Region::Pages, config.pages * bytes), bytes };
        let tables = b.arena.take(Region::Tables, table_bytes(&config));
        *specs = b.specs;
        let port = b.buffers.get(Tower::PORT.0).copied();
        Lowered { pass: lowered, arena: b.arena, uploads: b.uploads, port, pages, tables }
    }

    /// Each pass from address 0.
    fn measure(self, patches: usize, specs: &mut Vec<Spec>) -> Vec<Lowered> {
        self.tower
            .passes
            .iter()
            .map(|pass| self.lower(pass, patches, Arena::default(), Ptr::default(), specs))
            .collect()
    }

    /// The bytes of the hidden states, of each of the two buffers for weights, and of the work of a pass.
    fn sizes(self, patches: usize, measured: &[Lowered]) -> [usize; 4] {
        let largest = |regions: &[Region]| {
            let bytes = |pass: &Lowered| regions.iter().map(|&region| pass.arena.extent(region).1).sum();
            measured.iter().map(bytes).max().unwrap_or(0)
        };
        let (hidden, weights) = (patches * self.tower.widths()[0] * size_of::<f32>(), largest(&[Region::Weights]));
        [aligned(hidden), weights, weights, largest(&WORK)]
    }
}

/// Where a tower lies.
pub struct TowerPlan {
    choices: Choices,
    /// All of the program's kernels, in the queue's order.
    specs: Vec<Spec>,
    /// In host memory: each pass's weights with their size, and the tables of a step.
    weights: Vec<(Ptr<u8>, usize)>,
    tables: Ptr<u8>,
    /// Set if the expert cache cannot lend what the largest tile needs.
    own_memory: Option<Ptr<u8>>,
}

impl TowerPlan {
    /// The map must have its elastic pages, and the builder all other kernels.
    pub fn new(b: &mut Builder, tower: &Tower, choices: &Choices, map: &Map) -> Self {
        let choices = choices.of_tower();
        let lowerer = Lowerer { target: b.target, tower, config: b.config, choices: &choices, map };
        let measured = lowerer.measure(tower.max_patches, &mut b.specs);
        let bytes = lowerer.sizes(tower.max_patches, &measured).iter().sum();
        let own_memory = Loan::new(map, bytes).is_none().then(|| b.arena.take(Region::Tower, bytes));
        let keep = |pass: Lowered| {
            let (_, bytes) = pass.arena.extent(Region::Weights);
            let start = b.arena.take(Region::HostTower, bytes);
            b.host_copies
                .extend(pass.uploads.into_iter().map(|(to, content)| (start.at(to.0 as usize), content.into_blob())));
            (start, bytes)
        };
        let weights = measured.into_iter().map(keep).collect();
        let tables = b.arena.take(Region::HostTower, table_bytes(&Tower::config(tower.max_patches, b.config)));
        Self { choices, specs: b.specs.clone(), weights, tables, own_memory }
    }
}

pub struct GpuTower {
    plan: TowerPlan,
    copies: Stream,
    copied: Event,
    ended: Event,
}

impl GpuTower {
    pub fn new(plan: TowerPlan, queue: &mut Queue) -> Result<Self> {
        Ok(Self { plan, copies: queue.side_stream()?, copied: queue.event()?, ended: queue.event()? })
    }

    fn wait(&self, Memory { queue, experts, .. }: &mut Memory) -> Result<()> {
        queue.record(self.ended)?;
        experts.wait(queue, self.ended)
    }

    /// Runs all passes on a checked tile that has had none. `tower` and `config` are those that the plan was made for.
    pub fn encode(
        &mut self,
        memory: &mut Memory,
        tower: &Tower,
        config: &BackendConfig,
        tile: &mut Tile,
    ) -> Result<()> {
        let (driver, map, patches) = (memory.queue.driver.clone(), memory.experts.map.clone(), tile.span.len);
        let lowerer = Lowerer { target: driver.target(), tower, config, choices: &self.plan.choices, map: &map };
        let measured = lowerer.measure(patches, &mut self.plan.specs);
        let sizes = lowerer.sizes(patches, &measured);
        let loan = Loan::new(&map, sizes.iter().sum()).filter(|_| self.plan.own_memory.is_none());
        let mut next =
            self.plan.own_memory.or(loan.as_ref().map(|loan| loan.start)).expect("the largest tile could borrow");
        let [hidden, even, odd, work] = sizes.map(|bytes| {
            next = next.at(bytes);
            Ptr::new(next.0 - bytes as u64)
        });
        let weights = [even, odd];
        let pixels: Vec<u16> = Vec::<bf16>::from_f32_slice(&tile.pixels).reinterpret_into();

        self.wait(memory)?;
        if loan.is_some() {
            memory.experts.begin_prefill(&mut memory.queue, 0, loan.as_ref())?;
        }
        // SAFETY: the sizes have room for the hidden states, and the steps that used these slots have ended.
        unsafe { driver.upload(hidden.0, bytemuck::cast_slice(&tile.hidden))? };
        self.send(memory, 0, weights)?;
        for (index, (pass, measured)) in tower.passes.iter().zip(&measured).enumerate() {
            let arena =
                measured.arena.packed_at(&[Region::Weights], weights[index % 2]).packed_at(&WORK, work).emptied();
            let lowered = lowerer.lower(pass, patches, arena, hidden, &mut self.plan.specs);
            if let (PassKind::Patches, Some(port)) = (pass.kind, lowered.port) {
                // SAFETY: the port holds a checked tile's pixels, and no pass has run.
                unsafe { driver.upload(port.0, bytemuck::cast_slice(&pixels))? };
                driver.synchronize()?;
            }
            let batch = tower.batch(pass, tile);
            let config = Tower::config(batch.tokens.len(), config);
            // The pass before has then done with its tables, and with the buffer that the next one's weights go to.
            self.wait(memory)?;
            memory.queue.await_event(self.copied)?;
            self.send(memory, index + 1, weights)?;

            let Memory { queue, experts, pinned } = &mut *memory;
            // SAFETY: the copy that last read the tables has ended.
            let room = unsafe { pinned.slice(self.plan.tables, table_bytes(&config)) };
            let split = Step::capacity(&config, &[]);
            let (tables, extras) = room.split_at_mut(split);
            let mut out =
                [(tables, 0), (extras, split)].map(|(out, at)| Tables { out, device: lowered.tables.at(at), used: 0 });
            let pages = Pages { own: lowered.pages, fixed_count: config.pages, elastic: &[], windows: &[] };
            let step = Step::write(&batch, &config, experts, pages, Parts::default(), &mut out)?;
            for (at, written) in [0, split].into_iter().zip(out) {
                queue.copy(written.device, self.plan.tables.at(at), written.used)?;
            }
            lowered.pass.segments(false).try_for_each(|(ops, _)| lowered.pass.launch(ops, queue, &step, experts))?;

            if let (PassKind::Projector(part), Some(port)) = (pass.kind, lowered.port) {
                tile.parts[part] = vec![0.0; step.tokens * pass.program.buffers[Tower::PORT.0].width];
                self.wait(memory)?;
                // SAFETY: the port holds this many values, and the pass has ended.
                unsafe { driver.download(bytemuck::cast_slice_mut(&mut tile.parts[part]), port.0)? };
            }
        }
        tile.next_pass = tower.passes.len();
        memory.experts.refill_lent_slots(&mut memory.queue)
    }

    /// Starts copying the weights of a pass, if there is one of this index.
    fn send(&self, Memory { queue, pinned, .. }: &Memory, index: usize, buffers: [Ptr<u8>; 2]) -> Result<()> {
        let Some(&(from, bytes)) = self.plan.weights.get(index).filter(|(_, bytes)| *bytes > 0) else { return Ok(()) };
        // SAFETY: the buffer fits any pass's weights and its last reader has ended. Nothing writes the source.
        unsafe { queue.driver.copy_in(self.copies, buffers[index % 2].0, pinned.slice(from, bytes))? };
        queue.driver.record(self.copies, self.copied)
    }
}
