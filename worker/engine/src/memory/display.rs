//! A memory plan as people read it.

use spillway_ir::{BackendConfig, Moe, Op, PAGE_TOKENS, Place, Placement, Program, Strategy, UseKind};
use spillway_proto::{Capacity, MemoryUse};

use super::placement::cacheable;
use super::{Plan, caches};

const SHARED: &str = "shared with other workers";

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn capacity(backend_config: &BackendConfig, prefill_tokens: usize, context: usize) -> Capacity {
    Capacity {
        pages: backend_config.pages as u32,
        page_tokens: PAGE_TOKENS as u32,
        max_running: backend_config.sequences as u32,
        max_prefill_tokens: prefill_tokens as u32,
        max_model_len: context as u32,
    }
}

impl Plan {
    pub fn capacity(&self) -> Capacity {
        capacity(&self.backend_config, self.prefill_tokens, self.context)
    }

    fn activations_detail(&self) -> String {
        let config = &self.backend_config;
        let mut detail = format!("{} a step", count(config.fixed_tokens(), "token"));
        if config.elastic_tokens > 0 {
            detail += &format!(", and up to {} by borrowing from the experts", config.max_num_batched_tokens);
        }
        format!("{detail}, {}", count(config.sequences, "request"))
    }

    fn kv_cache_detail(&self, program: &Program) -> String {
        let config = &self.backend_config;
        let mut detail = format!("{} tokens", config.fixed_pages() * PAGE_TOKENS);
        if config.elastic_pages > 0 {
            detail += &format!(", and up to {} by borrowing from the experts", config.pages * PAGE_TOKENS);
        }
        for window in program.windows() {
            let pages = config.group_pages(Some(window));
            if pages != config.fixed_pages() {
                detail += &format!("; {} in layers with a window of {window}", pages * PAGE_TOKENS);
            }
        }
        detail
    }

    /// The footprint's lines, each with the figure that sets its size. `program` has the placements that it is for.
    pub fn lines(&self, device: &str, program: &Program, shares_weights: bool) -> Vec<MemoryUse> {
        let on_gpu = self.footprint.total(Place::Device) > 0;
        let cached: usize = cacheable(program).map(|moe| moe.experts.len()).sum();
        let experts = |counts: &dyn Fn(Option<Placement>) -> bool| {
            let moes = program.moes().filter(|moe: &&Moe| counts(moe.placement()));
            format!("{} experts", moes.map(|moe| moe.experts.len()).sum::<usize>())
        };
        let resident = on_gpu && self.backend_config.experts.strategy == Strategy::Resident;
        let pins = |kind| {
            let tables = program.ops.iter().filter(|op| matches!(op, Op::Embed(_)) == (kind == UseKind::Embedding));
            tables.filter_map(Op::table).any(|table| table.placement == Some(Placement::Pinned))
        };
        let is_tiered = program.moes().any(|moe| moe.placement() == Some(Placement::Tiered));
        let backend_config = &self.backend_config;
        let strategy = backend_config.experts.strategy;
        let lines = self.footprint.0.iter().filter(|line| line.bytes > 0).map(|line| {
            let detail = match (line.kind, line.place) {
                (UseKind::KvCache, _) => self.kv_cache_detail(program),
                (UseKind::Activations | UseKind::RecurrentState, Place::Host) if on_gpu => "for ops on the CPU".into(),
                (UseKind::RecurrentState, _) => {
                    format!("{}, for requests and snapshots", count(backend_config.state_slots, "slot"))
                }
                (UseKind::PrefixCache, _) => "for evicted prefixes, taken as they come".into(),
                (UseKind::Activations, _) => self.activations_detail(),
                (UseKind::Experts, Place::Device) if caches(strategy) => {
                    format!("{} of {cached} experts, {}", backend_config.experts.cache_slots, strategy.name())
                }
                (UseKind::ResidentExperts, _) => {
                    experts(&|placement| placement == Some(Placement::Device) || placement.is_none() && resident)
                }
                (UseKind::Experts, Place::Device) => {
                    experts(&|placement| matches!(placement, None | Some(Placement::Device)))
                }
                (UseKind::Experts, Place::Host) if is_tiered => {
                    if on_gpu { "the most used of those that the device lacks" } else { "the most used" }.into()
                }
                (UseKind::Experts, Place::Disk) if is_tiered => "the rest, read as they are needed".into(),
                (UseKind::Experts, Place::Host) => experts(&|placement| {
                    placement.map_or(!resident, |placement| matches!(placement, Placement::Pinned | Placement::Cpu))
                }),
                (UseKind::Experts, Place::Disk) => {
                    experts(&|placement| placement == Some(Placement::Mapped)) + ", mapped"
                }
                (_, Place::Disk) => "mapped".into(),
                (kind @ (UseKind::Embedding | UseKind::NgramTable), _) if pins(kind) => "pinned".into(),
                (UseKind::Weights | UseKind::NgramTable, _) if on_gpu => "for ops on the CPU".into(),
                _ => String::new(),
            };
            let is_shared = shares_weights
                && line.place == Place::Host
                && match line.kind {
                    UseKind::Experts => !is_tiered,
                    UseKind::Embedding | UseKind::NgramTable => true,
                    UseKind::Weights => !on_gpu,
                    _ => false,
                };
            let detail = match (is_shared, detail.is_empty()) {
                (false, _) => detail,
                (true, true) => SHARED.into(),
                (true, false) => format!("{detail}, {SHARED}"),
            };
            let place = match line.place {
                Place::Device => device,
                Place::Host => "host",
                Place::Disk => "disk",
            };
            MemoryUse { name: line.kind.name().into(), place: place.into(), bytes: line.bytes, detail }
        });
        lines.collect()
    }
}
