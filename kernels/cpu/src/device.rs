//! The processor as a [`Device`].

use std::sync::Arc;

use spillway_ir::{
    Backend, BackendConfig, Candidate, Choices, Device, DeviceInfo, Footprint, Op, Place, Program, Progress, Result,
    State, Use, UseKind,
};

use crate::backend::{CpuBackend, scratch_len};
use crate::cores::usable_cores;
use crate::ops::cpu_op;
use crate::pool::Pool;
use crate::simd::Isa;
use crate::tower;
use crate::weights::WeightOffsets;

/// The processor as a device.
pub struct CpuDevice {
    threads: usize,
}

impl CpuDevice {
    /// Without a thread count, it takes every physical core that the process may use. A config's count overrides it.
    pub fn open(threads: Option<usize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(usable_cores);
        Pool::check_threads(threads)?;
        Ok(Self { threads })
    }

    pub(crate) fn threads(&self, config: &BackendConfig) -> usize {
        config.cpu_threads.unwrap_or(self.threads)
    }
}

#[cfg(target_arch = "x86_64")]
fn processor_name() -> Option<String> {
    use std::arch::x86_64::__cpuid;
    let leaves = Some(0x8000_0002..=0x8000_0004).filter(|leaves| __cpuid(0x8000_0000).eax >= *leaves.end())?;
    let words = leaves.map(__cpuid).flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let name = Vec::from_iter(words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0));
    Some(String::from_utf8_lossy(&name).trim().to_owned()).filter(|name| !name.is_empty())
}

#[cfg(not(target_arch = "x86_64"))]
fn processor_name() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    Some(info.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.trim().to_owned())
}

impl Device for CpuDevice {
    fn info(&self) -> DeviceInfo {
        let name = processor_name().unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH));
        DeviceInfo { id: "cpu".into(), family: "cpu", name, memory: None, is_unified: false }
    }

    fn candidates(&self, _: &Op) -> Vec<Candidate> {
        Isa::all()
            .into_iter()
            .map(|(variant, isa)| Candidate { variant, unsuited: isa.err().map(Into::into) })
            .collect()
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        let (_, mut weights) = WeightOffsets::new(program);
        crate::tiered::add_uses(&mut weights, program, config);
        let kv_cache = program.ops.iter().map(|op| cpu_op(op).cache_bytes(config)).fold(0, usize::saturating_add);
        let own_states: usize = program.ops.iter().filter_map(|op| op.state()).map(State::own_len).sum();
        let slot = (own_states + program.shared_state_len()) * size_of::<f32>();
        let row: usize = program.buffers.iter().map(|buffer| buffer.width).sum();
        let activations = row * config.max_num_batched_tokens + scratch_len(program, config, self.threads(config));
        let lines = [
            (UseKind::KvCache, kv_cache),
            (UseKind::RecurrentState, slot.saturating_mul(config.state_slots)),
            (UseKind::Activations, activations * size_of::<f32>()),
            (UseKind::VisionTower, program.tower().map_or(0, |it| tower::footprint(it, config, self.threads(config)))),
        ];
        let working = lines.map(|(kind, bytes)| Use { kind, place: Place::Host, bytes: bytes as u64 });
        Footprint(weights.into_iter().chain(working).filter(|line| line.bytes > 0).collect())
    }

    #[cfg(target_arch = "x86_64")]
    fn bandwidths(&self) -> Option<spillway_ir::Bandwidths> {
        Some(spillway_ir::Bandwidths { memory: crate::bandwidth::measure(self.threads)?, pcie: None })
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Backend>> {
        program.check()?;
        Ok(Box::new(CpuBackend::load(&program, config, choices, self.threads(config), progress)?))
    }
}
