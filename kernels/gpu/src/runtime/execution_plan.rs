//! The execution plan: a program laid out for one device, before anything is allocated or loaded.

use spillway_ir::{
    BackendConfig, Blob, Choices, Footprint, MAX_GRAPHED_DRAFT_ROWS, Place, Program, SHORT_ROWS, Use, UseKind,
};

use crate::compile::abi::{ANSWER_WORDS, PlanState};
use crate::compile::shared::Ptr;
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::expert_cache::{ElasticPages, Map};
use crate::ops::Pass;
use crate::runtime::arena::{Arena, Region, aligned};
use crate::runtime::block_copies::Staging;
use crate::runtime::builder::{Builder, Content};
use crate::runtime::elastic_step::{self, ElasticStep};
use crate::runtime::host_ops::HostOps;
use crate::runtime::profile;
use crate::runtime::stage_io::StageIo;
use crate::runtime::step::{MAX_DECODE, Parts, Step};
use crate::runtime::tower::TowerPlan;

/// Device memory that the driver takes for compiled kernels and its own buffers, and for each op of a graph.
const DRIVER_RESERVE: u64 = 48 << 20;
const GRAPH_RESERVE_PER_OP: u64 = 16 << 10;

/// A buffer on the device, and its counterparts on the host for the two steps in flight.
#[derive(Debug, Clone, Copy)]
pub struct Exchange {
    pub device: Ptr<u8>,
    pub host: [Ptr<u8>; 2],
    pub bytes: usize,
}

impl Exchange {
    fn new(arena: &mut Arena, bytes: usize) -> Self {
        Self {
            device: arena.take(Region::Tables, bytes),
            host: [(); 2].map(|()| arena.take(Region::HostBuffers, bytes)),
            bytes,
        }
    }
}

/// A step's report is the planner's state, and from here on its answers.
pub fn answers_offset() -> usize {
    aligned(size_of::<PlanState>())
}

/// What running a step needs.
pub struct StepPlan {
    pub pass: Pass,
    /// The most rows that it takes. Larger steps are elastic.
    pub rows: usize,
    pub elastic_steps: Vec<ElasticStep>,
    pub buffers: Vec<Ptr<u8>>,
    /// Those of the full-attention cache group, and each sliding window with those of its group.
    pub pages: Parts,
    pub window_pages: Vec<(usize, Parts)>,
    pub states: Parts,
    pub tables: Exchange,
    pub extras: Exchange,
    pub report: Exchange,
    pub stage_io: StageIo,
    /// Empty in a stage of a pipeline.
    pub block_staging: Staging,
    pub image_rows: Vec<(usize, Ptr<f32>)>,
    /// Until the back end takes it.
    pub tower: Option<TowerPlan>,
}

pub struct ExecutionPlan {
    pub step_plan: StepPlan,
    pub map: Map,
    pub host_ops: HostOps,
    /// Where kernels note their times while profiling.
    pub stamps: Ptr<u64>,
    pub arena: Arena,
    pub specs: Vec<Spec>,
    pub uploads: Vec<(Ptr<u8>, Content)>,
    pub host_copies: Vec<(Ptr<u8>, Blob)>,
}

impl ExecutionPlan {
    /// Lays out a checked program. Its sizes do not depend on the choices.
    pub fn new(target: &Target, program: &Program, config: &BackendConfig, choices: &Choices, arena: Arena) -> Self {
        if config.elastic_tokens == 0 {
            return Self::lay_out(target, program, config, choices, arena);
        }
        let all_fixed = elastic_step::with_rows(config, config.max_num_batched_tokens);
        let [elastic, fixed] =
            [config, &all_fixed].map(|it| Self::lay_out(target, program, it, choices, arena.clone()));
        if elastic_step::can_borrow(&elastic, program, fixed.arena.step_bytes()) { elastic } else { fixed }
    }

