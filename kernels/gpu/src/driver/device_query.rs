//! Device queries for diagnosis: a plan for a card that is not there, facts about one that is, and fault injection.

use std::sync::Arc;

use spillway_ir::{
    Backend, BackendConfig, Candidate, Choices, Device, DeviceInfo, Error, Footprint, Op, Program, Progress, Result,
};

use crate::compile::bundle::Bundle;
use crate::compile::nvrtc::Nvrtc;
use crate::driver::cuda::{self, Cuda};
use crate::driver::host_memory;
use crate::driver::{Driver, Launch, Resource, Target, TensorCores};
use crate::ops;
use crate::runtime::arena::Arena;
use crate::runtime::execution_plan::ExecutionPlan;

/// A consumer card with this much free memory. It can be planned for, with no driver, but loads nothing.
pub fn hypothetical(memory: u64) -> Box<dyn Device> {
    const MULTIPROCESSORS: usize = 84;
    Box::new(Hypothetical(Target {
        family: "cuda",
        multiprocessors: MULTIPROCESSORS,
        shared_memory: 99 << 10,
        tensor_cores: Some(TensorCores::Ampere),
        free_memory: memory,
        context_memory: cuda::context_memory(MULTIPROCESSORS),
        ..Target::default()
    }))
}

struct Hypothetical(Target);

impl Device for Hypothetical {
    fn info(&self) -> DeviceInfo {
        let Target { family, free_memory, .. } = self.0;
        DeviceInfo {
            id: "gpu".into(),
            family,
            name: "a consumer NVIDIA card".into(),
            memory: Some(free_memory),
            is_unified: false,
        }
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        ops::candidates(&self.0, op)
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        let plan = ExecutionPlan::new(&self.0, program, config, &Choices::default(), Arena::default());
        plan.footprint(&self.0, program, config)
    }

    fn load(&self, _: Arc<Program>, _: &BackendConfig, _: &Choices, _: Progress<'_>) -> Result<Box<dyn Backend>> {
        Err(Error::Invalid("this card exists only in a plan".into()))
    }
}

/// The newest CUDA that the driver supports, as in `12.4`. `None` if it sees no card.
pub fn cuda_version() -> Result<Option<String>> {
    cuda::start().map(|(version, cards)| (cards > 0).then(|| cuda::version_text(version)))
}

/// The newest NVRTC that can be found, whatever the driver and the card.
pub fn nvrtc_version() -> Result<String> {
    let identity = Nvrtc::open(80, i32::MAX).map_err(|error| match error {
        Error::Unavailable { reason, .. } => Error::Failed(reason),
        other => other,
    });
    Ok(identity?.identity().split(' ').nth(1).unwrap_or_default().into())
}

/// What this binary can run on NVIDIA cards without NVRTC.
pub fn embedded_kernels() -> Result<String> {
    Ok(Bundle::embedded()?.map_or("none".into(), |bundle| bundle.describe()))
}

/// What a card says of itself, and how pinning went.
pub struct Card {
    pub target: Target,
    pub pinned: u64,
    /// Why less was pinned than asked for.
    pub refusal: Option<Error>,
}

/// What a trial pins at a time.
pub const PIN_CHUNK: u64 = 256 << 20;

/// Opens an NVIDIA card, and tries to pin this many bytes.
pub fn cuda_card(index: usize, pin: u64) -> Result<Card> {
    Ok(card(&Cuda::open(index)?, pin, PIN_CHUNK))
}

#[doc(hidden)]
pub fn card(driver: &dyn Driver, pin: u64, chunk: u64) -> Card {
    let (mut held, mut pinned) = (Vec::new(), 0);
    let mut pin_all = || {
        while pinned < pin {
            let mut memory = host_memory::map(chunk.min(pin - pinned) as usize)?;
            // SAFETY: the mapping is held until its pin is released below.
            unsafe { driver.pin(memory.as_mut_ptr(), memory.len())? };
            pinned += memory.len() as u64;
            held.push(memory);
        }
        Ok(())
    };
    let refusal = pin_all().err();
    for memory in held {
        // SAFETY: no work has used the pin.
        unsafe { driver.release(Resource::Pinned(memory.as_ptr() as usize)) };
    }
    Card { target: driver.target().clone(), pinned, refusal }
}

/// A kernel that never ends, or else writes to an address that is not mapped.
#[doc(hidden)]
pub const FAULT_KERNEL: &str = r#"
extern "C" __global__ void inject_fault(unsigned hang, unsigned long long* null) {
    while (hang && clock64() >= 0) {}
    *(volatile unsigned long long*)null = 0;
}
"#;

/// Runs [`FAULT_KERNEL`] in the context that this process has on an NVIDIA card, which ruins it.
#[doc(hidden)]
pub fn inject_cuda_fault(index: usize, hang: bool) -> Result<()> {
    let driver = Cuda::open(index)?;
    let function = driver.load(&driver.compile(FAULT_KERNEL)?, c"inject_fault")?;
    let launch = Launch { function, grid: [1; 3], threads: 1, shared_bytes: 0, overlap: false, ended: 0 };
    // SAFETY: the arguments are the kernel's. Its one access is to address 0, which the card traps.
    unsafe { driver.launch(driver.stream()?, &launch, &u32::from(hang).to_le_bytes())? };
    driver.synchronize()
}
