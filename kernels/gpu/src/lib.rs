//! The GPU back end, written once over a small [`driver::Driver`] trait.
//!
//! The CUDA sources lie in `csrc/`. They are embedded here, and JIT-compiled for the card at hand when a program loads.

mod compile;
#[doc(hidden)]
pub mod driver;
mod expert_cache;
mod ops;
mod runtime;

use std::sync::Arc;

use spillway_ir::{Device, Result};

pub use self::compile::kernel_cache::cache_folder;
pub use self::driver::cuda::device_count as cuda_device_count;
pub use self::driver::device_query;
#[doc(hidden)]
pub use self::{compile::aot, compile::nvrtc::Nvrtc, driver::amd, runtime::device::GpuDevice};

/// Opens an NVIDIA card.
pub fn open_cuda(index: usize) -> Result<Box<dyn Device>> {
    Ok(Box::new(GpuDevice::new(Arc::new(driver::cuda::Cuda::open(index)?))))
}