    /// The same, with activations for the config's fixed rows alone.
    pub fn lay_out(
        target: &Target,
        program: &Program,
        config: &BackendConfig,
        choices: &Choices,
        arena: Arena,
    ) -> Self {
        let mut b = Builder::new(target, program, config, arena);
        let (sample_requests, vocabulary) =
            program.sampler().map_or((0, 0), |op| (config.max_num_batched_tokens, op.vocabulary));
        let tables = Exchange::new(&mut b.arena, Step::capacity(config, &program.windows()));
        let extras = Exchange::new(&mut b.arena, Step::extras_capacity(config, vocabulary));
        let report = Exchange::new(&mut b.arena, answers_offset() + sample_requests * ANSWER_WORDS * 4);
        let stage_io = if program.is_whole() { StageIo::default() } else { StageIo::new(&mut b.arena) };
        let stamps = b.arena.take(Region::Tables, profile::MAX_LAUNCHES);
        let mut map = Map::new(&mut b, program, report.device.cast());
        let (answers, mut host_ops) = (report.device.at(answers_offset()).cast(), HostOps::default());
        let pass = Pass::new(&mut b, program, choices, &map, answers, &mut host_ops);
        let (_, page_bytes) = b.cache_groups[0];
        map.elastic = ElasticPages::new(&map.classes, config.elastic_pages, page_bytes);
        let tower = program.tower().map(|tower| TowerPlan::new(&mut b, tower, choices, &map));
        let Builder { mut arena, specs, uploads, host_copies, buffers, cache_groups, state_bytes, image_rows, .. } = b;
        let in_all_groups = cache_groups.iter().map(|(_, bytes)| bytes).sum();
        let block_staging = program.is_whole().then(|| Staging::new(&mut arena, config, in_all_groups, state_bytes));
        let mut parts =
            |region, count: usize, bytes| Parts { start: arena.take(region, count.saturating_mul(bytes)), bytes };
        let (pages, states) = (
            parts(Region::Pages, config.fixed_pages(), page_bytes),
            parts(Region::States, config.state_slots, state_bytes),
        );
        let window_pages = cache_groups
            .into_iter()
            .filter_map(|(window, bytes)| Some((window?, parts(Region::Pages, config.group_pages(window), bytes))))
            .collect();
        Self {
            step_plan: StepPlan {
                pass,
                rows: config.fixed_tokens(),
                elastic_steps: Vec::new(),
                buffers,
                pages,
                window_pages,
                states,
                tables,
                extras,
                report,
                stage_io,
                block_staging: block_staging.unwrap_or_default(),
                image_rows,
                tower,
            },
            map,
            host_ops,
            stamps,
            arena,
            specs,
            uploads,
            host_copies,
        }
    }

    pub fn footprint(&self, target: &Target, program: &Program, config: &BackendConfig) -> Footprint {
        // Drafts add rows to a few sequences.
        let sizes = config.sequences.min(MAX_DECODE) + (config.sequences * SHORT_ROWS).min(MAX_GRAPHED_DRAFT_ROWS);
        let graphs = (sizes * program.ops.len()) as u64 * GRAPH_RESERVE_PER_OP;
        let driver =
            Use { kind: UseKind::Driver, place: Place::Device, bytes: target.context_memory + DRIVER_RESERVE + graphs };
        let experts = [
            (UseKind::Experts, Place::Host, self.map.host_bytes + self.map.tier.cached_bytes()),
            (UseKind::ExpertStaging, Place::Host, self.map.tier.staging_bytes()),
            (UseKind::Experts, Place::Disk, self.map.disk_bytes()),
        ];
        let experts = experts.map(|(kind, place, bytes)| Use { kind, place, bytes: bytes as u64 });
        let mut lines = Vec::from_iter(self.arena.uses().chain([driver]).chain(experts).filter(|line| line.bytes > 0));
        for line in self.host_ops.uses(config) {
            match lines.iter_mut().find(|known| (known.kind, known.place) == (line.kind, line.place)) {
                Some(known) => known.bytes += line.bytes,
                None => lines.push(line),
            }
        }
        Footprint(lines)
    }
}
