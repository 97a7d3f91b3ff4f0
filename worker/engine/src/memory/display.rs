//! A memory plan as people read it.

use spillway_ir::{BackendConfig, Moe, Op, PAGE_TOKENS, Place, Placement, Program, Strategy};
use spillway_proto::{Capacity, MemoryUse};

use super::placement::cacheable;
use super::{Plan, caches};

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

    /// The footprint's lines, each with the figure that sets its size. `program` has the placements that it is for.
    pub fn lines(&self, device: &str, program: &Program) -> Vec<MemoryUse> {
        let on_gpu = self.footprint.total(Place::Device) > 0;
        let cached: usize = cacheable(program).map(|moe| moe.experts.len()).sum();
        let experts = |counts: &dyn Fn(Option<Placement>) -> bool| {
            let moes = program.moes().filter(|moe: &&Moe| counts(moe.placement()));
            format!("{} experts", moes.map(|moe| moe.experts.len()).sum::<usize>())
        };
        let resident = on_gpu && self.backend_config.experts.strategy == Strategy::Resident;
        let pins = |name| {
            let tables = program.ops.iter().filter(|op| matches!(op, Op::Embed(_)) == (name == "embedding"));
            tables.filter_map(Op::table).any(|table| table.placement == Some(Placement::Pinned))
        };
        let backend_config = &self.backend_config;
        let strategy = backend_config.experts.strategy;
        let lines = self.footprint.0.iter().filter(|line| line.bytes > 0).map(|line| {
            let detail = match (line.name, line.place) {
                ("KV cache", _) if backend_config.elastic_pages > 0 => {
                    let [own, all] =
                        [backend_config.fixed_pages(), backend_config.pages].map(|pages| pages * PAGE_TOKENS);
                    format!("{own} tokens, and up to {all} by borrowing from the experts")
                }
                ("KV cache", _) => format!("{} tokens", backend_config.pages * PAGE_TOKENS),
                ("activations" | "recurrent state", Place::Host) if on_gpu => "for ops on the CPU".into(),
                ("recurrent state", _) => {
                    format!("{}, for requests and snapshots", count(backend_config.state_slots, "slot"))
                }
                ("activations", _) => {
                    format!(
                        "{} a step, {}",
                        count(backend_config.max_num_batched_tokens, "token"),
                        count(backend_config.sequences, "request")
                    )
                }
                ("expert cache" | "experts", Place::Device) if caches(strategy) => {
                    format!("{} of {cached} experts, {}", backend_config.experts.cache_slots, strategy.name())
                }
                ("resident experts", _) => {
                    experts(&|placement| placement == Some(Placement::Device) || placement.is_none() && resident)
                }
                ("expert cache" | "experts", Place::Device) => {
                    experts(&|placement| matches!(placement, None | Some(Placement::Device)))
                }
                ("experts", Place::Host) => experts(&|placement| {
                    placement.map_or(!resident, |placement| matches!(placement, Placement::Pinned | Placement::Cpu))
                }),
                ("experts", Place::Disk) => experts(&|placement| placement == Some(Placement::Mapped)) + ", mapped",
                (_, Place::Disk) => "mapped".into(),
                (name @ ("embedding" | "n-gram table"), _) if pins(name) => "pinned".into(),
                ("weights" | "n-gram table", _) if on_gpu => "for ops on the CPU".into(),
                _ => String::new(),
            };
            let place = match line.place {
                Place::Device => device,
                Place::Host => "host",
                Place::Disk => "disk",
            };
            MemoryUse { name: line.name.into(), place: place.into(), bytes: line.bytes, detail }
        });
        lines.collect()
    }
}
