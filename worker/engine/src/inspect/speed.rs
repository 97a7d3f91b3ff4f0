//! An estimate of one stream's decode speed: the bytes that a step reads from each place, over that place's bandwidth.

use std::time::Instant;

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use serde::Serialize;
use spillway_ir::{Blob, Device, Matrix, Op, Placement, Program, Strategy, with_direct_reads};
use spillway_kernels::DeviceSpec;

use super::ExpertPlaces;
use crate::memory::placement::Placed;
use crate::spec_decode::MAX_DRAFTS;
use crate::startup::roofline;

const CONTEXT: f64 = 1024.0;
/// The share of a memory's or a bus's bandwidth that kernels are taken to reach.
const EFFICIENCY: f64 = 0.8;
/// A GPU runs an op as about two kernels, each of which waits some 2 µs for the one before.
const GPU_OP_SECONDS: f64 = 4e-6;
/// Hit rates by the share of experts cached: those of LFU with decay on Kimi-Linear-48B's routing of 8 in 256.
const HIT_RATES: [(f64, f64); 7] =
    [(0.0, 0.0), (0.1, 0.51), (0.3, 0.78), (0.5, 0.91), (0.7, 0.97), (0.9, 0.99), (1.0, 1.0)];
/// As published for MTP heads: the chance that a draft is accepted, and the share of its experts that are new to a step.
const ACCEPTANCE: f64 = 0.72;
const NEW_EXPERTS: f64 = 0.57;
/// Stand in for what cannot be measured: a consumer card, PCIe 4 x16, two channels of DDR5, and an NVMe drive.
const ASSUMED: Bandwidths = Bandwidths { vram: 500e9, pcie: 25e9, ram: 60e9, disk: 2e9 };
/// The disk is timed on this much of the experts, with as many reads at once as when serving.
const DISK_SAMPLE_BYTES: usize = 128 << 20;
const DISK_READERS: usize = 32;

/// Bytes a second.
#[derive(Debug, Clone, Copy)]
struct Bandwidths {
    vram: f64,
    pcie: f64,
    ram: f64,
    disk: f64,
}

#[derive(Debug, Serialize)]
pub struct Estimate {
    pub tokens_per_second: f64,
    /// The MTP drafts a step that it is reached with.
    pub drafts: usize,
    pub tokens_per_second_without_drafts: f64,
    pub assumptions: Vec<String>,
}

/// What the target or the draft head does for one token.
#[derive(Debug, Clone, Copy, Default)]
struct Pass {
    ops: usize,
    /// Bytes of dense weights, state and KV cache where the device computes, and of those that are placed off a GPU.
    dense: f64,
    pinned: f64,
    on_cpu: f64,
    experts: f64,
}

impl Pass {
    fn of(program: &Program, drafting: bool) -> Self {
        let mut pass = Self::default();
        for op in program.ops_of(drafting).filter(|op| op.table().is_none()) {
            pass.ops += 1;
            pass.dense += op.cache_read_bytes() as f64 * CONTEXT;
            // A state is read and written.
            pass.dense += op.state().map_or(0.0, |state| 2.0 * (state.own_len() * size_of::<f32>()) as f64);
            for matrix in op.dense_matrices() {
                *match matrix.placement {
                    Some(Placement::Pinned) => &mut pass.pinned,
                    Some(placement) if placement.needs_cpu() => &mut pass.on_cpu,
                    _ => &mut pass.dense,
                } += matrix.data.len() as f64;
            }
            if let Op::Moe(moe) = op {
                pass.experts += (moe.router.top_k * moe.experts[0].bytes()) as f64;
            }
        }
        pass
    }
}

/// All that a step's time follows from, beside its work.
#[derive(Debug, Clone, Copy)]
struct Machine {
    /// `None` is the CPU device.
    strategy: Option<Strategy>,
    bandwidths: Bandwidths,
    /// The shares of a token's experts that are not in VRAM, and that are in no memory.
    vram_misses: f64,
    disk_misses: f64,
}

