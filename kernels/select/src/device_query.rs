//! What this machine's devices and their software are, as named facts for a report.

use spillway_cpu::ExpertRunner;
pub use spillway_cpu::{CoreShare, divide_cores, pin, usable_cores};
use spillway_gpu::device_query;
pub use spillway_gpu::device_query::hypothetical as hypothetical_gpu;
use spillway_ir::{Ffn, Format, Op, Program, Result};

use crate::open::VENDORS;
use crate::parity::models;
use crate::watchdog::Watchdog;
use crate::{DeviceSpec, hip};

pub type Facts = Vec<(&'static str, String)>;

/// The GPUs' software, and every device that it finds or seems to miss. The CPU comes first.
pub fn list_devices(watchdog: &Watchdog) -> (Facts, Vec<DeviceSpec>) {
    let first = DeviceSpec::Cuda(0);
    // Where the driver is broken, opening its first card tells how.
    let cards = VENDORS.map(|(spec, count)| (0..watchdog.query(spec(0), count).unwrap_or(1)).map(spec));
    let describe = |found: Result<String>| found.unwrap_or_else(|error| error.to_string());
    let cuda = watchdog.query(first, device_query::cuda_version).map(|version| match version {
        Some(version) => format!("supports CUDA {version}"),
        None => "sees no GPU".into(),
    });
    let facts = vec![
        ("CUDA driver", describe(cuda)),
        ("NVRTC", describe(watchdog.query(first, device_query::nvrtc_version))),
        ("embedded kernels", describe(device_query::embedded_kernels())),
        ("HIP", describe(watchdog.query(DeviceSpec::Hip(0), hip::version))),
    ];
    (facts, [DeviceSpec::Cpu].into_iter().chain(cards.into_iter().flatten()).collect())
}

/// How much host memory a GPU's driver pinned, and why no more if it refused.
pub type Pinning = (u64, Option<String>);

/// Facts beyond a device's name and memory. For a GPU, it tries to pin `pin` bytes.
pub fn details(spec: DeviceSpec, pin: u64, watchdog: &Watchdog) -> Result<(Facts, Option<Pinning>)> {
    watchdog.query(spec, || match spec {
        DeviceSpec::Cuda(index) | DeviceSpec::Hip(index) => {
            let device_query::Card { target, pinned, refusal } = match spec {
                DeviceSpec::Hip(_) => device_query::card(&*hip::open(index)?, pin, device_query::PIN_CHUNK),
                _ => device_query::cuda_card(index, pin)?,
            };
            let facts = vec![
                ("compiler", target.compiler.lines().next().unwrap_or_default().into()),
                ("multiprocessors", target.multiprocessors.to_string()),
                ("shared memory", format!("{} KiB a block", target.shared_memory >> 10)),
                ("experts on the CPU", ExpertRunner::fastest(|_| true)?.into()),
            ];
            Ok((facts, Some((pinned, refusal.map(|error| error.to_string())))))
        }
        _ => Ok((vec![("usable cores", usable_cores().to_string())], None)),
    })
}

/// A small bf16 model with every op, to select kernels for where there is no checkpoint.
pub fn sample_program() -> Program {
    let mut program = models::hybrid(Format::Bf16);
    let ffn = program.moes().last().map(|moe| Ffn {
        input: moe.input,
        mlp: moe.experts[0].clone(),
        scale: moe.scale,
        out: moe.out,
    });
    // It goes before the last norm and the head.
    let at = program.ops.len() - 2;
    program.ops.splice(at..at, ffn.map(Op::Ffn));
    program
}
