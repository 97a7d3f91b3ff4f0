//! A program laid out for one device, before anything is allocated or loaded.

use spillway_backend::{Blob, Choices, Footprint, Layout, MAX_VERIFIED_ROWS, Place, Program, SHORT_ROWS, Use};

use crate::abi::{ANSWER_WORDS, PlanState};
use crate::arena::{Arena, Region, aligned};
use crate::builder::{Builder, Content};
use crate::driver::Target;
use crate::experts::{Loans, Map};
use crate::handover::Handover;
use crate::host_ops::HostOps;
use crate::ops::Pass;
use crate::profile;
use crate::shared::Ptr;
use crate::source::Spec;
use crate::step::{MAX_DECODE, Parts, Step};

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
pub struct Wiring {
    pub pass: Pass,
    pub buffers: Vec<Ptr<u8>>,
    pub pages: Parts,
    pub states: Parts,
    pub tables: Exchange,
    pub extras: Exchange,
    pub report: Exchange,
    pub handover: Handover,
}

pub struct Blueprint {
    pub wiring: Wiring,
    pub map: Map,
    pub host_ops: HostOps,
    /// Where kernels note their times while profiling.
    pub stamps: Ptr<u64>,
    pub arena: Arena,
    pub specs: Vec<Spec>,
    pub uploads: Vec<(Ptr<u8>, Content)>,
    pub host_copies: Vec<(Ptr<u8>, Blob)>,
}

impl Blueprint {
    /// Lays out a checked program. Its sizes do not depend on the choices.
    pub fn new(target: &Target, program: &Program, layout: &Layout, choices: &Choices, arena: Arena) -> Self {
        let mut b = Builder::new(target, program, layout, arena);
        let (picks, vocabulary) = program.sampler().map_or((0, 0), |op| (layout.step_tokens, op.vocabulary));
        let tables = Exchange::new(&mut b.arena, Step::capacity(layout));
        let extras = Exchange::new(&mut b.arena, Step::extras_capacity(layout, vocabulary));
        let report = Exchange::new(&mut b.arena, answers_offset() + picks * ANSWER_WORDS * 4);
        let handover = if program.is_whole() { Handover::default() } else { Handover::new(&mut b.arena) };
        let stamps = b.arena.take(Region::Tables, profile::MOST_LAUNCHES);
        let mut map = Map::new(&mut b, program, report.device.cast());
        let (answers, mut host_ops) = (report.device.at(answers_offset()).cast(), HostOps::default());
        let pass = Pass::new(&mut b, program, choices, &map, answers, &mut host_ops);
        let Builder { mut arena, specs, uploads, host_copies, buffers, page_bytes, state_bytes, .. } = b;
        map.loans = Loans::new(&map.classes, layout.lendable_pages, page_bytes);
        let mut parts =
            |region, count: usize, bytes| Parts { start: arena.take(region, count.saturating_mul(bytes)), bytes };
        let (pages, states) = (
            parts(Region::Pages, layout.own_pages(), page_bytes),
            parts(Region::States, layout.state_slots, state_bytes),
        );
        Self {
            wiring: Wiring { pass, buffers, pages, states, tables, extras, report, handover },
            map,
            host_ops,
            stamps,
            arena,
            specs,
            uploads,
            host_copies,
        }
    }

    pub fn footprint(&self, target: &Target, program: &Program, layout: &Layout) -> Footprint {
        // Drafts add rows to a few sequences.
        let sizes = layout.sequences.min(MAX_DECODE) + (layout.sequences * SHORT_ROWS).min(MAX_VERIFIED_ROWS);
        let graphs = (sizes * program.ops.len()) as u64 * GRAPH_RESERVE_PER_OP;
        let driver =
            Use { name: "driver", place: Place::Device, bytes: target.context_memory + DRIVER_RESERVE + graphs };
        let experts = [(Place::Host, self.map.host_bytes), (Place::Disk, self.map.mapped_bytes())];
        let experts = experts.map(|(place, bytes)| Use { name: "experts", place, bytes: bytes as u64 });
        let mut lines = Vec::from_iter(self.arena.uses().chain([driver]).chain(experts).filter(|line| line.bytes > 0));
        for line in self.host_ops.uses(layout) {
            match lines.iter_mut().find(|known| (known.name, known.place) == (line.name, line.place)) {
                Some(known) => known.bytes += line.bytes,
                None => lines.push(line),
            }
        }
        Footprint(lines)
    }
}
