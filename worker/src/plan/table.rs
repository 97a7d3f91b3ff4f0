//! A plan as people read it.

use spillway_backend::{PAGE_TOKENS, Place};
use spillway_proto::{Capacity, MemoryUse};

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

impl Plan {
    pub fn capacity(&self) -> Capacity {
        Capacity {
            pages: self.layout.pages as u32,
            page_tokens: PAGE_TOKENS as u32,
            max_running: self.layout.sequences as u32,
            max_prefill_tokens: self.prefill_tokens as u32,
            max_model_len: self.context as u32,
        }
    }

    /// The footprint's lines, each with the figure that sets its size. `experts` is how many the model has.
    pub fn lines(&self, device: &str, experts: usize) -> Vec<MemoryUse> {
        let layout = &self.layout;
        let strategy = layout.experts.strategy;
        let lines = self.footprint.0.iter().filter(|line| line.bytes > 0).map(|line| {
            let detail = match (line.name, line.place) {
                ("KV cache", _) if layout.lendable_pages > 0 => {
                    let [own, all] = [layout.own_pages(), layout.pages].map(|pages| pages * PAGE_TOKENS);
                    format!("{own} tokens, and up to {all} by borrowing from the experts")
                }
                ("KV cache", _) => format!("{} tokens", layout.pages * PAGE_TOKENS),
                ("recurrent state", _) => format!("{}, for requests and snapshots", count(layout.state_slots, "slot")),
                ("activations", _) => {
                    format!("{} a step, {}", count(layout.step_tokens, "token"), count(layout.sequences, "request"))
                }
                ("expert cache" | "experts", Place::Device) if caches(strategy) => {
                    format!("{} of {experts} experts, {}", layout.experts.cache_slots, strategy.name())
                }
                ("expert cache" | "experts", _) => format!("{experts} experts"),
                _ => String::new(),
            };
            let place = if line.place == Place::Host { "host" } else { device };
            MemoryUse { name: line.name.into(), place: place.into(), bytes: line.bytes, detail }
        });
        lines.collect()
    }
}
