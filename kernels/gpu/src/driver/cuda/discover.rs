//! Finding and opening NVIDIA cards, without a panic where the driver is missing or old.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use spillway_ir::{Error, Result};

use super::call::{call, check, status};
use super::{Architecture, Compiler, Cuda};
use crate::compile::bundle::Bundle;
use crate::compile::nvrtc::Nvrtc;
use crate::driver::Target;

/// The oldest CUDA whose driver has every call that we make.
const OLDEST_DRIVER: i32 = 12_000;
/// The first whose graphs keep programmatic dependent launches.
const PDL_IN_GRAPHS: i32 = 12_030;
const INSTALL_DRIVER: &str =
    "install an NVIDIA driver of version 530 or later (in a container, pass the GPU in), or use --device cpu";

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda" };
/// Gives a card the kernels of another architecture.
const FORCE: &str = "SPILLWAY_CUDA_TARGET";

/// `12.4` for 12040.
pub fn version_text(cuda: i32) -> String {
    format!("{}.{}", cuda / 1000, cuda % 1000 / 10)
}

/// With the kernel module's version, where the system tells it.
fn full_version(cuda: i32) -> String {
    let module = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    format!("{} for CUDA {}", module.trim(), version_text(cuda)).trim_start().into()
}

fn forced() -> Result<Option<Architecture>> {
    let named = std::env::var_os(FORCE).filter(|name| !name.is_empty());
    let parsed = named.map(|name| name.to_string_lossy().parse()).transpose();
    parsed.map_err(|error| Error::unavailable(format!("{FORCE}: {error}"), "correct or unset that variable"))
}

fn has_driver() -> bool {
    // SAFETY: the driver's initializers have no preconditions.
    unsafe { sys::is_culib_present() }
}

/// Whether the kernel module is loaded and this process was given its device.
fn has_card() -> bool {
    std::path::Path::new("/dev/nvidiactl").exists()
}

/// Starts the driver, and returns its CUDA version and the number of cards.
pub fn start() -> Result<(i32, usize)> {
    if !has_driver() {
        return Err(Error::unavailable(format!("the NVIDIA driver ({DRIVER}) was not found"), INSTALL_DRIVER));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is present, every version of it has these calls, and the pointers are to locals.
    let started = unsafe {
        let status = status!(cuInit(0));
        if status == CUresult::CUDA_ERROR_NO_DEVICE as u32 {
            return Ok((0, 0));
        }
        check("cuInit", status)
            .and_then(|()| call!(cuDriverGetVersion(&mut version)))
            .and_then(|()| call!(cuDeviceGetCount(&mut count)))
    };
    let remedy = "check that nvidia-smi works (a driver update needs a reboot), or use --device cpu";
    started.map_err(|error| Error::unavailable(format!("the NVIDIA driver does not start: {error}"), remedy))?;
    if version < OLDEST_DRIVER {
        let reason = format!("the NVIDIA driver is for CUDA {}, which is too old", version_text(version));
        return Err(Error::unavailable(reason, INSTALL_DRIVER));
    }
    Ok((version, count as usize))
}

/// The number of NVIDIA cards. It is an error only if there seems to be one that cannot be used.
pub fn device_count() -> Result<usize> {
    if !has_driver() && !has_card() {
        return Ok(0);
    }
    match start()?.1 {
        0 if std::env::var_os("CUDA_VISIBLE_DEVICES").is_none() => Err(Error::unavailable(
            "the NVIDIA driver is installed, but sees no GPU",
            "check nvidia-smi (Pascal and Volta need the proprietary driver, of version 580 at most), or use --device cpu",
        )),
        count => Ok(count),
    }
}

/// The driver does not say what a context takes. It is mostly a stack for every thread that can be resident.
pub fn context_memory(multiprocessors: usize) -> u64 {
    (160 + 3 * multiprocessors as u64) << 20
}

impl Cuda {
    pub fn open(index: usize) -> Result<Self> {
        let (version, count) = start()?;
        if index >= count {
            let reason = format!("there is no cuda:{index}: the NVIDIA driver sees {count} GPUs");
            return Err(Error::unavailable(
                reason,
                "check CUDA_VISIBLE_DEVICES, or name a --device that `spillway doctor` lists",
            ));
        }
        Self::connect(index, version).map_err(|error| match error {
            Error::Failed(cause) => Error::unavailable(
                format!("cuda:{index} cannot be opened: {cause}"),
                "see in nvidia-smi whether another program holds the card or its memory",
            ),
            other => other,
        })
    }

    fn connect(index: usize, version: i32) -> Result<Self> {
        let (mut device, mut context, mut name, mut free, mut total) = (0, null_mut(), [0u8; 256], 0, 0);
        // SAFETY: the driver is started, and the pointers are to locals of the sizes given.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as usize)
        };
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared_memory = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        // Cards before Volta have nothing to opt in to.
        let usual = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?;
        let (card, forced) = (Architecture::new(architecture as u32, shared_memory.max(usual)), forced()?);
        let set = forced.map_or(card, |forced| card.limited_to(forced));
        let compiler = Compiler::choose(Nvrtc::open(card.number, version / 1000), Bundle::embedded()?, set, version)?;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let is_unified = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? > 0;
        let target = Target {
            index,
            name: forced.map_or_else(|| name.to_string(), |forced| format!("{name} as {forced}")),
            compiler: compiler.identity(),
            // Kilohertz, two transfers a cycle, and bits.
            memory_bandwidth: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? as f64
                * 2e3
                * attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? as f64
                / 8.0,
            // Such a card does not count the page cache as free, so the host's figure is the one to go by.
            free_memory: if is_unified { total } else { free } as u64,
            is_unified,
            context_memory: context_memory(multiprocessors).min((total - free) as u64),
            ..set.target(multiprocessors)
        };
        #[cfg(windows)]
        let target = super::wddm::within_budgets(target, device);
        let (version, overlaps_kernels) = (full_version(version), set.overlaps_kernels() && version >= PDL_IN_GRAPHS);
        Ok(Self { context: context as usize, target, version, compiler, overlaps_kernels })
    }
}
