//! Finding and opening AMD cards.

use std::ffi::{CStr, c_int};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use hip_sys::hiprt::{hipDeviceAttribute_t as Attribute, hipError_t};
use spillway_gpu::amd::{Architecture, Hiprtc};
use spillway_gpu::driver::{Driver, Target};
use spillway_ir::{Error, Result};

use crate::call::{call, check, status};
use crate::driver::Hip;
use crate::vram;

/// `hipDeviceProp_t` of ROCm 6 and 7. That of `hip-sys` is ROCm 5's.
#[repr(C, align(8))]
struct Properties {
    name: [u8; 256],
    _between: [u8; 904],
    architecture: [u8; 256],
    _rest: [u8; 56],
}

unsafe extern "C" {
    fn hipGetDevicePropertiesR0600(properties: *mut Properties, device: c_int) -> u32;
}

/// The runtime does not say what it takes of a card for its queues, code and kernel arguments.
const CONTEXT_MEMORY: u64 = 256 << 20;

/// The major, minor and patch version of the HIP runtime.
fn runtime_version() -> Result<[u32; 3]> {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(hipRuntimeGetVersion(&mut version))? };
    Ok([version / 10_000_000, version / 100_000 % 100, version % 100_000].map(|part| part as u32))
}

/// The same, as in `6.4.43482`.
pub fn version() -> Result<String> {
    runtime_version().map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"))
}

/// The number of AMD cards. It is an error only if there seems to be one that cannot be used.
pub fn device_count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a local. The first call of a process starts the runtime.
    let status = unsafe { status!(hipGetDeviceCount(&mut count)) };
    if status == hipError_t::hipErrorNoDevice as u32 {
        // The runtime says the same of a card that this user may not open.
        return match std::fs::File::options().read(true).write(true).open("/dev/kfd") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Error::unavailable(
                "there is an AMD GPU, but this user may not open /dev/kfd",
                "join the group that owns it (usually `render`) and log in again, or give that group's id to a \
                 container (the chart's supplementalGroups, Compose's RENDER_GID), or use --device cpu",
            )),
            _ => Ok(0),
        };
    }
    check("hipGetDeviceCount", status).map(|()| count as usize).map_err(|error| {
        let remedy = "check that rocminfo works (a driver update needs a reboot), or use --device cpu";
        Error::unavailable(format!("ROCm does not start: {error}"), remedy)
    })
}

/// Bits that a pin of memory moves in a cycle of the clock that the runtime reports, which does not say.
fn transfers(architecture: &str, integrated: bool, bus_width: usize) -> f64 {
    match bus_width {
        // HBM 3, and HBM 2.
        1024.. if architecture.starts_with("gfx94") || architecture.starts_with("gfx95") => 4.0,
        1024.. => 2.0,
        // LPDDR 5, and GDDR 6.
        _ if integrated => 8.0,
        _ => 16.0,
    }
}

pub fn open(index: usize) -> Result<Arc<dyn Driver>> {
    let count = device_count()?;
    if index >= count {
        return Err(Error::unavailable(
            format!("there is no hip:{index}: ROCm sees {count} GPUs"),
            "check rocminfo and HIP_VISIBLE_DEVICES (in a container, pass /dev/kfd and /dev/dri in), or name another --device",
        ));
    }
    by_rank(count).and_then(|ordinals| connect(index, ordinals[index])).map_err(|error| match error {
        Error::Failed(cause) => Error::unavailable(
            format!("hip:{index} cannot be opened: {cause}"),
            "see in rocm-smi whether another program holds the card or its memory",
        ),
        other => other,
    })
}

fn attribute(device: c_int, which: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(hipDeviceGetAttribute(&mut value, which, device)) }.map(|()| value.max(0) as usize)
}

/// The runtime's ordinals with integrated GPUs last, so that `hip:0` is the card to serve on, as `cuda:0` is.
fn by_rank(count: usize) -> Result<Vec<c_int>> {
    let ranked =
        (0..count as c_int).map(|device| Ok((attribute(device, Attribute::hipDeviceAttributeIntegrated)?, device)));
    let mut ranked = ranked.collect::<Result<Vec<_>>>()?;
    ranked.sort_unstable();
    Ok(ranked.into_iter().map(|(_, device)| device).collect())
}

fn connect(index: usize, device: c_int) -> Result<Arc<dyn Driver>> {
    let mut properties = Properties { name: [0; _], _between: [0; _], architecture: [0; _], _rest: [0; _] };
    let (mut free, mut total, mut driver, mut bus_id) = (0, 0, 0, [0u8; 32]);
    // SAFETY: the card exists, and the pointers are to locals of the sizes that the runtime writes.
    unsafe {
        call!(hipSetDevice(device))?;
        check("hipGetDeviceProperties", hipGetDevicePropertiesR0600(&mut properties, device))?;
        call!(hipMemGetInfo(&mut free, &mut total))?;
        call!(hipDriverGetVersion(&mut driver))?;
        call!(hipDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as c_int, device))?;
    }
    let attribute = |which| attribute(device, which);
    let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let architecture = Architecture {
        name: text(&properties.architecture),
        wave: attribute(Attribute::hipDeviceAttributeWarpSize)?,
        // From kilohertz. A runtime that does not know the rate says 0, and nearly all cards have 100 MHz.
        tick: 1_000_000usize.checked_div(attribute(Attribute::hipDeviceAttributeWallClockRate)?).unwrap_or(10) as u32,
    };
    let (integrated, bus_width) = (
        attribute(Attribute::hipDeviceAttributeIntegrated)? > 0,
        attribute(Attribute::hipDeviceAttributeMemoryBusWidth)?,
    );
    let compiler = Hiprtc::open(architecture.clone(), runtime_version()?)?;
    let context_memory = CONTEXT_MEMORY.min(total.saturating_sub(free) as u64);
    let sysfs = Path::new("/sys/bus/pci/devices").join(text(&bus_id).to_lowercase());
    let memory = vram::correct(&sysfs, [free as u64, total as u64], integrated);
    let target = Target {
        family: "hip",
        index,
        name: Some(text(&properties.name)).filter(|name| !name.is_empty()).unwrap_or(architecture.name.clone()),
        compiler: compiler.identity(),
        multiprocessors: attribute(Attribute::hipDeviceAttributeMultiprocessorCount)?.max(1),
        shared_memory: attribute(Attribute::hipDeviceAttributeMaxSharedMemoryPerBlock)?,
        // Kilohertz and bits.
        memory_bandwidth: attribute(Attribute::hipDeviceAttributeMemoryClockRate)? as f64
            * 1e3
            * transfers(&architecture.name, integrated, bus_width)
            * bus_width as f64
            / 8.0,
        amd: Some(architecture),
        free_memory: memory.free,
        is_unified: memory.is_unified,
        context_memory,
        ..Target::default()
    };
    Ok(Arc::new(Hip::new(device, target, compiler, format!("HIP {}, driver {driver}", version()?))?))
}
