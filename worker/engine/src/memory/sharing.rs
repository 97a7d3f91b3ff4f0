//! Which of a worker's weights go to memory that the machine's other workers use too.

use std::sync::Arc;

use spillway_ir::{Backend, BackendConfig, Choices, Device, Matrix, Placement, Program, Progress, Result, Strategy};
use spillway_shm::{Kind, Origin, Shared};

use crate::memory::Plan;
use crate::memory::host::HostMemory;
use crate::status::Status;

/// Whether a matrix would be copied to host memory. `backend_config` is `None` while the plan may still put it there.
fn is_held(matrix: &Matrix, kind: Kind, on_gpu: bool, backend_config: Option<&BackendConfig>) -> bool {
    match (matrix.placement, kind) {
        (Some(Placement::Mapped | Placement::Tiered), _) => false,
        _ if !on_gpu => true,
        (Some(Placement::Device), _) | (_, Kind::Dense) => false,
        (Some(Placement::Pinned | Placement::Cpu), _) => true,
        (None, Kind::Table) => backend_config.is_none(),
        (None, Kind::Expert) => {
            backend_config.is_none_or(|backend_config| backend_config.experts.strategy != Strategy::Resident)
        }
    }
}

/// Counts the weights that other workers already hold as free, so that a plan pays for them only once.
pub fn credit(host: HostMemory, device: &dyn Device, program: &Program, digest: [u8; 32]) -> HostMemory {
    let on_gpu = device.info().memory.is_some();
    let present = spillway_shm::present(program, digest, &|matrix, kind| is_held(matrix, kind, on_gpu, None));
    HostMemory { free: host.free.map(|free| free + present), ..host }
}

/// Loads the program over shared weights, or else with a warning over a copy of its own.
pub fn load(
    device: &dyn Device,
    program: &Arc<Program>,
    plan: &Plan,
    choices: &Choices,
    origin: Origin<'_>,
    status: &Status,
    progress: Progress<'_>,
) -> Result<Box<dyn Backend>> {
    let on_gpu = device.info().memory.is_some();
    let backend_config = &plan.backend_config;
    let held = |matrix: &Matrix, kind| is_held(matrix, kind, on_gpu, Some(backend_config));
    let shared = spillway_shm::share(program, origin, &held, progress).and_then(|Shared { program, warning }| {
        Ok((device.load(Arc::new(program), backend_config, choices, progress)?, warning))
    });
    let is_shared = shared.is_ok();
    let (backend, warning) = shared.or_else(|error| {
        (origin.verify)()?;
        let warning = format!("this worker has its own copy of the weights in host memory, as sharing failed: {error}");
        device.load(program.clone(), backend_config, choices, progress).map(|backend| (backend, Some(warning)))
    })?;
    status.warn(warning.as_slice());
    status.edit(|status| status.memory_plan = plan.lines(&device.info().id, program, is_shared));
    Ok(backend)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use spillway_ir::Mlp;
    use spillway_kernels::device_query::{hypothetical_gpu, sample_program};

    use super::*;

    #[test]
    fn a_plan_does_not_pay_for_experts_that_another_worker_holds() {
        let (device, program) = (hypothetical_gpu(1 << 30), sample_program());
        let origin = Origin { digest: blake3::hash(&std::process::id().to_le_bytes()).into(), verify: &|| Ok(()) };
        let host = HostMemory { free: Some(7), ..HostMemory::default() };
        let free = || credit(host, &*device, &program, origin.digest).free;
        let other = spillway_shm::share(&program, origin, &|_, kind| kind == Kind::Expert, &|_, _| ()).unwrap();
        let experts: usize = program.moes().flat_map(|moe| &moe.experts).map(|mlp| Mlp::packed_layout(mlp).1).sum();
        assert_eq!(free(), Some(7 + experts as u64));
        drop(other);
        assert_eq!(free(), Some(7));
    }
}