impl Machine {
    /// A pass over this many tokens of one sequence.
    fn seconds(&self, pass: &Pass, rows: usize) -> f64 {
        let (Bandwidths { vram, pcie, ram, disk }, rows) = (self.bandwidths, rows as f64);
        let distinct = pass.experts * (1.0 + NEW_EXPERTS * (rows - 1.0));
        // An expert that a step uses twice would have been a hit the second time, so each token has its own misses.
        let missed = |share: f64| distinct.min(pass.experts * rows * share);
        let from_disk = missed(self.disk_misses) / disk;
        let Some(strategy) = self.strategy else {
            return (pass.dense + pass.pinned + pass.on_cpu + distinct) / ram / EFFICIENCY + from_disk;
        };
        let miss_rate = match strategy {
            Strategy::Hybrid => pcie + ram,
            Strategy::Offload => pcie,
            Strategy::Cpu | Strategy::Resident => ram,
        };
        let misses = missed(self.vram_misses);
        let moving =
            (pass.dense + distinct - misses) / vram + pass.pinned / pcie + pass.on_cpu / ram + misses / miss_rate;
        moving / EFFICIENCY + pass.ops as f64 * GPU_OP_SECONDS + from_disk
    }

    fn tokens_per_second(&self, [target, head]: &[Pass; 2], drafts: usize) -> f64 {
        let tokens: f64 = (0..=drafts).map(|depth| ACCEPTANCE.powi(depth as i32)).sum();
        tokens / (self.seconds(target, 1 + drafts) + drafts as f64 * self.seconds(head, 1))
    }

    /// The depth that is fastest, of those given.
    fn best_drafts(&self, passes: &[Pass; 2], depths: impl Iterator<Item = usize>) -> usize {
        depths
            .max_by(|&a, &b| self.tokens_per_second(passes, a).total_cmp(&self.tokens_per_second(passes, b)))
            .unwrap_or(0)
    }
}

fn hit_rate(cached_share: f64) -> f64 {
    let after = HIT_RATES.partition_point(|&(share, _)| share < cached_share).clamp(1, HIT_RATES.len() - 1);
    let [(x0, y0), (x1, y1)] = [HIT_RATES[after - 1], HIT_RATES[after]];
    (y0 + (y1 - y0) * (cached_share - x0) / (x1 - x0)).min(1.0)
}

/// Bytes a second in direct reads of some experts. `None` if they cannot be read.
fn time_disk(program: &Program) -> Option<f64> {
    let mut bytes = 0;
    let matrices = program.moes().flat_map(|moe| &moe.experts).flatten().map(|Matrix { data, .. }| data);
    let sample = Vec::from_iter(matrices.take_while(|data| {
        bytes += data.len();
        bytes - data.len() < DISK_SAMPLE_BYTES
    }));
    let readers = ThreadPoolBuilder::new().num_threads(DISK_READERS).build().ok()?;
    let read = |data: &&Blob| with_direct_reads(Default::default(), || data.read_at(0, &mut vec![0; data.len()]));
    let began = Instant::now();
    readers.install(|| sample.par_iter().try_for_each(read)).ok()?;
    Some(sample.iter().map(|data| data.len() as f64).sum::<f64>() / began.elapsed().as_secs_f64())
}

