//! From the name of a device to the device.

use spillway_backend::{Device, Error, Result};
use spillway_cpu::CpuDevice;

use crate::DeviceSpec;
use crate::watch::Watch;

pub struct Opened {
    pub device: Box<dyn Device>,
    /// Why `auto` passed over a GPU that it found.
    pub degraded: Option<String>,
    /// Whether the CPU may still take this device's place.
    replaceable: bool,
    cpu_threads: Option<usize>,
    watch: Watch,
}

impl Opened {
    /// Gives up on this device. A GPU that `auto` chose is replaced by the CPU; otherwise `error` comes back.
    pub fn fall_back(self, error: Error) -> Result<Self> {
        if self.replaceable { cpu(self.cpu_threads, &self.watch, Some(error)) } else { Err(error) }
    }
}

/// Opens a device. One that was asked for and cannot be had is [`Error::Unavailable`].
pub fn open(spec: DeviceSpec, cpu_threads: Option<usize>) -> Result<Opened> {
    open_watched(spec, cpu_threads, &Watch::default())
}

/// The same, with all that the device does under a [`Watch`].
pub fn open_watched(spec: DeviceSpec, cpu_threads: Option<usize>, watch: &Watch) -> Result<Opened> {
    let gpu = |device, replaceable| Opened { device, degraded: None, replaceable, cpu_threads, watch: watch.clone() };
    let cuda = |index| watch.open(DeviceSpec::Cuda(index), || spillway_gpu::open_cuda(index));
    match spec {
        DeviceSpec::Cpu => cpu(cpu_threads, watch, None),
        DeviceSpec::Auto => match watch.query(DeviceSpec::Cuda(0), spillway_gpu::cuda_device_count) {
            Ok(0) => cpu(cpu_threads, watch, None),
            found => match found.and_then(|_| cuda(0)) {
                Ok(device) => Ok(gpu(device, true)),
                Err(error) => cpu(cpu_threads, watch, Some(error)),
            },
        },
        DeviceSpec::Cuda(index) => match cuda(index) {
            Ok(device) => Ok(gpu(device, false)),
            Err(error @ Error::Unavailable { .. }) => Err(error),
            Err(error) => Err(Error::unavailable(
                format!("cannot open {spec}: {error}"),
                "check the card with `nvidia-smi`, or use --device cpu",
            )),
        },
        DeviceSpec::Hip(_) => Err(Error::unavailable(
            format!("cannot open {spec}: this build has no HIP back end"),
            "use --device cpu, or cuda:N for an NVIDIA card",
        )),
    }
}

fn cpu(cpu_threads: Option<usize>, watch: &Watch, instead_of_gpu: Option<Error>) -> Result<Opened> {
    let degraded = instead_of_gpu.map(|error| format!("serving on the CPU because the GPU is unusable: {error}"));
    let device = watch.open(DeviceSpec::Cpu, || Ok(Box::new(CpuDevice::open(cpu_threads)?)))?;
    Ok(Opened { device, degraded, replaceable: false, cpu_threads, watch: watch.clone() })
}
