//! From the name of a device to the device.

use spillway_cpu::CpuDevice;
use spillway_gpu::GpuDevice;
use spillway_ir::{Device, Error, Result};

use crate::watchdog::Watchdog;
use crate::{DeviceSpec, hip};

/// How a vendor's cards are named and counted.
type Vendor = (fn(usize) -> DeviceSpec, fn() -> Result<usize>);
/// In the order in which `auto` tries them.
pub(crate) const VENDORS: [Vendor; 2] =
    [(DeviceSpec::Cuda, spillway_gpu::cuda_device_count), (DeviceSpec::Hip, hip::device_count)];

pub struct Opened {
    pub device: Box<dyn Device>,
    /// Why `auto` passed over a GPU that it found.
    pub degraded: Option<String>,
    /// Whether the CPU may still take this device's place.
    replaceable: bool,
    cpu_threads: Option<usize>,
    watchdog: Watchdog,
}

impl Opened {
    /// Gives up on this device. A GPU that `auto` chose is replaced by the CPU; otherwise `error` comes back.
    pub fn fall_back(self, error: Error) -> Result<Self> {
        if self.replaceable { cpu(self.cpu_threads, &self.watchdog, Some(error)) } else { Err(error) }
    }
}

/// Opens a device. One that was asked for and cannot be had is [`Error::Unavailable`].
pub fn open(spec: DeviceSpec, cpu_threads: Option<usize>) -> Result<Opened> {
    open_watched(spec, cpu_threads, &Watchdog::default())
}

/// The same, with all that the device does under a [`Watchdog`].
pub fn open_watched(spec: DeviceSpec, cpu_threads: Option<usize>, watchdog: &Watchdog) -> Result<Opened> {
    let gpu =
        |device, replaceable| Opened { device, degraded: None, replaceable, cpu_threads, watchdog: watchdog.clone() };
    let open = |spec| {
        watchdog.open(spec, || match spec {
            DeviceSpec::Cuda(index) => spillway_gpu::open_cuda(index),
            DeviceSpec::Hip(index) => Ok(Box::new(GpuDevice::new(hip::open(index)?))),
            _ => Err(Error::Invalid(format!("{spec} is not a GPU"))),
        })
    };
    match spec {
        DeviceSpec::Cpu => cpu(cpu_threads, watchdog, None),
        DeviceSpec::Auto => {
            let mut unusable = None;
            for (spec, count) in VENDORS {
                match watchdog.query(spec(0), count).and_then(|cards| (cards > 0).then(|| open(spec(0))).transpose()) {
                    Ok(Some(device)) => return Ok(gpu(device, true)),
                    Ok(None) => {}
                    Err(error) => unusable = unusable.or(Some(error)),
                }
            }
            cpu(cpu_threads, watchdog, unusable)
        }
        DeviceSpec::Cuda(_) | DeviceSpec::Hip(_) => match open(spec) {
            Ok(device) => Ok(gpu(device, false)),
            Err(error @ Error::Unavailable { .. }) => Err(error),
            Err(error) => {
                let tool = if matches!(spec, DeviceSpec::Hip(_)) { "rocm-smi" } else { "nvidia-smi" };
                let remedy = format!("check the card with `{tool}`, or use --device cpu");
                Err(Error::unavailable(format!("cannot open {spec}: {error}"), remedy))
            }
        },
    }
}

fn cpu(cpu_threads: Option<usize>, watchdog: &Watchdog, instead_of_gpu: Option<Error>) -> Result<Opened> {
    let degraded = instead_of_gpu.map(|error| format!("serving on the CPU because the GPU is unusable: {error}"));
    let device = watchdog.open(DeviceSpec::Cpu, || Ok(Box::new(CpuDevice::open(cpu_threads)?)))?;
    Ok(Opened { device, degraded, replaceable: false, cpu_threads, watchdog: watchdog.clone() })
}
