//! From CUDA source to a loaded kernel: JIT compilation with NVRTC or hiprtc, precompiled PTX, and the kernel cache.

pub mod abi;
pub mod aot;
pub mod bundle;
pub mod codebook;
pub mod cuda_compiler;
pub mod hiprtc;
pub mod kernel_cache;
pub mod nvrtc;
pub mod rtc;
pub mod shared;
pub mod source;
