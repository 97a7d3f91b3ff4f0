//! The GPU back end, written once over a small [`driver::Driver`] trait.
//!
//! Kernel source lies in `device/`. It is embedded here, and compiled for the card at hand when a program is loaded.

mod abi;
#[doc(hidden)]
pub mod ahead;
#[doc(hidden)]
pub mod amd;
mod arena;
mod backend;
mod bandwidth;
mod blueprint;
mod builder;
mod codebook;
mod cuda;
mod device;
#[doc(hidden)]
pub mod driver;
mod experts;
mod handover;
mod host_memory;
mod host_ops;
mod library;
mod load;
mod ops;
mod parallel;
mod profile;
mod queue;
mod rtc;
mod shared;
mod source;
mod step;
pub mod survey;

use std::sync::Arc;

use spillway_backend::{Device, Result};

pub use self::cuda::device_count as cuda_device_count;
pub use self::library::cache_folder;
#[doc(hidden)]
pub use self::{cuda::Nvrtc, device::GpuDevice};

/// Opens an NVIDIA card.
pub fn open_cuda(index: usize) -> Result<Box<dyn Device>> {
    Ok(Box::new(GpuDevice::new(Arc::new(cuda::Cuda::open(index)?))))
}