/// Measures this machine as far as it is the one planned for. The disk is timed only if the model `has_weights` on it.
pub fn estimate(
    device: &dyn Device,
    Placed { plan, program, .. }: &Placed,
    experts: &ExpertPlaces,
    fixed_drafts: Option<usize>,
    has_weights: bool,
) -> Estimate {
    let (config, on_gpu) = (&plan.backend_config, device.info().memory.is_some());
    let is_tiered = program.moes().any(|moe| moe.placement() == Some(Placement::Tiered));
    let on_disk = if is_tiered { experts.disk } else { 0 };
    let missed = |bytes: u64| 1.0 - hit_rate(1.0 - bytes as f64 / experts.total().max(1) as f64);
    let (vram_misses, disk_misses) = (missed(experts.ram + experts.disk), missed(on_disk));

    let own = roofline::bandwidths(device, config.cpu_threads);
    let cpu = || Some(spillway_kernels::open(DeviceSpec::Cpu, config.cpu_threads).ok()?.device.bandwidths()?.memory);
    let passes = [false, true].map(|drafting| Pass::of(program, drafting));
    let uses_host = vram_misses > 0.0 || passes[0].pinned + passes[0].on_cpu > 0.0;
    let mut rates = Vec::new();
    let mut rate = |name: &str, is_used: bool, measure: &dyn Fn() -> Option<f64>, assumed: f64| {
        let found = is_used.then(measure).flatten().filter(|rate| rate.is_normal());
        let note = if found.is_some() { "" } else { " (assumed)" };
        rates.extend(is_used.then(|| format!("{name} {:.1} GB/s{note}", found.unwrap_or(assumed) / 1e9)));
        found.unwrap_or(assumed)
    };
    let bandwidths = Bandwidths {
        vram: rate("VRAM", on_gpu, &|| own.memory, ASSUMED.vram),
        pcie: rate("PCIe", on_gpu && uses_host, &|| own.bus, ASSUMED.pcie),
        ram: rate("RAM", !on_gpu || uses_host, &|| if on_gpu { own.cpu.or_else(cpu) } else { own.memory }, ASSUMED.ram),
        disk: rate("disk", on_disk > 0, &|| has_weights.then(|| time_disk(program))?, ASSUMED.disk),
    };

    let machine = Machine { strategy: on_gpu.then_some(config.experts.strategy), bandwidths, vram_misses, disk_misses };
    let depths = if program.has_draft_head() { fixed_drafts.map_or(0..=MAX_DRAFTS, |it| it..=it) } else { 0..=0 };
    let drafts = machine.best_drafts(&passes, depths);
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let found_in = |place: &str, misses| {
        format!("{} of a token's experts are in {place}, as on recorded routing", percent(1.0 - misses))
    };
    let assumptions = [
        Some(format!("one stream at {CONTEXT} tokens of context, bound by reading and not by arithmetic")),
        Some(format!("{}; kernels reach {} of a memory's or bus's", rates.join(", "), percent(EFFICIENCY))),
        on_gpu.then(|| format!("each of {} ops adds {:.0} µs", passes[0].ops, 1e6 * GPU_OP_SECONDS)),
        (on_gpu && vram_misses > 0.0).then(|| found_in("VRAM", vram_misses)),
        (on_disk > 0).then(|| found_in("memory", disk_misses)),
        (experts.disk > on_disk).then(|| "the system's file cache holds the mapped experts".into()),
        (drafts > 0).then(|| format!("{} of the MTP head's drafts are accepted, {drafts} a step", percent(ACCEPTANCE))),
    ];
    Estimate {
        tokens_per_second: machine.tokens_per_second(&passes, drafts),
        drafts,
        tokens_per_second_without_drafts: machine.tokens_per_second(&passes, 0),
        assumptions: assumptions.into_iter().flatten().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Qwen3.6-35B-A3B-FP8, whose drafts read an FP8 copy of the LM head.
    const QWEN: [Pass; 2] = [
        Pass { ops: 242, dense: 2.62e9, pinned: 0.0, on_cpu: 0.0, experts: 320.0 * 3_145_728.0 },
        Pass { ops: 12, dense: 0.56e9, pinned: 0.0, on_cpu: 0.0, experts: 8.0 * 3_145_728.0 },
    ];

    fn on_h100(cached_share: f64, disk_share: f64) -> Machine {
        Machine {
            strategy: Some(Strategy::Hybrid),
            bandwidths: Bandwidths { vram: 3350e9, pcie: 50e9, ram: 112e9, disk: 2e9 },
            vram_misses: 1.0 - hit_rate(cached_share),
            disk_misses: 1.0 - hit_rate(1.0 - disk_share),
        }
    }

    /// The figures are `serve_bench.py`'s on `text`, on a host whose CPU reads 112 GB/s or so.
    #[test]
    fn it_is_within_30_percent_of_what_an_h100_was_measured_at() {
        for (cached_share, most_drafts, measured) in [
            (1.0, 0, 474.0),
            (1.0, MAX_DRAFTS, 842.0),
            (0.3, 0, 225.0),
            (0.3, MAX_DRAFTS, 274.0),
            (0.1, MAX_DRAFTS, 135.0),
        ] {
            let machine = on_h100(cached_share, 0.0);
            let estimate = machine.tokens_per_second(&QWEN, machine.best_drafts(&QWEN, 0..=most_drafts));
            println!("{cached_share} {most_drafts}: {estimate:.0} for {measured}");
            assert!((estimate / measured - 1.0).abs() < 0.3, "{estimate} for {measured}");
        }
    }

    #[test]
    fn more_memory_is_never_slower_and_the_disk_sets_a_limit() {
        let speeds = (0..=20).map(|share| on_h100(f64::from(share) / 20.0, 0.0).tokens_per_second(&QWEN, 0));
        assert!(speeds.is_sorted());
        let cramped = on_h100(0.3, 0.5);
        assert!(cramped.tokens_per_second(&QWEN, 0) < 2e9 / (0.09 * QWEN[0].experts));
    }
}
