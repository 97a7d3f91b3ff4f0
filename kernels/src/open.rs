//! The one place that knows which device families exist.

use spillway_backend::{Device, Error, Result};
use spillway_cpu::CpuDevice;

use crate::DeviceSpec;

pub struct Opened {
    pub device: Box<dyn Device>,
    /// Why `auto` passed over a GPU that it found.
    pub degraded: Option<String>,
    /// Whether the CPU may still take this device's place.
    replaceable: bool,
    cpu_threads: Option<usize>,
}

impl Opened {
    /// Gives up on this device. A GPU that `auto` chose is replaced by the CPU; otherwise `error` comes back.
    pub fn fall_back(self, error: Error) -> Result<Self> {
        if self.replaceable { cpu(self.cpu_threads, Some(error)) } else { Err(error) }
    }
}

/// Opens a device. One that was asked for and cannot be had is [`Error::Unavailable`].
pub fn open(spec: DeviceSpec, cpu_threads: Option<usize>) -> Result<Opened> {
    let gpu = |device, replaceable| Opened { device, degraded: None, replaceable, cpu_threads };
    match spec {
        DeviceSpec::Cpu => cpu(cpu_threads, None),
        DeviceSpec::Auto => match spillway_gpu::cuda_device_count() {
            Ok(0) => cpu(cpu_threads, None),
            found => match found.and_then(|_| spillway_gpu::open_cuda(0)) {
                Ok(device) => Ok(gpu(device, true)),
                Err(error) => cpu(cpu_threads, Some(error)),
            },
        },
        DeviceSpec::Cuda(index) => match spillway_gpu::open_cuda(index) {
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

fn cpu(cpu_threads: Option<usize>, instead_of_gpu: Option<Error>) -> Result<Opened> {
    let degraded = instead_of_gpu.map(|error| format!("serving on the CPU because the GPU is unusable: {error}"));
    Ok(Opened { device: Box::new(CpuDevice::open(cpu_threads)?), degraded, replaceable: false, cpu_threads })
}
